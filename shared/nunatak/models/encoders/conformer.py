"""The Conformer encoder (Gulati et al., 2020), built so that padding changes nothing."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.base import Lengths, divide_up
from nunatak.models.config import ConformerConfig
from nunatak.models.encoders.base import AfterLayer, Encoder, unchanged
from nunatak.models.kernels.depthwise import depthwise_convolution
from nunatak.models.layers import (
    FeatureNorm,
    FeedForward,
    Rotation,
    SelfAttention,
    length_mask,
    rotary_positions,
)


class Subsampling(nn.Module):
    """Two strided convolutions turn T frames into ceil(T / factor), so one frame is enough."""

    is_compiled = is_front_end = True

    def __init__(self, bins: int, channels: int, dim: int, factor: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, channels, 3, stride=2, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, stride=(factor // 2, 2), padding=1)
        self.project = nn.Linear(channels * divide_up(bins, 4), dim)
        self.norm = nn.LayerNorm(dim)  # keeps the first layer's residual branches from dominating
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Map (batch, frames, bins) to (batch, frames / factor, dim)."""
        x = torch.where(length_mask(lengths, features.size(1))[:, :, None], features, 0)
        x = self.first(x[..., None].permute(0, 3, 1, 2))
        x = F.relu(x * length_mask(divide_up(lengths, 2), x.size(2))[:, None, :, None])
        x = F.relu(self.second(x))
        return self.norm(self.project(x.permute(0, 2, 3, 1).flatten(2)))


class ConvolutionModule(nn.Module):
    """A gated depthwise convolution along time, which padding cannot reach."""

    def __init__(self, dim: int, kernel: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.project_in = nn.Linear(dim, 2 * dim)
        # As a channels-last conv2d it needs no copy of (batch, frames, dim), and has fast kernels.
        self.depthwise = nn.Conv2d(dim, dim, (1, kernel), padding=(0, kernel // 2), groups=dim)
        self.depthwise_norm = nn.LayerNorm(dim)  # BatchNorm would make results depend on the batch
        self.project_out = nn.Linear(dim, dim)
        self.dropout = nn.Dropout(dropout)
        self.kernels = {"depthwise": False}  # See `kernels.switch`.

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = F.glu(self.project_in(self.norm(x))) * mask[:, :, None]
        if self.kernels["depthwise"]:
            weight, bias = self.depthwise.weight.flatten(1), self.depthwise.bias
            assert bias is not None
            x = depthwise_convolution(x, weight, bias, left=weight.size(1) // 2)
        else:
            x = self.depthwise(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0]
        return self.dropout(self.project_out(F.silu(self.depthwise_norm(x))))


class ConformerLayer(nn.Module):
    """Attention and a convolution between two half-weight feed-forward layers."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        dim, hidden_dim, dropout = config.attention_dim, config.feedforward_dim, config.dropout
        self.feed_forward_in = FeedForward(dim, hidden_dim, dropout)
        self.attention = SelfAttention(dim, config.nhead, dropout)
        self.convolution = ConvolutionModule(dim, config.cnn_module_kernel, dropout)
        self.feed_forward_out = FeedForward(dim, hidden_dim, dropout)
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor) -> Tensor:
        """`x` is (batch, frames, dim), and `mask` is (batch, frames), true on real frames."""
        x = x.add(self.feed_forward_in(x), alpha=0.5)
        x = x + self.attention(x, rotation, mask)
        x = x + self.convolution(x, mask)
        return self.norm(x.add(self.feed_forward_out(x), alpha=0.5))


class Conformer(Encoder):
    """The Conformer, with rotary positions and with layer norm in place of batch norm."""

    Config = ConformerConfig

    def __init__(self, config: ConformerConfig, num_features: int) -> None:
        super().__init__(config, dim=config.attention_dim, num_layers=config.num_encoder_layers)
        self.feature_norm = FeatureNorm(num_features)
        self.subsampling = Subsampling(
            num_features, config.subsampling_channels, self.dim, config.subsampling_factor
        )
        self.layers = nn.ModuleList(ConformerLayer(config) for _ in range(self.num_layers))

    def output_lengths(self, lengths: Lengths) -> Lengths:
        return divide_up(lengths, self.config.subsampling_factor)

    def forward(
        self, features: Tensor, lengths: Tensor, after_layer: AfterLayer = unchanged
    ) -> tuple[Tensor, Tensor]:
        x = self.subsampling(self.feature_norm(features), lengths)
        lengths = self.output_lengths(lengths)
        mask = length_mask(lengths, x.size(1))
        rotation = rotary_positions(x.size(1), self.dim // self.config.nhead, x.device)
        for number, layer in enumerate(self.layers, 1):
            x = after_layer(number, layer(x, rotation, mask))
        return x, lengths
