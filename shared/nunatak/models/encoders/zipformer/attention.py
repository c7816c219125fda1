"""The Zipformer's attention: a layer computes its weights once, and three modules use them."""

import math

import torch
from torch import Tensor, nn

from nunatak.models.encoders.zipformer.config import StackSizes
from nunatak.models.encoders.zipformer.context import Context
from nunatak.models.encoders.zipformer.parts import small_linear
from nunatak.models.encoders.zipformer.regularizers import Rates, kept_rows
from nunatak.runtime.precision import without_autocast


def encode_distances(queries: int, keys: int, dim: int, device: torch.device) -> Tensor:
    """A `dim`-value encoding of each distance from a query to a key, from 1 - keys to queries.

    A logarithm and an arc tangent squeeze all distances into one half turn, so near frames are
    resolved finely and far ones coarsely. The encoding is the Fourier series of that angle.
    """
    distance = torch.arange(queries + keys, device=device, dtype=torch.float32) - (keys - 1)
    knee = math.sqrt(dim)
    squeezed = distance.sign() * knee * torch.log(1 + distance.abs() / knee)
    angle = torch.atan(squeezed * (2 * math.pi / dim))
    angles = angle[:, None] * torch.arange(1, dim // 2 + 1, device=device)
    code = torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)
    return torch.cat([code[:, :-1], torch.ones_like(code[:, :1])], dim=1)  # The one acts as a bias.


def _by_key(by_distance: Tensor) -> Tensor:
    """Turn scores (rows, heads, queries, queries + keys) into (rows, heads, queries, keys).

    Reading the same memory with lines that are one shorter moves each line one place further.
    """
    rows, heads, frames, width = by_distance.shape
    shifted = by_distance.flatten(2)[:, :, frames - 1 : frames * width - 1]
    return shifted.reshape(rows, heads, frames, width - 1)[..., : width - frames]


def _by_head(x: Tensor, heads: int) -> Tensor:
    """Turn (rows, frames, heads * width) into (rows, heads, frames, width)."""
    return x.reshape(x.size(0), x.size(1), heads, -1).transpose(1, 2)


class AttentionWeights(nn.Module):
    """Scores each pair of frames by their contents and by their distance."""

    def __init__(self, sizes: StackSizes, pos_dim: int) -> None:
        super().__init__()
        self.heads = sizes.num_heads
        head_dims = (sizes.query_head_dim, sizes.query_head_dim, sizes.pos_head_dim)
        self.widths = [self.heads * dim for dim in head_dims]
        # The small start takes the place of dividing the scores by the root of the head's width.
        scale = sizes.query_head_dim**-0.25
        self.project_in = small_linear(sizes.encoder_dim, sum(self.widths), scale)
        self.project_distance = small_linear(pos_dim, self.widths[2], 0.05, bias=False)

    def forward(self, x: Tensor, context: Context, rates: Rates | None) -> Tensor:
        """Map (rows, frames, dim) to weights (rows, heads, frames, keys) that sum to one."""
        query, key, distance_query = self.project_in(x).split(self.widths, dim=2)
        balancing = context.balancing
        key = balancing.whiten(balancing.balance(key, "keys"), "keys", self.heads)
        query, key, distance_query = (
            _by_head(part, self.heads) for part in (query, context.with_past(key), distance_query)
        )
        if rates is not None:
            distance_query = distance_query * kept_rows(distance_query, rates.skip_positions)
        distance_key = self.project_distance(context.distances)
        distance_key = distance_key.reshape(distance_key.size(0), self.heads, -1)
        scores = query @ key.transpose(2, 3)
        scores += _by_key(distance_query @ distance_key.permute(1, 2, 0))
        scores += context.attention_bias
        with without_autocast(x.device):  # The kernel sums in fp32 anyway, and needs no wide copy.
            return scores.softmax(dim=-1)


class SelfAttention(nn.Module):
    """Averages narrow values with the layer's weights."""

    def __init__(self, sizes: StackSizes) -> None:
        super().__init__()
        self.heads, width = sizes.num_heads, sizes.num_heads * sizes.value_head_dim
        self.project_in = nn.Linear(sizes.encoder_dim, width)
        self.project_out = small_linear(width, sizes.encoder_dim, 0.05)

    def forward(self, x: Tensor, weights: Tensor, context: Context) -> Tensor:
        values = _by_head(context.with_past(self.project_in(x)), self.heads)
        x = self.project_out((weights @ values).transpose(1, 2).flatten(2))
        return context.balancing.whiten(x, "attention_output")


class NonlinearAttention(nn.Module):
    """Averages wide values with the first head's weights, with a gate before and one after."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.width = 3 * dim // 4
        self.project_in = nn.Linear(dim, 3 * self.width)
        self.project_out = small_linear(self.width, dim, 0.05)

    def forward(self, x: Tensor, weights: Tensor, context: Context, rates: Rates | None) -> Tensor:
        weights = weights[:, 0]
        if rates is not None:
            uniform = context.attention_bias[:, 0].softmax(dim=-1).to(weights.dtype)
            weights = torch.where(kept_rows(weights, rates.uniform_attention) > 0, weights, uniform)
        gate_in, values, gate_out = self.project_in(x).split([self.width] * 3, dim=2)
        balancing = context.balancing
        gate_in = balancing.balance(gate_in, "nonlinear_gate")
        values = balancing.whiten(values, "nonlinear_values")
        x = self.project_out((weights @ context.with_past(values * gate_in.tanh())) * gate_out)
        return balancing.balance(balancing.whiten(x, "nonlinear_output"), "nonlinear_output")
