"""The contract between a task and the training loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from nunatak.reporting.media import Picture, Sound
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.runtime.user_code import class_path


@dataclass
class Evaluation:
    """The metrics of one validation batch. Each is summed over batches and divided by its count."""

    sums: dict[str, float]
    counts: dict[str, float]
    samples: dict[str, str] = field(default_factory=dict)  # texts to log, by item id


class Start(NamedTuple):
    """What the loop takes over from the starting model of a fine-tuning run."""

    # It is validated before the first step, and competes for the best checkpoint. It is the task
    # itself, or else one that is scored by the same metric but has no losses.
    baseline: "Task | None" = None
    files: Mapping[Path, dict[str, Any]] = {}  # checkpoints that the run's own will depend on


class Lora(NamedTuple):
    """How the checkpoints of a LoRA run stand in for the frozen weights."""

    record: dict[str, Any]  # their key `lora`; see runtime/checkpoints/base_model.py
    unsaved: frozenset[str]  # the frozen weights' names in the model's state dict


class Task(nn.Module):
    """Turns a model and a batch into named losses. The batch is any subclass of `BaseBatch`.

    Each loss is summed over the batch. The loop divides it by its count over all ranks, and adds
    the losses up with `loss_weights`. A task may hold parameters outside `model`, such as a head
    that only a loss needs. They are trained and resumed, but inference does not load them.
    """

    model: nn.Module
    loss_weights: dict[str, float]
    step: Tensor  # the current step, from 1, on the device
    step_size = 0.0  # the most data in one step over all ranks, in the data's unit
    metric = ""  # the validation metric that selects best-valid-error.pt; lower is better
    origin = ""  # in fine-tuning, a hash of the initial weights
    start = Start()
    lora: Lora | None = None
    why_no_graph = ""  # if a CUDA graph cannot hold `forward`, the reason; none is then tried

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("step", torch.zeros(()), persistent=False)

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Return the summed losses. Fillers add zero, but must reach every parameter.

        To run from a CUDA graph, this may use only the batch's tensors, and read none on the host.
        """
        raise NotImplementedError

    def counts(self, batch: Any) -> dict[str, float]:
        """Return each loss's denominator, from the batch's lengths on the host."""
        raise NotImplementedError

    def ramps(self) -> dict[str, Tensor]:
        """Return a factor for each loss whose weight changes with `self.step`.

        Compute it with torch, as in `(self.step / 500).clamp(max=1)`, so that a CUDA graph can
        replay it. The factors scale the gradient, and the losses are logged without them.
        """
        return {}

    def evaluate(self, batch: Any) -> Evaluation:
        """Score one validation batch. By default the metrics are the losses."""
        sums = {name: loss.item() for name, loss in self(batch).items()}
        return Evaluation(sums=sums, counts=self.counts(batch))

    def derived_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return further metrics, such as perplexity, from the means over a validation set."""
        return {}

    def preview(self, batch: Any) -> dict[str, Picture | Sound]:
        """Return pictures and sounds by name. Rank 0 calls this once in each validation."""
        return {}

    def identity(self) -> dict[str, Any]:
        """Return what must not change on a resume, keyed by option names or phrases."""
        raise NotImplementedError

    def description(self) -> dict[str, Any]:
        """Return the plain data that `from_description` needs. Its key `task` names the class."""
        return {"task": class_path(type(self))}

    def stored(self) -> dict[str, Any]:
        """Return what a checkpoint holds of the model: its description and its weights."""
        weights = self.model.state_dict()
        if self.lora is None:
            return self.description() | {"model": weights}
        own = {name: tensor for name, tensor in weights.items() if name not in self.lora.unsaved}
        return self.description() | {"model": own, "lora": self.lora.record}

    @classmethod
    def from_description(cls, state: dict[str, Any], path: Path, recipe: Path | None) -> Self:
        """Build an untrained task from the checkpoint `state`, which was read from `path`."""
        raise NotImplementedError

    @classmethod
    def from_checkpoint(cls, path: Path | str, recipe: Path | None = None) -> Self:
        """Load a trained task of this class, in evaluation mode."""
        from nunatak.tasks.loading import load_task  # It imports this module.

        return load_task(load_checkpoint(Path(path)), Path(path), cls, recipe, checks_code=False)
