"""The options of a launch. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from typing import Literal

from nunatak.config import option


@dataclass(frozen=True)
class LaunchConfig:
    """Devices and ranks."""

    world_size: int = option(
        1,
        "Number of ranks to spawn, one per GPU. Ignored under torchrun or srun.",
        at_least=1,
        scope="call",
    )
    device: Literal["auto", "cpu", "cuda"] = option(
        "auto", "Compute device. auto picks a GPU if torch can use one.", scope="call"
    )
    use_multi_node: bool = option(
        False, "Fail unless torchrun or srun started this process.", scope="call"
    )
    master_port: int | None = option(
        None,
        "Rendezvous port. MASTER_PORT overrides it, and a local run picks a free one.",
        at_least=1,
        at_most=65535,
        scope="call",
    )
    local_rank: int | None = option(
        None, "GPU index, unless the launcher sets LOCAL_RANK.", at_least=0, scope="call"
    )
    dist_timeout: float = option(
        600.0, "Timeout in seconds for a rank or a batch.", at_least=1, scope="host"
    )
