"""Whisper's encoder (Radford et al., 2022), under new heads, on each utterance's true length.

The modules have the names that their weights have on Hugging Face.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.base import Lengths, divide_up
from nunatak.models.encoders.base import AfterLayer, Encoder, unchanged
from nunatak.models.kernels.linear import Linear
from nunatak.models.layers import length_mask

# All three are log10 of power.
_RANGE = 8.0  # Dynamic range: 80 dB.
_PEAK = 1.5  # Each utterance's peak is normalised to this, a typical level for speech.
_QUIETEST_PEAK = -4.5  # Limits the gain, so that near-silence stays quiet.


@dataclass(frozen=True)
class WhisperConfig:
    """Whisper's sizes come with its weights, so only the dropout rate can be chosen."""

    dropout: float = 0.0


class Attention(nn.Module):
    """Multi-head attention. Its queries, keys and values are (batch, heads, positions, values)."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj = Linear(dim, dim), Linear(dim, dim, bias=False)
        self.v_proj, self.out_proj = Linear(dim, dim), Linear(dim, dim)

    def _split(self, x: Tensor) -> Tensor:
        return x.view(x.size(0), x.size(1), self.heads, -1).transpose(1, 2)

    def queries(self, x: Tensor) -> Tensor:
        return self._split(self.q_proj(x))

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._split(self.k_proj(x)), self._split(self.v_proj(x))

    def attend(
        self,
        x: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        return self._mix(self.queries(x), keys, values, mask, is_causal)

    def _mix(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, is_causal: bool
    ) -> Tensor:
        attended = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=is_causal)
        return self.out_proj(attended.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self._mix(self.queries(x), *self.keys_and_values(x), mask, is_causal=False)


class _Layer(nn.Module):
    def __init__(self, dim: int, heads: int, feedforward_dim: int, dropout: float) -> None:
        super().__init__()
        self.self_attn_layer_norm, self.self_attn = nn.LayerNorm(dim), Attention(dim, heads)
        self.final_layer_norm = nn.LayerNorm(dim)
        self.fc1, self.fc2 = Linear(dim, feedforward_dim), Linear(feedforward_dim, dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.self_attn_layer_norm(x), mask))
        return x + self.dropout(self.fc2(F.gelu(self.fc1(self.final_layer_norm(x)))))


class WhisperEncoder(Encoder):
    """It takes `WhisperFeatures`, and gives a frame every 20 ms."""

    Config = WhisperConfig

    def __init__(
        self,
        config: WhisperConfig,
        num_features: int,
        dim: int,
        heads: int,
        feedforward_dim: int,
        num_layers: int,
    ) -> None:
        super().__init__(config, dim=dim, num_layers=num_layers)
        self._sizes = {"heads": heads, "feedforward_dim": feedforward_dim}
        self.conv1 = nn.Conv1d(num_features, dim, kernel_size=3, padding=1)
        self.conv2 = nn.Conv1d(dim, dim, kernel_size=3, stride=2, padding=1)
        self.layers = nn.ModuleList(
            _Layer(dim, heads, feedforward_dim, config.dropout) for _ in range(num_layers)
        )
        self.layer_norm = nn.LayerNorm(dim)

    def settings(self) -> dict[str, Any]:
        return {"dim": self.dim, "num_layers": self.num_layers, **self._sizes}

    def output_lengths(self, lengths: Lengths) -> Lengths:
        return divide_up(lengths, 2)

    def _positions(self, frames: int, device: torch.device) -> Tensor:
        """Whisper's table of 30 s holds these values. Computing them sets no limit on length."""
        rates = 10000.0 ** -torch.linspace(0, 1, self.dim // 2, device=device)
        angles = torch.arange(frames, device=device, dtype=torch.float32)[:, None] * rates
        return torch.cat([angles.sin(), angles.cos()], dim=1)

    def forward(
        self, features: Tensor, lengths: Tensor, after_layer: AfterLayer = unchanged
    ) -> tuple[Tensor, Tensor]:
        is_real = length_mask(lengths, features.size(1))[:, None]
        x = peak_normalized(features.transpose(1, 2), is_real)
        x = F.gelu(self.conv2(F.gelu(self.conv1(x * is_real)) * is_real)).transpose(1, 2)
        x = x + self._positions(x.size(1), x.device)
        lengths = self.output_lengths(lengths)
        mask = length_mask(lengths, x.size(1))[:, None, None, :]
        for number, layer in enumerate(self.layers, 1):
            x = after_layer(number, layer(x, mask))
        return self.layer_norm(x), lengths


def peak_normalized(features: Tensor, is_real: Tensor) -> Tensor:
    """Scale (batch, bins, frames) as Whisper does, after normalising each utterance's peak.

    The gain then changes no result. That lets sherpa-onnx, which sets its own gain, run the model.
    """
    decades = features / math.log(10)
    peak = decades.masked_fill(~is_real, _QUIETEST_PEAK).amax(dim=(1, 2), keepdim=True)
    below_peak = (decades - peak.clamp(min=_QUIETEST_PEAK)).clamp(-_RANGE, 0)
    return (below_peak + _PEAK + 4) / 4
