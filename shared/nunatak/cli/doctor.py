"""Report devices, back ends and packages. Under a launcher, also test the link between ranks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nunatak.config import Parser
from nunatak.ranks.config import LaunchConfig

if TYPE_CHECKING:  # It brings torch, for which --help must not wait.
    from nunatak.ranks.group import Group


def _examine(group: "Group") -> int:
    from nunatak.ranks.connection import describe_connection
    from nunatak.reporting.machine import describe_machine, has_required_packages

    rows = [*describe_machine(), *(describe_connection(group) if group.world_size > 1 else [])]
    if group.is_leader:
        print("\n".join(f"{name:<15}{value}" for name, value in rows), flush=True)
    return 0 if has_required_packages() else 1


def main(argv: Sequence[str]) -> int:
    flags = Parser([LaunchConfig], __doc__, "nunatak doctor").read(argv)
    from nunatak.ranks.launch import launch

    return launch(_examine, LaunchConfig(**flags))
