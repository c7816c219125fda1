"""The options of the tasks' losses. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from typing import Literal

from nunatak.config import option


@dataclass(frozen=True)
class TokenizerConfig:
    """Tokens."""

    tokenizer: str | None = option(
        None,
        "Train on other tokens than stage 2's: char, a number of BPE pieces, or a SentencePiece "
        "model, tokens.txt or Hugging Face tokenizer.json.",
    )
    inter_tokenizers: tuple[str, ...] = option(
        (), "The tokens of hc_ctc's inner layers, lowest first, each written as for --tokenizer."
    )


@dataclass(frozen=True)
class LossConfig:
    """The losses of speech recognition."""

    label_smoothing: float = option(0.1, "Smooth the decoder's targets.", at_least=0, at_most=1)
    ctc_loss: Literal["torch", "k2"] = option("torch", "The library that computes the CTC loss.")
    cr_ctc: bool = option(False, "Train on two views of each cut, and make their outputs agree.")
    cr_loss_scale: float = option(0.2, "The weight of CR-CTC's consistency loss.", at_least=0)
    cr_warmup_steps: int = option(0, "That weight rises from 0 over so many steps.", at_least=0)
    time_mask_ratio: float = option(2.5, "CR-CTC multiplies the time masking by this.", at_least=0)


@dataclass(frozen=True)
class TtsLossConfig:
    """The losses of text-to-speech."""

    gate_weight: float = option(1.0, "The weight of the stop gate's loss.", at_least=0.001)
    gate_pos_weight: float = option(8.0, "In that loss, the last step's weight.", at_least=0.001)
    guide_weight: float = option(1.0, "The weight of the guided attention loss.", at_least=0)
    guide_sigma: float = option(0.2, "The width of the diagonal that it spares.", at_least=0.01)
