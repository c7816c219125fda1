"""The options of all CTC models. Each model names those that it reads."""

from dataclasses import dataclass
from typing import Literal

from nunatak.config import option
from nunatak.errors import UserError


def check_heads(attention_dim: int, heads: int) -> None:
    """Rotary positions turn each head's values in pairs."""
    if attention_dim % (2 * heads):
        raise UserError(
            f"--attention-dim {attention_dim} must be a multiple of twice --nhead {heads}."
        )


@dataclass(frozen=True)
class ModelConfig:
    """Model."""

    model: str = option(
        "ctc",
        "ctc (a Conformer), inter_ctc, sc_ctc, hc_ctc, deepspeech, deepspeech2, or your own as "
        "file.py:Class or package.module:Class",
    )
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
    inter_layers: tuple[int, ...] = option(
        (), "Layers, from 1, with an inner CTC loss (default: evenly spaced)", at_least=1
    )
    inter_weight: float | None = option(
        None,
        "Inner losses' share of the CTC loss (default: the paper's)",
        at_least=0.01,
        at_most=0.99,
    )
    rnn_dim: int = option(768, "Width of the Deep Speech models", at_least=1)
    rnn_cell: Literal["plain", "gru", "lstm"] | None = option(
        None, "Their recurrent unit (default: plain in deepspeech, gru in deepspeech2)"
    )
    rnn_stride: int = option(2, "Their feature frames per output frame", at_least=1, at_most=8)
    num_rnn_layers: int = option(3, "Recurrent layers of deepspeech2", at_least=1)
    num_cnn_blocks: int = option(2, "Residual blocks of deepspeech2", at_least=0)
    cnn_channels: int = option(32, "Channels of deepspeech2's convolutions", at_least=1)

    def __post_init__(self) -> None:
        check_heads(self.attention_dim, self.nhead)
        if self.cnn_module_kernel % 2 == 0:
            raise UserError(f"--cnn-module-kernel {self.cnn_module_kernel} must be odd.")
        if self.subsampling_factor not in (2, 4, 6):
            raise UserError(f"--subsampling-factor {self.subsampling_factor} must be 2, 4 or 6.")
        if self.att_rate and not self.num_decoder_layers:
            raise UserError(
                f"--att-rate {self.att_rate} needs a decoder. Raise --num-decoder-layers, or use "
                "--att-rate 0."
            )
