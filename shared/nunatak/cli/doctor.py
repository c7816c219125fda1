"""Report devices, back ends and packages. Under a launcher, also test the link between ranks."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nunatak.config import Parser, Settings, option
from nunatak.runtime.ranks.config import LaunchConfig

if TYPE_CHECKING:  # imports torch, which would slow --help
    from nunatak.runtime.ranks.group import Group


@dataclass(frozen=True)
class DoctorConfig:
    """Further checks."""

    speed: bool = option(
        False,
        "Also check and time each fast path of training. Takes a few minutes.",
        alone="true",
    )


def _print(rows: Iterable[tuple[str, str]]) -> None:
    for name, value in rows:
        print(f"{name:<18}{value}", flush=True)


def _examine(config: DoctorConfig, group: "Group") -> int:
    from nunatak.runtime.machine import describe_machine, has_required_packages
    from nunatak.runtime.ranks.connection import describe_connection

    rows = [*describe_machine(), *(describe_connection(group) if group.world_size > 1 else [])]
    if group.is_leader:
        _print(rows)
    if not has_required_packages():
        return 1
    if config.speed:
        from nunatak.recipe.speed_report import describe_speed

        with group.apart():
            _print(describe_speed(group) if group.is_leader else [])
    return 0


def main(argv: Sequence[str]) -> int:
    groups = [DoctorConfig, LaunchConfig]
    settings = Settings(groups, Parser(groups, __doc__, "nunatak doctor").read(argv))
    from nunatak.runtime.ranks.launch import launch

    return launch(functools.partial(_examine, settings[DoctorConfig]), settings[LaunchConfig])
