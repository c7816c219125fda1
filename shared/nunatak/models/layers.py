"""Pieces that several models share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, each (frames, 1, head_dim)


def length_mask(lengths: Tensor, frames: int) -> Tensor:
    """A (batch, frames) mask that is true on real frames and false on padding."""
    return torch.arange(frames, device=lengths.device) < lengths[:, None]


def position_angles(frames: int, dim: int, device: torch.device) -> Tensor:
    """The (frames, dim / 2) angles behind sinusoidal and rotary positions."""
    rates = 10000.0 ** (-torch.arange(0, dim, 2, device=device, dtype=torch.float32) / dim)
    return torch.arange(frames, device=device, dtype=torch.float32)[:, None] * rates


def sinusoids(frames: int, dim: int, device: torch.device) -> Tensor:
    angles = position_angles(frames, dim, device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def rotary_positions(frames: int, head_dim: int, device: torch.device) -> Rotation:
    angles = position_angles(frames, head_dim, device)[:, None]
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def ctc_output(dim: int, vocab_size: int, blank_id: int = 0) -> nn.Linear:
    """An output layer that starts out predicting blank on nine frames in ten.

    Otherwise the encoder learns to do that by making all frames alike, and takes long to recover.
    """
    layer = nn.Linear(dim, vocab_size)
    nn.init.constant_(layer.bias[blank_id], math.log(9 * vocab_size))
    return layer


class FeatureNorm(nn.Module):
    """Scales each bin by statistics of the training set, so no utterance affects another."""

    mean: Tensor
    std: Tensor

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(bins))
        self.register_buffer("std", torch.ones(bins))

    def fit(self, frames: Tensor) -> None:
        self.mean.copy_(frames.mean(dim=0))
        # The floor keeps a nearly empty bin, as above a codec's cut-off, from being blown up.
        self.std.copy_(frames.std(dim=0, correction=0).clamp(min=1.0))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


class FrozenBatchNorm(nn.BatchNorm1d):
    """A pretrained BatchNorm over the last axis. It keeps its statistics, in training too.

    Those of a batch would make a result depend on padding, filler rows and the number of ranks.
    The scale and the shift are still trained.
    """

    def forward(self, x: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return torch.addcmul(self.bias, x - self.running_mean, scale)


class FeedForward(nn.Sequential):
    """A pre-norm feed-forward block with a SiLU."""

    def __init__(self, dim: int, hidden_dim: int, dropout: float) -> None:
        super().__init__(
            nn.LayerNorm(dim),
            nn.Linear(dim, hidden_dim),
            nn.SiLU(),
            nn.Linear(hidden_dim, dim),
            nn.Dropout(dropout),
        )


class SelfAttention(nn.Module):
    """Pre-norm attention with rotary positions (Su et al., 2021), which fused kernels can run."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(dim)
        self.project_in = nn.Linear(dim, 3 * dim)
        self.project_out = nn.Linear(dim, dim)
        self.dropout = nn.Dropout(dropout)

    def project(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each (batch, heads, frames, head_dim)."""
        batch, frames, _ = x.shape
        projected = self.project_in(self.norm(x)).view(batch, frames, 3 * self.heads, -1)
        query_key, value = projected.split([2 * self.heads, self.heads], dim=2)
        cos, sin = (part.to(projected.dtype) for part in rotation)
        first, second = query_key.chunk(2, dim=-1)
        query_key = query_key * cos + torch.cat([second, first], dim=-1) * sin
        query, key = query_key.transpose(1, 2).chunk(2, dim=1)
        return query, key, value.transpose(1, 2)

    def merge(self, attended: Tensor) -> Tensor:
        batch, _, frames, _ = attended.shape
        joined = attended.transpose(1, 2).reshape(batch, frames, self.project_out.in_features)
        return self.dropout(self.project_out(joined))

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None) -> Tensor:
        """`x` is (batch, frames, dim). `mask` is (batch, frames), or None for causal attention."""
        attended = F.scaled_dot_product_attention(
            *self.project(x, rotation),
            attn_mask=None if mask is None else mask[:, None, None, :],
            is_causal=mask is None,
        )
        return self.merge(attended)


class CrossAttention(nn.Module):
    """Pre-norm attention from a decoder's steps to an encoder's output, the memory."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(dim)
        self.project_query = nn.Linear(dim, dim)
        self.project_memory = nn.Linear(dim, 2 * dim)
        self.project_out = nn.Linear(dim, dim)
        self.dropout = nn.Dropout(dropout)

    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The memory's keys and values, each (batch, heads, frames, head_dim)."""
        head_dim = memory.size(-1) // self.heads
        key, value = self.project_memory(memory).unflatten(-1, (2, self.heads, head_dim)).unbind(2)
        return key.transpose(1, 2), value.transpose(1, 2)

    def attend(
        self, x: Tensor, key: Tensor, value: Tensor, memory_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The output, and the queries that gave it."""
        # The sequences of one utterance line up as one long query, and share its keys and values.
        query = self.project_query(self.norm(x)).view(len(key), -1, self.heads, key.size(-1))
        query = query.transpose(1, 2)
        attended = F.scaled_dot_product_attention(query, key, value, memory_mask[:, None, None, :])
        return self.dropout(self.project_out(attended.transpose(1, 2).reshape(x.shape))), query

    def forward(self, x: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
        return self.attend(x, *self.keys_and_values(memory), memory_mask)[0]
