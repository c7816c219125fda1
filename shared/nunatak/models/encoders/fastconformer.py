"""The FastConformer (Rekesh et al., 2023), and Parakeet, which is a pretrained one.

The modules have the names that Parakeet's weights have on Hugging Face.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.base import Lengths, divide_up
from nunatak.models.config import FastConformerConfig
from nunatak.models.encoders.base import AfterLayer, Encoder, unchanged
from nunatak.models.kernels.depthwise import depthwise_convolution
from nunatak.models.kernels.linear import Linear
from nunatak.models.layers import FeatureNorm, FrozenBatchNorm, length_mask


class Subsampling(nn.Module):
    """A strided convolution, then depthwise separable ones: T frames become ceil(T / factor)."""

    is_compiled = is_front_end = True

    def __init__(self, bins: int, channels: int, dim: int, factor: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(1, channels, 3, 2, 1), nn.ReLU(inplace=True)])
        for _ in range(factor.bit_length() - 2):
            self.layers += [
                nn.Conv2d(channels, channels, 3, 2, 1, groups=channels),
                nn.Conv2d(channels, channels, 1),
                nn.ReLU(inplace=True),
            ]
        self.linear = Linear(channels * divide_up(bins, factor), dim)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Map (batch, frames, bins) to (batch, frames / factor, dim)."""
        x = torch.where(length_mask(lengths, features.size(1))[:, :, None], features, 0)
        x = x[..., None].permute(0, 3, 1, 2)
        for layer in self.layers:
            if isinstance(layer, nn.ReLU):  # The next convolution must find zeros after the end.
                lengths = divide_up(lengths, 2)
                x = x * length_mask(lengths, x.size(2))[:, None, :, None]
            x = layer(x)
        return self.linear(x.transpose(1, 2).flatten(2))


