"""The contract between a task and the training loop."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from nunatak.audio.fbank import FeatureConfig
from nunatak.data.batching.batch import Batch
from nunatak.data.index import TokenCounts
from nunatak.reporting.media import Picture, Sound
from nunatak.text.tokenizer import Tokenizer


@dataclass
class Evaluation:
    """The figures of one validation batch. Each is summed over batches and divided by its count."""

    sums: dict[str, float]
    counts: dict[str, float]
    samples: dict[str, str] = field(default_factory=dict)  # These texts, by cut id, are logged.


class Task(nn.Module):
    """A task turns a model and a batch into named losses.

    Each loss is summed over the batch. The loop divides it by its count over all ranks, and adds
    the losses up with `loss_weights`. A task may hold parameters outside `model`, such as a head
    that only a loss needs. They are trained and resumed, but decoding does not load them.
    """

    model: nn.Module
    loss_weights: dict[str, float]
    features: FeatureConfig
    tokenizers: list[Tokenizer]  # The first makes `batch.tokens`, and others `batch.inter_tokens`.
    step: Tensor  # The number of the current step, from 1. It lies on the device.
    origin = ""  # In fine-tuning, this is a fingerprint of the weights that the run began with.
    metric = ""  # This names the error rate among `evaluate`'s figures, which picks the best model.
    step_seconds = 0.0  # A step holds at most so much audio, over all ranks.
    why_no_graph = ""  # If a CUDA graph cannot hold `forward`, this says why, and none is tried.

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("step", torch.zeros(()), persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the summed losses. Fillers add zero, but must reach every parameter.

        To run from a CUDA graph, this may use only the batch's tensors, and read none on the host.
        """
        raise NotImplementedError

    def counts(self, batch: Batch) -> dict[str, float]:
        """Return what each loss is divided by, from the batch's lengths on the host."""
        raise NotImplementedError

    def ramps(self) -> dict[str, Tensor]:
        """Return a factor for each loss whose weight changes with `self.step`.

        Compute it with torch, as in `(self.step / 500).clamp(max=1)`, so that a CUDA graph can
        replay it. The factors scale the gradient, and the losses are logged without them.
        """
        return {}

    def min_frames(self, counts: TokenCounts) -> np.ndarray:
        """Return the fewest feature frames that can hold each cut's tokens."""
        return counts.tokens

    def evaluate(self, batch: Batch) -> Evaluation:
        """Score one validation batch. By default the figures are the losses."""
        sums = {name: loss.item() for name, loss in self(batch).items()}
        return Evaluation(sums=sums, counts=self.counts(batch))

    def preview(self, batch: Batch) -> dict[str, Picture | Sound]:
        """Return pictures and sounds by name. The leader asks once in each validation."""
        return {}

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same when a run resumes, under option names or phrases."""
        raise NotImplementedError

    def description(self) -> dict[str, Any]:
        """Return the plain data that, with the weights, is all that it takes to use the model.

        Its key `task` names the class whose `from_description` reads it.
        """
        raise NotImplementedError

    @classmethod
    def from_description(cls, state: dict[str, Any], path: Path, recipe: Path | None) -> Self:
        """Build an untrained task from the checkpoint `state`, which was read from `path`."""
        raise NotImplementedError
