"""The options of the text-to-speech model. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass

from nunatak.config import option
from nunatak.errors import UserError
from nunatak.models.config import check_heads


@dataclass(frozen=True)
class TtsModelConfig:
    """Model."""

    attention_dim: int = option(256, "Model dimension of the encoder and the decoder.", at_least=2)
    nhead: int = option(4, "Number of attention heads.", at_least=1)
    feedforward_dim: int = option(1024, "Feed-forward dimension.", at_least=1)
    num_encoder_layers: int = option(4, "Number of text encoder layers.", at_least=1)
    num_decoder_layers: int = option(4, "Number of mel decoder layers.", at_least=1)
    reduction_factor: int = option(2, "Mel frames per decoder step.", at_least=1, at_most=16)
    prenet_dim: int = option(256, "Hidden size of the pre-net.", at_least=1)
    prenet_dropout: float = option(0.5, "Dropout rate of the pre-net.", at_least=0, at_most=0.9)
    postnet_dim: int = option(256, "Channels of the post-net.", at_least=1)
    postnet_layers: int = option(5, "Number of post-net convolutions.", at_least=1)
    guided_heads: int = option(2, "Heads per decoder layer with guided attention.", at_least=1)
    dropout: float = option(0.1, "Dropout rate outside the pre-net.", at_least=0, at_most=0.9)

    def __post_init__(self) -> None:
        check_heads(self.attention_dim, self.nhead)
        if self.guided_heads > self.nhead:
            raise UserError(
                f"--guided-heads {self.guided_heads} must be at most --nhead {self.nhead}."
            )
