"""Deep Speech (Hannun et al., 2014) and Deep Speech 2 (Amodei et al., 2016)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.base import Lengths, divide_up
from nunatak.models.config import DeepSpeech2Config, DeepSpeechConfig
from nunatak.models.encoders.base import AfterLayer, Encoder, unchanged
from nunatak.models.layers import FeatureNorm, length_mask
from nunatak.runtime.precision import without_autocast

CONTEXT_FRAMES = 9  # that Deep Speech's first layer sees on each side
RELU_CEILING = 20.0
BIN_STRIDE = 4  # of Deep Speech 2's first convolution
_CELLS = {"plain": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}


def clipped_relu() -> nn.Module:
    return nn.Hardtanh(0.0, RELU_CEILING)


def dense(inputs: int, outputs: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), clipped_relu(), nn.Dropout(dropout))


class BidirectionalRnn(nn.Module):
    """The sum of both directions. The backward one starts at each utterance's own last frame.

    Reversing within the lengths does what packing does, with fixed shapes and no host sync.
    """

    def __init__(self, cell: str, dim: int) -> None:
        super().__init__()
        self.forwards = _CELLS[cell](dim, dim, batch_first=True)
        self.backwards = _CELLS[cell](dim, dim, batch_first=True)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """`x` and the result are (batch, frames, dim)."""
        times = torch.arange(x.size(1), device=x.device)
        mirrored = torch.where(times < lengths[:, None], lengths[:, None] - 1 - times, times)
        mirrored = mirrored[:, :, None].expand_as(x)
        with without_autocast(x.device):  # rounding adds up along a recurrence
            x = x.float()
            backward = self.backwards(x.gather(1, mirrored))[0].gather(1, mirrored)
            return self.forwards(x)[0] + backward


class _Recurrent(Encoder):
    """What both Deep Speech encoders share: normalised features, and one stride over time."""

    def __init__(self, config: DeepSpeechConfig, num_features: int, num_layers: int = 0) -> None:
        super().__init__(config, dim=config.rnn_dim, num_layers=num_layers)
        self.feature_norm = FeatureNorm(num_features)

    def output_lengths(self, lengths: Lengths) -> Lengths:
        return divide_up(lengths, self.config.rnn_stride)

    def _prepare(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalised features, with zeros for padding, and the output lengths."""
        is_real = length_mask(lengths, features.size(1))[:, :, None]
        return torch.where(is_real, self.feature_norm(features), 0), self.output_lengths(lengths)


class DeepSpeech(_Recurrent):
    """Three dense layers over a window of frames, one bidirectional RNN, and a dense layer."""

    Config = DeepSpeechConfig
    needs_characters = True

    def __init__(self, config: DeepSpeechConfig, num_features: int) -> None:
        super().__init__(config, num_features)
        dim, dropout = config.rnn_dim, config.dropout
        # A dense layer on a sliding window is a convolution.
        self.window = nn.Conv1d(
            num_features, dim, 2 * CONTEXT_FRAMES + 1, config.rnn_stride, CONTEXT_FRAMES
        )
        self.before = nn.Sequential(
            clipped_relu(), nn.Dropout(dropout), dense(dim, dim, dropout), dense(dim, dim, dropout)
        )
        self.rnn = BidirectionalRnn(config.rnn_cell or "plain", dim)
        self.after = dense(dim, dim, dropout)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self._prepare(features, lengths)
        x = self.before(self.window(x.transpose(1, 2)).transpose(1, 2))
        return self.after(self.rnn(x, lengths)), lengths


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions. Norms are per frame, so results are batch-independent."""

    def __init__(self, bins: int, channels: int, dropout: float) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm([bins, channels]) for _ in range(2))
        self.convolutions = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """`x` is (batch, frames, bins, channels), which is the convolutions' fast layout."""
        y = x
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            y = F.hardtanh(norm(y), 0.0, RELU_CEILING) * mask[:, :, None, None]
            y = convolution(y.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x + self.dropout(y)


class DeepSpeech2(_Recurrent):
    """A strided convolution, residual blocks, bidirectional GRUs and a dense layer."""

    Config = DeepSpeech2Config

    def __init__(self, config: DeepSpeech2Config, num_features: int) -> None:
        super().__init__(config, num_features, num_layers=config.num_rnn_layers)
        dim, channels, dropout = config.rnn_dim, config.cnn_channels, config.dropout
        bins = divide_up(num_features, BIN_STRIDE)
        self.stem = nn.Conv2d(1, channels, (11, 9), (config.rnn_stride, BIN_STRIDE), (5, 4))
        self.blocks = nn.ModuleList(
            ResidualBlock(bins, channels, dropout) for _ in range(config.num_cnn_blocks)
        )
        self.project = nn.Sequential(clipped_relu(), nn.Linear(bins * channels, dim))
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(config.num_rnn_layers))
        self.rnns = nn.ModuleList(
            BidirectionalRnn(config.rnn_cell or "gru", dim) for _ in self.norms
        )
        self.dropout = nn.Dropout(dropout)
        self.after = nn.Sequential(nn.LayerNorm(dim), dense(dim, dim, dropout))

    def forward(
        self, features: Tensor, lengths: Tensor, after_layer: AfterLayer = unchanged
    ) -> tuple[Tensor, Tensor]:
        x, lengths = self._prepare(features, lengths)
        x = self.stem(x[:, None]).permute(0, 2, 3, 1).contiguous()
        mask = length_mask(lengths, x.size(1))
        for block in self.blocks:
            x = block(x, mask)
        x = self.project(x.flatten(2))
        for number, (norm, rnn) in enumerate(zip(self.norms, self.rnns, strict=True), 1):
            x = after_layer(number, x + self.dropout(rnn(norm(x), lengths)))
        return self.after(x), lengths
