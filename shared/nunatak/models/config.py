"""The options of each encoder and of the heads. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from typing import Literal

from nunatak.config import option
from nunatak.errors import UserError
from nunatak.models.encoders.zipformer.config import ZipformerConfig

INNER_CTC_MODELS = ("inter_ctc", "sc_ctc", "hc_ctc")
# As values of --model, these mean the encoder of that name under a CTC output and no other head.
PLAIN_MODELS = ("deepspeech", "deepspeech2")
MODELS = ("ctc", *INNER_CTC_MODELS, *PLAIN_MODELS)
PREDICTOR_GROUP = 4  # Channels per group in the RNN-T predictor's convolution.
TRANSDUCER_SIZES = ("decoder_dim", "joiner_dim", "context_size")


def check_heads(attention_dim: int, heads: int) -> None:
    """Rotary position embeddings need an even head dimension."""
    if attention_dim % (2 * heads):
        raise UserError(
            f"--attention-dim {attention_dim} must be a multiple of twice --nhead {heads}."
        )


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The choice of encoder."""

    encoder: str | None = option(
        "conformer", "conformer, fastconformer, zipformer, deepspeech or deepspeech2."
    )


@dataclass(frozen=True, kw_only=True)
class _DropoutConfig:
    """The one option that every encoder and the attention decoder share."""

    dropout: float = option(0.1, "Dropout rate.", at_least=0, at_most=0.9)

    def idle_options(self, *, has_decoder: bool) -> list[str]:
        """The encoder's and heads' options that have no effect with this encoder."""
        return []


