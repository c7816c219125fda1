"""The tokenizer options of the ASR task. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from typing import Literal

from nunatak.config import option


@dataclass(frozen=True)
class TokenizerConfig:
    """Tokens."""

    tokenizer: str | None = option(
        None,
        "char, a vocabulary size, or a SentencePiece model, tokens.txt or tokenizer.json. "
        "(default: stage 2's)",
    )
    piece_model: Literal["bpe", "unigram"] | None = option(
        None,
        "SentencePiece type that --tokenizer N trains, and that stage 2 must have made. (default:"
        " train bpe, accept any)",
    )
    inter_tokenizers: tuple[str, ...] = option(
        (), "Tokenizers of hc_ctc's intermediate layers, lowest first, as for --tokenizer."
    )


@dataclass(frozen=True)
class LanguageConfig:
    """Whisper's labels."""

    language: str | None = option(
        None,
        "Language for Whisper, such as zh or german. (default: the corpus's, or else detected)",
    )
    restore_punctuation: bool = option(
        True, "Give up to 20 hours of plain labels the starting Whisper's case and punctuation."
    )
