"""A pre-norm Transformer language model with rotary positions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.layers import (
    FeedForward,
    Rotation,
    SelfAttention,
    length_mask,
    rotary_positions,
)
from nunatak.models.lm.base import LmState, NeuralLm
from nunatak.models.lm.config import LmConfig
from nunatak.text.tokenizer import Tokenizer


class _Layer(nn.Module):
    def __init__(self, config: LmConfig) -> None:
        super().__init__()
        dim = config.hidden_dim
        self.attention = SelfAttention(dim, config.nhead, config.dropout)
        self.feed_forward = FeedForward(dim, config.feedforward_dim or 4 * dim, config.dropout)

    def forward(self, x: Tensor, rotation: Rotation, past: LmState | None = None) -> Tensor:
        """With `past`, `x` is one token in each row, and its key and value join the cache."""
        if past is None:
            x = x + self.attention(x, rotation, None)
        else:
            places, cache = past
            query, key, value = self.attention.project(x, rotation)
            rows = torch.arange(len(x), device=x.device)
            cache[rows, :, :, places] = torch.stack([key, value], dim=1).squeeze(3).to(cache.dtype)
            mask = length_mask(places + 1, cache.size(3))[:, None, None]
            attended = F.scaled_dot_product_attention(query, cache[:, 0], cache[:, 1], mask)
            x = x + self.attention.merge(attended)
        return x + self.feed_forward(x)


class TransformerLm(NeuralLm):
    """Its state is the number of tokens read (rows,), and their keys and values.

    Those are (rows, layers, 2, heads, max_tokens + 1, head_dim), so keep `max_tokens` tight.
    """

    def __init__(self, config: LmConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.head_dim = config.hidden_dim // config.nhead
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.num_layers))
        self.norm = nn.LayerNorm(config.hidden_dim)

    def start_state(self, rows: int, max_tokens: int) -> LmState:
        shape = rows, len(self.layers), 2, self.config.nhead, max_tokens + 1, self.head_dim
        lengths = torch.zeros(rows, dtype=torch.long, device=self.device)
        return lengths, self.output_bias.new_zeros(shape)

    def _read(self, inputs: Tensor) -> Tensor:
        x, rotation = inputs, rotary_positions(inputs.size(1), self.head_dim, inputs.device)
        for layer in self.layers:
            x = layer(x, rotation)
        return self.norm(x)

    def _read_one(self, inputs: Tensor, state: LmState) -> tuple[Tensor, LmState]:
        places, cache = state
        x, table = inputs[:, None], rotary_positions(cache.size(4), self.head_dim, inputs.device)
        rotation = tuple(part[places, None] for part in table)
        for number, layer in enumerate(self.layers):
            x = layer(x, rotation, (places, cache[:, number]))
        return self.norm(x[:, 0]), (places + 1, cache)
