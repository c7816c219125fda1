"""A Transformer decoder that scores token sequences given the encoder's output."""

from torch import Tensor, nn

from nunatak.errors import UserError
from nunatak.models.config import HeadsConfig
from nunatak.models.layers import (
    CrossAttention,
    FeedForward,
    Rotation,
    SelfAttention,
    rotary_positions,
    sinusoids,
)


class DecoderLayer(nn.Module):
    """Causal self-attention, cross-attention to the encoder's output, and a feed-forward block."""

    def __init__(self, dim: int, heads: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.self_attention = SelfAttention(dim, heads, dropout)
        self.cross_attention = CrossAttention(dim, heads, dropout)
        self.feed_forward = FeedForward(dim, hidden_dim, dropout)

    def forward(self, x: Tensor, rotation: Rotation, memory: Tensor, memory_mask: Tensor) -> Tensor:
        x = x + self.self_attention(x, rotation, None)  # causal, so it needs no padding mask
        x = x + self.cross_attention(x, memory, memory_mask)
        return x + self.feed_forward(x)


class AttentionDecoder(nn.Module):
    """Predicts each token from the previous ones and the encoder's output."""

    layer_class: type[nn.Module] = DecoderLayer

    def __init__(self, vocab_size: int, dim: int, config: HeadsConfig) -> None:
        super().__init__()
        if dim % (2 * config.nhead):
            raise UserError(
                f"the attention decoder is as wide as the encoder, {dim}, which must be a multiple "
                f"of twice --nhead {config.nhead}. Change one of them."
            )
        self.head_dim = dim // config.nhead
        self.embedding = nn.Embedding(vocab_size, dim)
        self.layers = nn.ModuleList(
            self.layer_class(dim, config.nhead, config.feedforward_dim, config.dropout)
            for _ in range(config.num_decoder_layers)
        )
        self.norm = nn.LayerNorm(dim)
        self.output = nn.Linear(dim, vocab_size)

    def forward(self, tokens: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
        """Logits (batch * n, length, vocabulary) of the token after each of `tokens`.

        tokens: (batch * n, length), n consecutive sequences for each utterance.
        memory: (batch, frames, dim). memory_mask: (batch, frames), true on real frames.
        """
        length, (_, frames, dim) = tokens.size(1), memory.shape
        # Rotary positions are relative, and cross-attention needs absolute ones to stay aligned.
        x = self.embedding(tokens) + sinusoids(length, dim, tokens.device)
        memory = memory + sinusoids(frames, dim, tokens.device)
        rotation = rotary_positions(length, self.head_dim, tokens.device)
        for layer in self.layers:
            x = layer(x, rotation, memory, memory_mask)
        return self.output(self.norm(x))