@dataclass(frozen=True, kw_only=True)
class _AttentionConfig(_DropoutConfig):
    """The sizes that the Conformer and the attention decoder share."""

    nhead: int = option(4, "Attention heads.", at_least=1)
    feedforward_dim: int = option(1024, "Feed-forward dimension.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class ConformerConfig(_AttentionConfig):
    """The Conformer encoder."""

    attention_dim: int = option(256, "Encoder dimension.", at_least=2)
    num_encoder_layers: int = option(12, "Encoder layers.", at_least=1)
    cnn_module_kernel: int = option(31, "Convolution kernel size; odd.", at_least=1)
    subsampling_factor: int = option(4, "Subsampling factor: 2, 4 or 6.", at_least=2)
    subsampling_channels: int = option(128, "Subsampling channels.", at_least=1)

    subsampling_factors = (2, 4, 6)

    def __post_init__(self) -> None:
        check_heads(self.attention_dim, self.nhead)
        if self.cnn_module_kernel % 2 == 0:
            raise UserError(f"--cnn-module-kernel {self.cnn_module_kernel} must be odd.")
        if self.subsampling_factor not in self.subsampling_factors:
            factors = "{}, {} or {}".format(*self.subsampling_factors)
            raise UserError(f"--subsampling-factor {self.subsampling_factor} must be {factors}.")


@dataclass(frozen=True, kw_only=True)
class FastConformerConfig(ConformerConfig):
    """The FastConformer encoder."""

    cnn_module_kernel: int = option(9, "Convolution kernel size; odd.", at_least=1)
    subsampling_factor: int = option(8, "Subsampling factor: 2, 4 or 8.", at_least=2)
    subsampling_channels: int = option(256, "Subsampling channels.", at_least=1)

    subsampling_factors = (2, 4, 8)


@dataclass(frozen=True, kw_only=True)
class DeepSpeechConfig(_DropoutConfig):
    """Both Deep Speech encoders."""

    rnn_dim: int = option(768, "RNN hidden size.", at_least=1)
    rnn_cell: Literal["plain", "gru", "lstm"] | None = option(
        None, "RNN cell. (default: plain in deepspeech, gru in deepspeech2)"
    )
    rnn_stride: int = option(2, "Subsampling factor.", at_least=1, at_most=8)


@dataclass(frozen=True, kw_only=True)
class DeepSpeech2Config(DeepSpeechConfig):
    """The Deep Speech 2 encoder."""

    num_rnn_layers: int = option(3, "RNN layers.", at_least=1)
    num_cnn_blocks: int = option(2, "Residual convolution blocks.", at_least=0)
    cnn_channels: int = option(32, "Convolution channels.", at_least=1)


ENCODER_CONFIGS: dict[str, type] = {
    "conformer": ConformerConfig,
    "fastconformer": FastConformerConfig,
    "zipformer": ZipformerConfig,
    "deepspeech": DeepSpeechConfig,
    "deepspeech2": DeepSpeech2Config,
}


@dataclass(frozen=True, kw_only=True)
class HeadsConfig(_AttentionConfig):
    """The heads on top of the encoder."""

    model: str = option(
        "ctc",
        "ctc; inter_ctc, sc_ctc or hc_ctc for intermediate CTC; deepspeech or deepspeech2; or "
        "file.py:Class for a whole model of your own.",
    )
    att_rate: float = option(
        0.0,
        "Attention decoder loss weight; 1 trains it without CTC.",
        at_least=0,
        at_most=1,
    )
    num_decoder_layers: int = option(6, "Attention decoder layers.", at_least=0)
    ctc_dropout: float = option(0.0, "Dropout before the CTC output.", at_least=0, at_most=0.9)
    inter_layers: tuple[int, ...] = option(
        (), "Layers with intermediate CTC, from 1. (default: evenly spaced)", at_least=1
    )
    inter_weight: float | None = option(
        None,
        "Intermediate CTC weight. (default: the paper's)",
        at_least=0.01,
        at_most=0.99,
    )

    use_transducer: bool = option(False, "Train an RNN-T head with a stateless predictor.")
    use_ctc: bool | None = option(
        None,
        "Train a CTC head. (default: true, unless another head is trained alone)",
    )
    decoder_dim: int = option(512, "RNN-T predictor dimension.", at_least=4)
    joiner_dim: int = option(512, "RNN-T joiner dimension.", at_least=1)
    context_size: int = option(2, "RNN-T predictor context, in tokens.", at_least=1, at_most=16)

    def __post_init__(self) -> None:
        if self.use_ctc is False and self.model in INNER_CTC_MODELS:
            raise UserError(
                f"--model {self.model} needs the CTC output. Give --use-ctc true, or --model ctc."
            )
        if self.has_ctc and self.has_decoder and self.att_rate == 1 and not self.use_transducer:
            raise UserError(
                "--att-rate 1 leaves no weight for the CTC loss. Lower it, or drop the flags that "
                "need CTC."
            )
        if self.use_transducer and self.context_size > 1 and self.decoder_dim % PREDICTOR_GROUP:
            raise UserError(
                f"--decoder-dim {self.decoder_dim} must be a multiple of {PREDICTOR_GROUP}."
            )
        if self.att_rate and not self.num_decoder_layers:
            raise UserError(
                f"--att-rate {self.att_rate} needs a decoder. Raise --num-decoder-layers, or use "
                "--att-rate 0."
            )

    @property
    def has_decoder(self) -> bool:
        return self.att_rate > 0 and self.model not in PLAIN_MODELS

    @property
    def has_ctc(self) -> bool:
        if self.use_ctc is not None or self.model in INNER_CTC_MODELS:
            return self.use_ctc is not False
        return self.att_rate < 1 if self.has_decoder else not self.use_transducer

    @property
    def options_in_use(self) -> list[str]:
        """The fields that have an effect with the heads that were chosen."""
        names = ["model", "use_transducer", "use_ctc"]
        if self.use_transducer:
            names += TRANSDUCER_SIZES
        if self.has_ctc:
            names += ["ctc_dropout"]
        if self.model not in PLAIN_MODELS:
            names += ["att_rate", "num_decoder_layers"]
        if self.has_decoder:
            names += ["nhead", "feedforward_dim", "dropout"]
        if self.model in INNER_CTC_MODELS:
            names += ["inter_layers", "inter_weight"]
        return names


MODEL_GROUPS = (EncoderConfig, *ENCODER_CONFIGS.values(), HeadsConfig)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(HeadsConfig, ConformerConfig, DeepSpeech2Config):
    """Every model flag at once, as a whole model named by `--model file.py:Class` gets them."""

    @property
    def options_in_use(self) -> list[str]:
        return list(vars(self))
