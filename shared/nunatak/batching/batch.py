"""A padded batch of utterances."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from nunatak.batching.plan import Shape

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
    second_view: Tensor | None = None  # `features` under other masks, for CR-CTC
    inter_tokens: Tensor | None = None  # (levels, rows, width), from inner layers' own tokenizers
    inter_token_lengths: Tensor | None = None  # (levels, rows)

    def to(self, device: torch.device) -> "Batch":
        names = ("features", "tokens", "weights", "second_view", "inter_tokens")
        present = [name for name in names if getattr(self, name) is not None]
        moved = {name: getattr(self, name).to(device, non_blocking=True) for name in present}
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
    second_view: np.ndarray | None = None
    inter_tokens: Sequence[Sequence[int]] = ()


def _pad_features(matrices: Sequence[np.ndarray], shape: Shape, bins: int) -> Tensor:
    features = np.zeros((*shape, bins), np.float32)
    for row, matrix in enumerate(matrices):
        features[row, : len(matrix)] = matrix
    return torch.from_numpy(features)


def _pad_tokens(levels: Sequence[Sequence[Sequence[int]]], rows: int) -> tuple[Tensor, Tensor]:
    """Tokens (levels, rows, width) and their lengths (levels, rows)."""
    longest = max((len(sequence) for level in levels for sequence in level), default=0)
    tokens = np.zeros((len(levels), rows, (longest // TOKEN_PADDING + 1) * TOKEN_PADDING), np.int64)
    lengths = np.zeros((len(levels), rows), np.int64)
    for number, level in enumerate(levels):
        for row, sequence in enumerate(level):
            tokens[number, row, : len(sequence)], lengths[number, row] = sequence, len(sequence)
    return torch.from_numpy(tokens), torch.from_numpy(lengths)


def collate(
    examples: Sequence[Example], shape: Shape, bins: int, unreadable: Sequence[str] = ()
) -> Batch:
    tokens, token_lengths = _pad_tokens([[example.tokens for example in examples]], shape.rows)
    feature_lengths = np.ones(shape.rows, np.int64)
    feature_lengths[: len(examples)] = [len(example.features) for example in examples]
    views = [example.second_view for example in examples if example.second_view is not None]
    levels = list(zip(*(example.inter_tokens for example in examples), strict=True))
    inter_tokens, inter_token_lengths = _pad_tokens(levels, shape.rows) if levels else (None, None)
    return Batch(
        [example.id for example in examples],
        [example.text for example in examples],
        sum(example.seconds for example in examples),
        _pad_features([example.features for example in examples], shape, bins),
        tokens[0],
        (torch.arange(shape.rows) < len(examples)).float(),
        torch.from_numpy(feature_lengths),
        token_lengths[0],
        list(unreadable),
        _pad_features(views, shape, bins) if views else None,
        inter_tokens,
        inter_token_lengths,
    )
