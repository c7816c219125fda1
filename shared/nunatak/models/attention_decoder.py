"""A Transformer decoder that scores token sequences given the encoder's output."""

import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.layers import FeedForward, Rotation, SelfAttention, rotary_positions, sinusoids


class CrossAttention(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(dim)
        self.project_query = nn.Linear(dim, dim)
        self.project_memory = nn.Linear(dim, 2 * dim)
        self.project_out = nn.Linear(dim, dim)
        self.dropout = nn.Dropout(dropout)

    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Each (batch, heads, frames, head_dim)."""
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


class DecoderLayer(nn.Module):
    def __init__(self, dim: int, heads: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.self_attention = SelfAttention(dim, heads, dropout)
        self.cross_attention = CrossAttention(dim, heads, dropout)
        self.feed_forward = FeedForward(dim, hidden_dim, dropout)

    def forward(self, x: Tensor, rotation: Rotation, memory: Tensor, memory_mask: Tensor) -> Tensor:
        x = x + self.self_attention(x, rotation, None)  # causal, so padding on the right is unseen
        x = x + self.cross_attention(x, memory, memory_mask)
        return x + self.feed_forward(x)


class AttentionDecoder(nn.Module):
    def __init__(
        self, vocab_size: int, dim: int, heads: int, hidden_dim: int, layers: int, dropout: float
    ) -> None:
        super().__init__()
        self.head_dim = dim // heads
        self.embedding = nn.Embedding(vocab_size, dim)
        self.layers = nn.ModuleList(
            DecoderLayer(dim, heads, hidden_dim, dropout) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(dim)
        self.output = nn.Linear(dim, vocab_size)

    def forward(self, tokens: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
        """Logits (batch * n, length, vocabulary) of the token after each of `tokens`.

        tokens: (batch * n, length), n sequences in a row for each utterance.
        memory: (batch, frames, dim). memory_mask: (batch, frames), true on real frames.
        """
        length, (_, frames, dim) = tokens.size(1), memory.shape
        # Rotary positions are relative; to keep its place in the audio it needs absolute ones.
        x = self.embedding(tokens) + sinusoids(length, dim, tokens.device)
        memory = memory + sinusoids(frames, dim, tokens.device)
        rotation = rotary_positions(length, self.head_dim, tokens.device)
        for layer in self.layers:
            x = layer(x, rotation, memory, memory_mask)
        return self.output(self.norm(x))
