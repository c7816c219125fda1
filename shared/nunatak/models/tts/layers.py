"""The layers of Transformer TTS."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.layers import CrossAttention, FeedForward, Rotation, SelfAttention

KERNEL = 5


class Convolutions(nn.Module):
    """A stack of 1-D convolutions. Unlike BatchNorm, LayerNorm keeps the rows independent."""

    def __init__(self, widths: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv1d(before, after, KERNEL, padding=KERNEL // 2)
            for before, after in pairwise(widths)
        )
        self.activations = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Dropout(dropout))
            for width in widths[1:-1]
        )
        self.activations.append(nn.Identity())

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """x: (batch, length, width). mask: (batch, length), false on padding."""
        for convolution, activation in zip(self.convolutions, self.activations, strict=True):
            x = x.masked_fill(~mask[..., None], 0)
            x = activation(convolution(x.transpose(1, 2)).transpose(1, 2))
        return x


class PreNet(nn.Module):
    """A bottleneck whose heavy dropout keeps the decoder from copying the previous frame."""

    def __init__(self, bins: int, hidden_dim: int, dim: int, dropout: float) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(n, hidden_dim) for n in (bins, hidden_dim))
        self.output = nn.Linear(hidden_dim, dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, noise: torch.Generator | None = None) -> Tensor:
        """With `noise`, dropout applies at inference too, with one mask for all rows."""
        for layer in self.hidden:
            x = F.relu(layer(x))
            if noise is None:
                x = self.dropout(x)
            else:
                kept = torch.rand(x.size(-1), generator=noise) >= self.dropout.p
                x = x * kept.to(x.device) / (1 - self.dropout.p)
        return self.output(x)


class EncoderLayer(nn.Module):
    def __init__(self, dim: int, heads: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.attention = SelfAttention(dim, heads, dropout)
        self.feed_forward = FeedForward(dim, hidden_dim, dropout)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor) -> Tensor:
        x = x + self.attention(x, rotation, mask)
        return x + self.feed_forward(x)


class DecoderLayer(nn.Module):
    def __init__(
        self, dim: int, heads: int, hidden_dim: int, dropout: float, guided_heads: int
    ) -> None:
        super().__init__()
        self.guided_heads = guided_heads
        self.self_attention = SelfAttention(dim, heads, dropout)
        self.text_attention = CrossAttention(dim, heads, dropout)
        self.feed_forward = FeedForward(dim, hidden_dim, dropout)

    def forward(
        self, x: Tensor, rotation: Rotation, memory: Tensor, memory_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The output, and the guided heads' attention (batch, heads, steps, tokens)."""
        x = x + self.self_attention(x, rotation, None)  # causal, so padding on the right is unseen
        key, value = self.text_attention.keys_and_values(memory)
        attended, query = self.text_attention.attend(x, key, value, memory_mask)
        x = x + attended
        # The fused kernel returns no attention weights, so the guided heads' are recomputed.
        query, key = query[:, : self.guided_heads], key[:, : self.guided_heads]
        scores = (query @ key.mT).float() * key.size(-1) ** -0.5
        alignment = scores.masked_fill(~memory_mask[:, None, None, :], -torch.inf).softmax(dim=-1)
        return x + self.feed_forward(x), alignment


class Cache:
    """A decoder layer's KV cache, which runs that layer one step at a time."""

    def __init__(self, layer: DecoderLayer, memory: Tensor, max_steps: int) -> None:
        self._layer, self._steps = layer, 0
        self._text = layer.text_attention.keys_and_values(memory)
        batch, heads, _, head_dim = self._text[0].shape
        self._keys, self._values = self._text[0].new_empty(2, batch, heads, max_steps, head_dim)

    def step(self, x: Tensor, rotation: Rotation, memory_mask: Tensor) -> Tensor:
        """x: (batch, 1, dim), and `rotation` is of this step alone."""
        layer, now = self._layer, self._steps
        self._steps += 1
        query, key, value = layer.self_attention.project(x, rotation)
        self._keys[:, :, now], self._values[:, :, now] = key[:, :, 0], value[:, :, 0]
        so_far = self._keys[:, :, : now + 1], self._values[:, :, : now + 1]
        x = x + layer.self_attention.merge(F.scaled_dot_product_attention(query, *so_far))
        x = x + layer.text_attention.attend(x, *self._text, memory_mask)[0]
        return x + layer.feed_forward(x)
