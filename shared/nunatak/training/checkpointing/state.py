"""What a checkpoint holds of a run: weights, a position, and named objects that save themselves."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from nunatak.runtime.checkpoints.file import load_weights
from nunatak.tasks.base import Task
from nunatak.training.average import RunningAverage

logger = logging.getLogger(__name__)


class Stateful(Protocol):
    """An object that saves and loads itself, as plain data and tensors."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class StepHook(Stateful, Protocol):
    """An object that follows the training, such as a teacher whose weights trail the model's."""

    def after_step(self, task: Task, skipped: Tensor) -> None:
        """Every rank calls this. `skipped` lies on the device, and is true after a bad step."""


@dataclass
class Position:
    """The loop's own counters. Each is a key of the checkpoint."""

    step: int = 0
    epoch: int = 1  # The last step belonged to this epoch.
    epochs_done: int = 0
    best_valid_loss: float = math.inf
    best_valid_error: tuple[float, ...] = (math.inf,)  # A tie in the rate goes to the lower loss.
    prefers_average: bool = False  # At this step the running average was better on dev.
    restarts_average: bool = False  # The running average begins anew with the next step.
    unreadable: int = 0  # So many cuts could not be read in this epoch.
    max_frames: int = 0  # This was the limit of a batch.
    unvalidated: dict[str, Any] | None = None  # The log record of a validation that is pending.
    newest_file: tuple[int, str] = (0, "")  # The step and name of the newest numbered checkpoint.
    sound_file: str = ""  # The newest numbered checkpoint that proved sound. It is never pruned.


class TrainingState:
    """Gathers a task's weights and the state of each named part, and puts them back."""

    def __init__(
        self,
        task: Task,
        parts: Mapping[str, Stateful],
        hooks: Mapping[str, Stateful],
        average: RunningAverage | None,
    ) -> None:
        self._task, self._average = task, average
        self._parts = {**parts, **{f"hooks/{name}": hook for name, hook in hooks.items()}}

    def gather(self) -> dict[str, Any]:
        weights = self._task.state_dict()
        average = self._average
        return {
            **({"average": average.state_dict()} if average and average.count else {}),
            **self._task.description(),
            "model": self._task.model.state_dict(),
            "task_weights": {
                k: tensor for k, tensor in weights.items() if not k.startswith("model.")
            },
            **{name: part.state_dict() for name, part in self._parts.items()},
        }

    def load(self, state: dict[str, Any], path: Path) -> None:
        weights = {f"model.{name}": tensor for name, tensor in state["model"].items()}
        load_weights(self._task, weights | state.get("task_weights", {}), path)
        if self._average:
            self._average.load(state)
        for name, part in self._parts.items():
            if name in state:
                part.load_state_dict(state[name])
            else:  # It is a new hook, or --reset-optimizer has taken the state out.
                logger.info(f"The state of {name} starts afresh.")
