"""What a checkpoint holds of a run: weights, a position, and named objects that save themselves."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from nunatak.runtime.checkpoints.file import load_weights
from nunatak.tasks.base import Task
from nunatak.training.average import RunningAverage

if TYPE_CHECKING:
    from nunatak.training.sharding import Shards

logger = logging.getLogger(__name__)


class Stateful(Protocol):
    """An object that saves and loads itself, as plain data and tensors."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class StepHook(Stateful, Protocol):
    """A callback with state, such as an EMA teacher."""

    def after_step(self, task: Task, skipped: Tensor) -> None:
        """Every rank calls this. `skipped` lies on the device, and is true after a bad step."""


@dataclass
class Position:
    """The loop's own counters. Each is a key of the checkpoint."""

    step: int = 0
    epoch: int = 1  # of the last step
    epochs_done: int = 0
    baseline: dict[str, Any] | None = None  # log record of the starting model's validation
    best_valid_loss: float = math.inf  # of trained weights only, since the schedule follows it
    best_valid_error: tuple[float, ...] = (math.inf,)  # the metric, then the loss to break ties
    prefers_average: bool = False  # whether the averaged weights were better on dev at this step
    restarts_average: bool = False  # whether the running average restarts with the next step
    unreadable: int = 0  # items that failed to load in this epoch
    unvalidated: dict[str, Any] | None = None  # log record of a validation pending after a stop
    newest_file: tuple[int, str] = (0, "")  # step and name of the newest numbered checkpoint
    sound_file: str = ""  # newest numbered checkpoint known to precede any divergence; never pruned


class TrainingState:
    """Gathers a task's weights and the state of each named part, and puts them back."""

    def __init__(
        self,
        task: Task,
        parts: Mapping[str, Stateful],
        hooks: Mapping[str, Stateful],
        average: RunningAverage | None,
        shards: "Shards | None" = None,
    ) -> None:
        self._task, self._average, self._shards = task, average, shards
        self._parts = {**parts, **{f"hooks/{name}": hook for name, hook in hooks.items()}}

    def gather(self) -> dict[str, Any]:
        """All ranks call this, and the leader gets the whole state."""
        state = self.view()
        if self._average and not self._average.count:
            del state["average"]
        return self._shards.collect(state) if self._shards else state

    def view(self) -> dict[str, Any]:
        """The state as it lies on this rank. Every tensor has its whole shape."""
        weights = self._task.state_dict()
        state = {
            **({"average": self._average.state_dict()} if self._average else {}),
            **self._task.stored(),
            "task_weights": {
                k: tensor for k, tensor in weights.items() if not k.startswith("model.")
            },
            **{name: part.state_dict() for name, part in self._parts.items()},
        }
        return self._shards.label(state) if self._shards else state

    def load(self, state: dict[str, Any], path: Path) -> None:
        state = self._shards.distribute(state) if self._shards else state
        # LoRA's frozen weights are in place already, and the run's identity has their hash.
        unsaved = self._task.lora.unsaved if self._task.lora else ()
        frozen = {k: tensor for k, tensor in self._task.model.state_dict().items() if k in unsaved}
        weights = {f"model.{name}": tensor for name, tensor in (frozen | state["model"]).items()}
        load_weights(self._task, weights | state.get("task_weights", {}), path)
        if self._average:
            self._average.load(state)
        for name, part in self._parts.items():
            if name in state:
                part.load_state_dict(state[name])
            else:  # a new hook, or --reset-optimizer
                logger.info(f"The state of {name} starts afresh.")
