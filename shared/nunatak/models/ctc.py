"""CTC models: features in, log-probabilities out."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor, nn

from nunatak.config import option
from nunatak.errors import UserError
from nunatak.models.attention_decoder import AttentionDecoder
from nunatak.models.conformer import ConformerLayer, Lengths, Subsampling, divide_up
from nunatak.models.layers import FeatureNorm, length_mask, rotary_positions


@dataclass(frozen=True)
class ModelConfig:
    """Model."""

    model: Literal["ctc"] = option("ctc", "The architecture: ctc is a Conformer")
    attention_dim: int = option(256, "Width of the encoder and the decoder", at_least=2)
    nhead: int = option(4, "Attention heads", at_least=1)
    feedforward_dim: int = option(1024, "Width of the feed-forward layers", at_least=1)
    num_encoder_layers: int = option(12, "Encoder layers", at_least=1)
    cnn_module_kernel: int = option(31, "Frames that a convolution module sees; odd", at_least=1)
    subsampling_factor: int = option(4, "Feature frames per output frame: 2, 4 or 6", at_least=2)
    subsampling_channels: int = option(128, "Channels of the subsampling", at_least=1)
    dropout: float = option(0.1, "Dropout rate", at_least=0, at_most=0.9)
    att_rate: float = option(
        0.0, "Weight of the attention decoder's loss; 0 builds no decoder", at_least=0, at_most=0.99
    )
    num_decoder_layers: int = option(6, "Layers of the attention decoder", at_least=0)

    def __post_init__(self) -> None:
        if self.attention_dim % (2 * self.nhead):
            raise UserError(
                f"--attention-dim {self.attention_dim} must be a multiple of twice --nhead "
                f"{self.nhead}."
            )
        if self.cnn_module_kernel % 2 == 0:
            raise UserError(f"--cnn-module-kernel {self.cnn_module_kernel} must be odd.")
        if self.subsampling_factor not in (2, 4, 6):
            raise UserError(f"--subsampling-factor {self.subsampling_factor} must be 2, 4 or 6.")
        if self.att_rate and not self.num_decoder_layers:
            raise UserError(
                f"--att-rate {self.att_rate} needs a decoder. Raise --num-decoder-layers, or use "
                "--att-rate 0."
            )


class Encoded(NamedTuple):
    log_probs: Tensor  # (batch, frames, vocabulary), float32
    hidden: Tensor  # (batch, frames, dim), for the attention decoder
    mask: Tensor  # (batch, frames), true on real frames


class CtcModel(nn.Module):
    """A Conformer with a CTC output and, if `att_rate` is set, an attention decoder."""

    def __init__(self, config: ModelConfig, num_features: int, vocab_size: int) -> None:
        super().__init__()
        dim, heads, hidden_dim = config.attention_dim, config.nhead, config.feedforward_dim
        self.config = config
        self.feature_norm = FeatureNorm(num_features)
        self.subsampling = Subsampling(
            num_features, config.subsampling_channels, dim, config.subsampling_factor
        )
        self.layers = nn.ModuleList(
            ConformerLayer(dim, heads, hidden_dim, config.cnn_module_kernel, config.dropout)
            for _ in range(config.num_encoder_layers)
        )
        self.output = nn.Linear(dim, vocab_size)
        self.decoder = None
        if config.att_rate:
            self.decoder = AttentionDecoder(
                vocab_size, dim, heads, hidden_dim, config.num_decoder_layers, config.dropout
            )

    def output_lengths(self, lengths: Lengths) -> Lengths:
        return divide_up(lengths, self.config.subsampling_factor)

    def forward(self, features: Tensor, lengths: Tensor) -> Encoded:
        """features: (batch, frames, bins). lengths: (batch,), each at least 1, on any device."""
        lengths = lengths.to(features.device, non_blocking=True)
        x = self.subsampling(self.feature_norm(features), lengths)
        mask = length_mask(self.output_lengths(lengths), x.size(1))
        rotation = rotary_positions(x.size(1), x.size(2) // self.config.nhead, x.device)
        for layer in self.layers:
            x = layer(x, rotation, mask)
        return Encoded(self.output(x).float().log_softmax(dim=-1), x, mask)
