"""What the training loop needs of a task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from nunatak.batching.batch import Batch
from nunatak.errors import UserError
from nunatak.reporting.media import Picture, Sound


@dataclass
class Evaluation:
    """One validation batch. Each figure is its sum over all batches, divided by its count."""

    sums: dict[str, float]
    counts: dict[str, float]
    samples: dict[str, str] = field(default_factory=dict)  # by cut id, to show in the logs


class Task(nn.Module):
    """Named losses, each summed over a batch and divided later by its count over all ranks."""

    model: nn.Module
    loss_weights: dict[str, float]
    replayed_network: Callable[..., dict[str, Tensor]] | None = None  # see `run_network`

    def counts(self, batch: Batch) -> dict[str, float]:
        """What each loss is divided by, from the lengths on the host."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The summed losses. Fillers add zero, but reach every parameter."""
        raise NotImplementedError

    def network(self, *inputs: Tensor) -> dict[str, Tensor]:
        """The part of `forward` that a CUDA graph can hold: it reads no tensor on the host."""
        raise NotImplementedError

    def run_network(self, *inputs: Tensor) -> dict[str, Tensor]:
        """For `forward` to call: `network`, or in training its replay if there is one."""
        network = self.replayed_network if self.training and self.replayed_network else self.network
        return network(*inputs)

    def network_inputs(self, batch: Batch) -> tuple[Tensor, ...]:
        """The first has the batch's shape; zeros may be added to the others. () for no network."""
        return ()

    def evaluate(self, batch: Batch) -> Evaluation:
        return Evaluation({k: loss.item() for k, loss in self(batch).items()}, self.counts(batch))

    def preview(self, batch: Batch) -> dict[str, Picture | Sound]:
        """What to see and hear of each validation, by name. The leader calls it on one batch."""
        return {}

    def description(self) -> dict[str, Any]:
        """Plain data for checkpoints: with the weights, all that it takes to use the model."""
        raise NotImplementedError


@contextmanager
def reading_description(path: Path) -> Iterator[None]:
    """Around building a task from what `Task.description` put into the checkpoint at `path`."""
    try:
        yield
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{path}: the model's settings are incomplete or unknown ({error}). Use an unedited "
            "checkpoint, and a release as new as the one that wrote it."
        ) from None
