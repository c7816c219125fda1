"""The attention decoder that icefall puts on a Zipformer, whose width is not the encoder's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.encoders.zipformer.config import ZipformerConfig
from nunatak.models.layers import position_angles


class Attention(nn.Module):
    """Pre-norm attention from the tokens to earlier tokens, or to the encoder's output."""

    def __init__(self, config: ZipformerConfig, source_dim: int) -> None:
        super().__init__()
        dim, width = config.attention_decoder_dim, config.attention_decoder_attention_dim
        self.heads = config.attention_decoder_num_heads
        self.head_dim = width // self.heads
        self.norm = nn.LayerNorm(dim)
        self.project_query = nn.Linear(dim, width)
        self.project_key = nn.Linear(source_dim, width)
        self.project_value = nn.Linear(source_dim, width)
        self.project_out = nn.Linear(width, dim)

    def forward(
        self, x: Tensor, memory: Tensor | None = None, memory_mask: Tensor | None = None
    ) -> Tensor:
        x = self.norm(x)
        source = x if memory is None else memory
        # The sequences of one utterance line up as one long query, and share its memory.
        query, key, value = (
            part.view(len(source), -1, self.heads, self.head_dim).transpose(1, 2)
            for part in (
                self.project_query(x),
                self.project_key(source),
                self.project_value(source),
            )
        )
        mask = None if memory_mask is None else memory_mask[:, None, None, :]
        attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=memory is None)
        return self.project_out(attended.transpose(1, 2).reshape(*x.shape[:2], -1))


class DecoderLayer(nn.Module):
    """One layer attends to the tokens so far, then to the encoder's output."""

    def __init__(self, config: ZipformerConfig, memory_dim: int) -> None:
        super().__init__()
        dim, hidden_dim = config.attention_decoder_dim, config.attention_decoder_feedforward_dim
        self.self_attention = Attention(config, dim)
        self.cross_attention = Attention(config, memory_dim)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim),
            nn.Linear(dim, hidden_dim),
            nn.SiLU(),
            nn.Dropout(config.dropout),
            nn.Linear(hidden_dim, dim),
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
        x = x + self.dropout(self.self_attention(x))
        x = x + self.dropout(self.cross_attention(x, memory, memory_mask))
        return x + self.dropout(self.feed_forward(x))


class ZipformerDecoder(nn.Module):
    """A Transformer decoder with sinusoidal positions. It has `AttentionDecoder`'s interface."""

    def __init__(
        self, vocab_size: int, memory_dim: int, num_layers: int, config: ZipformerConfig
    ) -> None:
        super().__init__()
        self.dim = config.attention_decoder_dim
        self.embedding = nn.Embedding(vocab_size, self.dim)
        # The embedding is scaled by sqrt(dim), and must not dominate the positions.
        nn.init.normal_(self.embedding.weight, std=self.dim**-0.5)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(DecoderLayer(config, memory_dim) for _ in range(num_layers))
        self.output = nn.Linear(self.dim, vocab_size)

    def forward(self, tokens: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
        angles = position_angles(tokens.size(1), self.dim, tokens.device)
        positions = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
        x = self.dropout(self.embedding(tokens) * self.dim**0.5 + positions)
        for layer in self.layers:
            x = layer(x, memory, memory_mask)
        return self.output(x)
