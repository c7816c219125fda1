"""The tokenizer options of the ASR task. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from typing import Literal

from nunatak.config import option


@dataclass(frozen=True)
class TokenizerConfig:
    """Tokens."""

    tokenizer: str | None = option(
        None,
        "Train on other tokens than stage 2's: char, a number of pieces, or a SentencePiece "
        "model, tokens.txt or Hugging Face tokenizer.json.",
    )
    piece_model: Literal["bpe", "unigram"] | None = option(
        None,
        "The kind of SentencePiece model that --tokenizer N learns, and that stage 2 must have "
        "made. By default bpe is learned, and any is taken.",
    )
    inter_tokenizers: tuple[str, ...] = option(
        (), "The tokens of hc_ctc's inner layers, lowest first, each written as for --tokenizer."
    )
