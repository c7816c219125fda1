"""A padded batch of utterances."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nunatak.data.batching.plan import Shape

TOKEN_PADDING = 8  # widths are multiples of this, which keeps their number small


@dataclass(frozen=True)
class Batch:
    """Padded utterances and their tokens, as a task gets them.

    The first `len(ids)` rows are real. The rest are fillers, which have one frame, no token and a
    weight of 0. The lengths stay on the host, where reading them does not make a GPU wait, except
    inside a CUDA graph, where every tensor lies on the device.
    """

    ids: list[str]
    texts: list[str]
    seconds: float  # This counts real audio only.
    features: Tensor  # (rows, frames, bins)
    feature_lengths: Tensor  # (rows,)
    tokens: Tensor  # (rows, width), with at least one padding token in each row
    token_lengths: Tensor  # (rows,)
    weights: Tensor  # (rows,), 1 or 0
    inter_tokens: Tensor  # (levels, rows, width), from inner layers' own tokenizers, if any
    inter_token_lengths: Tensor  # (levels, rows)
    second_view: Tensor | None = None  # These are the features under other masks, for CR-CTC.
    unreadable: list[str] = field(default_factory=list)  # Each missing cut has a message here.

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> "Batch":
        """A copy with all but the lengths on `device`."""
        moved: dict[str, Any] = {
            name: tensor.to(device, non_blocking=True)
            for name, tensor in self.tensors().items()
            if not name.endswith("lengths")
        }
        return replace(self, **moved)

    def pin_memory(self) -> "Batch":
        """torch's DataLoader calls this."""
        pinned: dict[str, Any] = {name: t.pin_memory() for name, t in self.tensors().items()}
        return replace(self, **pinned)


@dataclass(frozen=True)
class Example:
    """One utterance, before it is padded into a batch."""

    features: np.ndarray  # (frames, bins)
    id: str = ""
    text: str = ""
    seconds: float = 0.0
    tokens: Sequence[int] = ()
    inter_tokens: Sequence[Sequence[int]] = ()


def _pad_tokens(levels: Sequence[Sequence[Sequence[int]]], rows: int) -> tuple[Tensor, Tensor]:
    """Return tokens (levels, rows, width) and their lengths (levels, rows)."""
    longest = max((len(sequence) for level in levels for sequence in level), default=0)
    tokens = np.zeros((len(levels), rows, (longest // TOKEN_PADDING + 1) * TOKEN_PADDING), np.int64)
    lengths = np.zeros((len(levels), rows), np.int64)
    for number, level in enumerate(levels):
        for row, sequence in enumerate(level):
            tokens[number, row, : len(sequence)], lengths[number, row] = sequence, len(sequence)
    return torch.from_numpy(tokens), torch.from_numpy(lengths)


def collate(examples: Sequence[Example], shape: Shape, bins: int, inner_levels: int = 0) -> Batch:
    """Pad the examples to `shape`, with fillers for the rows that are left over."""
    features, lengths = np.zeros((*shape, bins), np.float32), np.ones(shape.rows, np.int64)
    for row, example in enumerate(examples):
        lengths[row] = len(example.features)
        features[row, : lengths[row]] = example.features
    tokens, token_lengths = _pad_tokens([[example.tokens for example in examples]], shape.rows)
    levels = [[example.inter_tokens[n] for example in examples] for n in range(inner_levels)]
    inter_tokens, inter_token_lengths = _pad_tokens(levels, shape.rows)
    return Batch(
        ids=[example.id for example in examples],
        texts=[example.text for example in examples],
        seconds=sum(example.seconds for example in examples),
        features=torch.from_numpy(features),
        feature_lengths=torch.from_numpy(lengths),
        tokens=tokens[0],
        token_lengths=token_lengths[0],
        weights=(torch.arange(shape.rows) < len(examples)).float(),
        inter_tokens=inter_tokens,
        inter_token_lengths=inter_token_lengths,
    )
