"""A padded batch of utterances."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from nunatak.data.plan import Shape

TOKEN_PADDING = 8  # widths are multiples of this, which keeps their number small


@dataclass(frozen=True)
class Batch:
    """The first `len(ids)` rows are real. The rest are fillers: one frame, no token, weight 0."""

    ids: list[str]
    texts: list[str]
    seconds: float  # of real audio
    features: Tensor  # (rows, frames, bins)
    tokens: Tensor  # (rows, width)
    weights: Tensor  # (rows,), 1 or 0
    # Lengths stay on the host: the CTC loss reads them there, and a read-back would stall a GPU.
    feature_lengths: Tensor
    token_lengths: Tensor
    unreadable: list[str] = field(default_factory=list)  # a message for each cut that is missing

    def to(self, device: torch.device) -> "Batch":
        names = ("features", "tokens", "weights")
        moved = {name: getattr(self, name).to(device, non_blocking=True) for name in names}
        return replace(self, **moved)

    def pin_memory(self) -> "Batch":
        """DataLoader calls this."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: value.pin_memory() for name, value in tensors.items()})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Example:
    id: str
    text: str
    seconds: float
    features: np.ndarray  # (frames, bins)
    tokens: Sequence[int] = ()


def collate(
    examples: Sequence[Example], shape: Shape, bins: int, unreadable: Sequence[str] = ()
) -> Batch:
    longest = max((len(example.tokens) for example in examples), default=0)
    features = np.zeros((*shape, bins), np.float32)
    tokens = np.zeros((shape.rows, (longest // TOKEN_PADDING + 1) * TOKEN_PADDING), np.int64)
    feature_lengths, token_lengths = np.ones(shape.rows, np.int64), np.zeros(shape.rows, np.int64)
    for row, example in enumerate(examples):
        feature_lengths[row], token_lengths[row] = len(example.features), len(example.tokens)
        features[row, : len(example.features)] = example.features
        tokens[row, : len(example.tokens)] = example.tokens
    return Batch(
        [example.id for example in examples],
        [example.text for example in examples],
        sum(example.seconds for example in examples),
        torch.from_numpy(features),
        torch.from_numpy(tokens),
        (torch.arange(shape.rows) < len(examples)).float(),
        torch.from_numpy(feature_lengths),
        torch.from_numpy(token_lengths),
        list(unreadable),
    )
