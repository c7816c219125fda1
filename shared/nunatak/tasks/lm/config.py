"""The options of an LM's text. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from pathlib import Path

from nunatak.config import option


@dataclass(frozen=True)
class LmDataConfig:
    """Text and tokens."""

    lm_text: Path | None = option(
        None,
        "Text with one sentence per line, plain or compressed. (default: the training transcripts)",
        scope="call",
    )
    tokens_from: Path | None = option(
        None, "Use this ASR checkpoint's tokenizer, and not stage 2's.", scope="call"
    )
    recipe: str | None = option(
        None, "Recipe name or folder. (default: the one that prepared the data)", scope="call"
    )
    max_tokens: int = option(
        2048, "Tokens per batch, padding included.", at_least=512, takes_auto=True
    )
