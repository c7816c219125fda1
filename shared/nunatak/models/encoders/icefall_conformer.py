"""The Conformer of icefall's conformer_ctc recipes, for checkpoints imported from there."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.base import Lengths
from nunatak.models.config import ConformerConfig, HeadsConfig
from nunatak.models.encoders.base import Encoder
from nunatak.models.heads.attention_decoder import AttentionDecoder
from nunatak.models.layers import CrossAttention, FeedForward, length_mask, position_angles

SUBSAMPLING_REACH = 7  # input frames behind one output frame


def interleaved_sinusoids(angles: Tensor) -> Tensor:
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class FixedNorm(nn.Module):
    """A BatchNorm with frozen statistics, so results are independent of padding and batch."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(dim)), nn.Parameter(torch.zeros(dim))
        self.register_buffer("running_mean", torch.zeros(dim))
        self.register_buffer("running_var", torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.running_mean) * (self.running_var + 1e-5).rsqrt() * self.weight + self.bias


class UnpaddedSubsampling(nn.Module):
    """Two strided convolutions with no padding, which quarter the frame rate."""

    def __init__(self, bins: int, dim: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, dim, 3, stride=2), nn.Conv2d(dim, dim, 3, stride=2)
        self.project = nn.Linear(dim * ((bins - 3) // 4), dim)

    def forward(self, features: Tensor) -> Tensor:
        x = F.relu(self.second(F.relu(self.first(features[:, None]))))
        return self.project(x.transpose(1, 2).flatten(2))


class RelativeAttention(nn.Module):
    """Attention with Transformer-XL's relative positions (Dai et al., 2019)."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, dim // heads
        self.norm = nn.LayerNorm(dim)
        self.project_in = nn.Linear(dim, 3 * dim)
        self.project_distance = nn.Linear(dim, dim, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(heads, self.head_dim))
        self.distance_bias = nn.Parameter(torch.zeros(heads, self.head_dim))
        self.project_out = nn.Linear(dim, dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, distances: Tensor, mask: Tensor) -> Tensor:
        """distances: (2 * frames - 1, dim), the encoding of query minus key, from 1 - frames up."""
        batch, frames, _ = x.shape
        shape = (batch, frames, 3, self.heads, self.head_dim)
        query, key, value = self.project_in(self.norm(x)).view(shape).permute(2, 0, 3, 1, 4)
        codes = self.project_distance(distances).view(-1, self.heads, self.head_dim)
        by_distance = (query + self.distance_bias[:, None]) @ codes.permute(1, 2, 0)
        times = torch.arange(frames, device=x.device)
        places = (times[:, None] - times + frames - 1).expand(batch, self.heads, frames, frames)
        bias = by_distance.gather(3, places) * self.head_dim**-0.5
        bias = bias.masked_fill(~mask[:, None, None, :], -torch.inf)
        query = (query + self.content_bias[:, None]).to(key.dtype)
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        return self.dropout(self.project_out(attended.transpose(1, 2).flatten(2)))


class Convolution(nn.Module):
    """The convolution module, with its batch norm frozen."""

    def __init__(self, dim: int, kernel: int, dropout: float, has_norm: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.project_in = nn.Linear(dim, 2 * dim)
        self.depthwise = nn.Conv1d(dim, dim, kernel, padding=kernel // 2, groups=dim)
        self.depthwise_norm = FixedNorm(dim) if has_norm else nn.Identity()
        self.project_out = nn.Linear(dim, dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = F.glu(self.project_in(self.norm(x))) * mask[:, :, None]
        x = self.depthwise(x.transpose(1, 2)).transpose(1, 2)
        return self.dropout(self.project_out(F.silu(self.depthwise_norm(x))))


class EncoderLayer(nn.Module):
    """A Conformer layer with relative positions."""

    def __init__(self, config: ConformerConfig, has_norm: bool) -> None:
        super().__init__()
        dim, hidden_dim, dropout = config.attention_dim, config.feedforward_dim, config.dropout
        self.feed_forward_in = FeedForward(dim, hidden_dim, dropout)
        self.attention = RelativeAttention(dim, config.nhead, dropout)
        self.convolution = Convolution(dim, config.cnn_module_kernel, dropout, has_norm)
        self.feed_forward_out = FeedForward(dim, hidden_dim, dropout)
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor, distances: Tensor, mask: Tensor) -> Tensor:
        x = x + 0.5 * self.feed_forward_in(x)
        x = x + self.attention(x, distances, mask)
        x = x + self.convolution(x, mask)
        return self.norm(x + 0.5 * self.feed_forward_out(x))


class DecoderLayer(nn.Module):
    """A pre-norm Transformer decoder layer with a ReLU."""

    def __init__(self, dim: int, heads: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(dim)
        self.project_in, self.project_out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.dropout = nn.Dropout(dropout)
        self.cross_attention = CrossAttention(dim, heads, dropout)
        self.feed_forward = FeedForward(dim, hidden_dim, dropout)
        self.feed_forward[2] = nn.ReLU()

    def forward(self, x: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
        projected = self.project_in(self.norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.project_out(attended.transpose(1, 2).flatten(2)))
        x = x + self.cross_attention(x, memory, memory_mask)
        return x + self.feed_forward(x)


class IcefallDecoder(AttentionDecoder):
    """icefall's attention decoder, with absolute positions on the tokens only."""

    layer_class = DecoderLayer

    def forward(self, tokens: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
        dim = memory.size(2)
        positions = interleaved_sinusoids(position_angles(tokens.size(1), dim, tokens.device))
        x = self.embedding(tokens) * dim**0.5 + positions
        for layer in self.layers:
            x = layer(x, memory, memory_mask)
        return self.output(self.norm(x))


class IcefallConformer(Encoder):
    """The encoder of icefall's conformer_ctc. Only an imported checkpoint can hold one."""

    Config = ConformerConfig

    def __init__(
        self,
        config: ConformerConfig,
        num_features: int,
        feature_scale: float | None = None,  # None normalises the features instead.
        has_convolution_norm: bool = True,
    ) -> None:
        super().__init__(config, dim=config.attention_dim)
        self._feature_scale, self._has_convolution_norm = feature_scale, has_convolution_norm
        self.feature_norm = FixedNorm(num_features) if feature_scale is None else nn.Identity()
        self.subsampling = UnpaddedSubsampling(num_features, self.dim)
        self.layers = nn.ModuleList(
            EncoderLayer(config, has_convolution_norm) for _ in range(config.num_encoder_layers)
        )
        self.norm = nn.LayerNorm(self.dim)

    def make_decoder(self, vocab_size: int, heads: HeadsConfig) -> nn.Module:
        return IcefallDecoder(vocab_size, self.dim, heads)

    def settings(self) -> dict[str, Any]:
        return {
            "feature_scale": self._feature_scale,
            "has_convolution_norm": self._has_convolution_norm,
        }

    def output_lengths(self, lengths: Lengths) -> Lengths:
        # icefall cannot take fewer than 7 frames; here they are padded, and give one.
        return (lengths - 3) // 4 * (lengths >= SUBSAMPLING_REACH) + (lengths < SUBSAMPLING_REACH)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = self.feature_norm(features) * (self._feature_scale or 1.0)
        x = torch.where(length_mask(lengths, x.size(1))[:, :, None], x, 0)
        x = self.subsampling(F.pad(x, (0, 0, 0, SUBSAMPLING_REACH - 1))) * self.dim**0.5
        x = x[:, : self.output_lengths(features.size(1))]
        mask = length_mask(self.output_lengths(lengths), x.size(1))
        angles = position_angles(x.size(1), self.dim, x.device)
        distances = interleaved_sinusoids(torch.cat([-angles[1:].flip(0), angles]))
        for layer in self.layers:
            x = layer(x, distances, mask)
        return self.norm(x), self.output_lengths(lengths)
