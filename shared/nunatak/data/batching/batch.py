"""A padded batch of utterances."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nunatak.data.batching.plan import Shape
from nunatak.data.batching.train_data import BaseBatch

TOKEN_PADDING = 8  # widths are multiples of this, which keeps their number small


@dataclass(frozen=True)
class Batch(BaseBatch):
    """Padded utterances and their tokens: the batch of both ASR and TTS.

    The first `len(ids)` rows are real. The rest are fillers, with one frame, no token and a weight
    of 0. The lengths stay on the host, except inside a CUDA graph.
    """

    texts: list[str]
    seconds: float  # of real audio
    features: Tensor  # (rows, frames, bins)
    feature_lengths: Tensor  # (rows,)
    tokens: Tensor  # (rows, width), with at least one padding token in each row
    token_lengths: Tensor  # (rows,)
    weights: Tensor  # (rows,), 1 or 0
    inter_tokens: Tensor  # (levels, rows, width), from intermediate layers' own tokenizers, if any
    inter_token_lengths: Tensor  # (levels, rows)
    second_view: Tensor | None = None  # the features under other masks, for CR-CTC

    @property
    def size(self) -> float:
        return self.seconds

    @property
    def num_tokens(self) -> float:
        return float(self.token_lengths[: len(self.ids)].sum())

    @property
    def shape_key(self) -> Hashable:
        return self.features.shape  # A graph pads narrower tokens to its own width.

    def decoy(self) -> Self:
        return replace(
            self,
            features=self.features * 0,
            weights=self.weights * 0,
            feature_lengths=torch.full_like(self.feature_lengths, self.features.size(1)),
            token_lengths=self.token_lengths // 2,
        )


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
