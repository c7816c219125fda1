"""The frozen view of a run that `Trainer` passes to the parts of the loop."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nunatak.config import Settings
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.group import Group
from nunatak.training.config import SpeedConfig, TrainConfig


@dataclass(frozen=True, kw_only=True)
class TrainSetup:
    """This rank, the run's folders, and the settings of the loop."""

    group: Group
    exp: Path
    recipe: Path
    train: TrainConfig
    speed: SpeedConfig
    precision: PrecisionConfig
    settings: Settings  # all of them, to record and to compare on a resume
    rebuild: Callable[[Group], Any] | None  # builds the same Trainer in the trial's process

    @property
    def is_sharded(self) -> bool:
        return self.train.shard_model and self.group.world_size > 1