class _FeedForward(nn.Module):
    def __init__(self, dim: int, hidden_dim: int, bias: bool) -> None:
        super().__init__()
        self.linear1, self.linear2 = Linear(dim, hidden_dim, bias), Linear(hidden_dim, dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(F.silu(self.linear1(x), inplace=torch.is_inference_mode_enabled()))


class _Attention(nn.Module):
    """Self-attention with Transformer-XL's relative positions (Dai et al., 2019)."""

    def __init__(self, dim: int, heads: int, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj = Linear(dim, dim, bias), Linear(dim, dim, bias)
        self.v_proj, self.o_proj = Linear(dim, dim, bias), Linear(dim, dim, bias)
        self.relative_k_proj = Linear(dim, dim, bias=False)
        # As vectors, these get neither weight decay nor Muon's update.
        self.bias_u, self.bias_v = nn.Parameter(torch.zeros(dim)), nn.Parameter(torch.zeros(dim))

    def _split(self, x: Tensor) -> Tensor:
        """Map (batch, frames, dim) to (batch, heads, frames, head_dim)."""
        return x.reshape(x.size(0), x.size(1), self.heads, -1).transpose(1, 2)

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        batch, frames, dim = x.shape
        query, scale = self.q_proj(x), (self.o_proj.in_features // self.heads) ** -0.5
        by_distance = self._split((query + self.bias_v.to(query.dtype)) * scale) @ self._split(
            self.relative_k_proj(positions)
        ).transpose(2, 3)
        # Column c of 2 T holds the distance T - c. Read in rows that are one shorter, and from
        # offset T, column j of row i holds the distance i - j.
        by_key = by_distance.flatten(2)[:, :, frames:].reshape(batch, self.heads, frames, -1)
        attended = F.scaled_dot_product_attention(
            self._split(query + self.bias_u.to(query.dtype)),
            self._split(self.k_proj(x)),
            self._split(self.v_proj(x)),
            torch.where(mask[:, None, None, :], by_key[..., :frames], -math.inf),
        )
        return self.o_proj(attended.transpose(1, 2).reshape(batch, frames, dim))


class _Convolution(nn.Module):
    def __init__(self, dim: int, kernel: int, norm: nn.Module, bias: bool) -> None:
        super().__init__()
        self.pointwise_conv1 = Linear(dim, 2 * dim, bias)
        # As a channels-last conv2d it needs no copy of (batch, frames, dim), and has fast kernels.
        self.depthwise_conv = nn.Conv2d(
            dim, dim, (1, kernel), padding=(0, kernel // 2), groups=dim, bias=bias
        )
        self.norm = norm
        self.pointwise_conv2 = Linear(dim, dim, bias)
        self.kernels = {"depthwise": False} if bias else {}  # See `kernels.switch`.

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = F.glu(self.pointwise_conv1(x)) * mask[:, :, None]
        if self.kernels.get("depthwise"):
            weight, bias = self.depthwise_conv.weight.flatten(1), self.depthwise_conv.bias
            assert bias is not None
            x = depthwise_convolution(x, weight, bias, left=weight.size(1) // 2)
        else:
            x = self.depthwise_conv(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0]
        return self.pointwise_conv2(F.silu(self.norm(x)))


class FastConformerLayer(nn.Module):
    """Attention and a convolution between two half-weight feed-forward layers."""

    def __init__(
        self,
        config: FastConformerConfig,
        conv_norm: nn.Module,
        attention_bias: bool,
        convolution_bias: bool,
    ) -> None:
        super().__init__()
        dim, hidden_dim = config.attention_dim, config.feedforward_dim
        self.norm_feed_forward1 = nn.LayerNorm(dim)
        self.feed_forward1 = _FeedForward(dim, hidden_dim, attention_bias)
        self.norm_self_att = nn.LayerNorm(dim)
        self.self_attn = _Attention(dim, config.nhead, attention_bias)
        self.norm_conv = nn.LayerNorm(dim)
        self.conv = _Convolution(dim, config.cnn_module_kernel, conv_norm, convolution_bias)
        self.norm_feed_forward2 = nn.LayerNorm(dim)
        self.feed_forward2 = _FeedForward(dim, hidden_dim, attention_bias)
        self.norm_out = nn.LayerNorm(dim)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        """`x` is (batch, frames, dim), and `mask` is (batch, frames), true on real frames."""
        x = x.add(self.dropout(self.feed_forward1(self.norm_feed_forward1(x))), alpha=0.5)
        x = x + self.dropout(self.self_attn(self.norm_self_att(x), positions, mask))
        x = x + self.dropout(self.conv(self.norm_conv(x), mask))
        x = x.add(self.dropout(self.feed_forward2(self.norm_feed_forward2(x))), alpha=0.5)
        return self.norm_out(x)


def _relative_positions(frames: int, dim: int, device: torch.device) -> Tensor:
    """Interleaved sines and cosines (1, 2 T, dim) of the distances from T down to 1 - T."""
    rates = 10000.0 ** (-torch.arange(0, dim, 2, device=device, dtype=torch.float32) / dim)
    angles = torch.arange(frames, -frames, -1, device=device).float()[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[None]


class FastConformer(Encoder):
    """The FastConformer to train from scratch: global CMVN, and layer norm for batch norm."""

    Config = FastConformerConfig
    _FeatureNorm: type[nn.Module] = FeatureNorm
    _ConvNorm: type[nn.Module] = nn.LayerNorm

    def __init__(
        self,
        config: FastConformerConfig,
        num_features: int,
        *,
        scale_input: bool = True,
        attention_bias: bool = True,  # of the feed-forward layers too
        convolution_bias: bool = True,
    ) -> None:
        super().__init__(config, dim=config.attention_dim, num_layers=config.num_encoder_layers)
        biases = {"attention_bias": attention_bias, "convolution_bias": convolution_bias}
        self._settings = {"scale_input": scale_input, **biases}
        self._scale = math.sqrt(self.dim) if scale_input else 1.0
        self.feature_norm = self._FeatureNorm(num_features)
        self.subsampling = Subsampling(
            num_features, config.subsampling_channels, self.dim, config.subsampling_factor
        )
        self.layers = nn.ModuleList(
            FastConformerLayer(config, self._ConvNorm(self.dim), **biases)
            for _ in range(self.num_layers)
        )

    def settings(self) -> dict[str, bool]:
        return self._settings

    def output_lengths(self, lengths: Lengths) -> Lengths:
        return divide_up(lengths, self.config.subsampling_factor)

    def forward(
        self, features: Tensor, lengths: Tensor, after_layer: AfterLayer = unchanged
    ) -> tuple[Tensor, Tensor]:
        # The residual stream stays in float32 under autocast, where this scale could overflow.
        x = self.subsampling(self.feature_norm(features), lengths).float() * self._scale
        lengths = self.output_lengths(lengths)
        mask = length_mask(lengths, x.size(1))
        positions = _relative_positions(x.size(1), self.dim, x.device)
        for number, layer in enumerate(self.layers, 1):
            x = after_layer(number, layer(x, positions, mask))
        return x, lengths


class Parakeet(FastConformer):
    """It takes `NemoFeatures`, which are normalised already, and has pretrained batch norms."""

    _FeatureNorm = nn.Identity
    _ConvNorm = FrozenBatchNorm
