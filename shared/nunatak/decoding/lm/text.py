"""Turns lines of text into the words that a language model counts."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from nunatak.decoding.lm.units import Alphabet
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.text.annotations import TAG
from nunatak.text.sample import MAX_WORDS, count_words, in_blocks
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.words import split_words

_SPECIAL_WORD = re.compile(r"</?s>|<unk>", re.IGNORECASE)  # Text for other toolkits holds these.


def check_text_size(path: Path) -> None:
    """Refuse a text that is over the limit. It takes seconds, as it only counts up to the limit."""
    total = 0
    for block in in_blocks(
        _SPECIAL_WORD.sub(" ", line) for _, line in read_lines(path, normalize=False)
    ):
        total += count_words(block)
        if total > MAX_WORDS:
            raise _too_long(path)


def _too_long(path: Path) -> UserError:
    return UserError(
        f"{path}: the text is over the limit of {MAX_WORDS:,} words. Use a part of it, or train a "
        "model with KenLM and give its ARPA file with --lm."
    )


def read_lm_text(
    path: Path, normalize: Callable[[str], str], tokenizer: Tokenizer
) -> Iterator[list[str]]:
    """Yield each line's words in the tokens' letter case, without punctuation that they lack."""
    check_text_size(path)
    alphabet = Alphabet(tokenizer)

    @functools.cache
    def is_mark(character: str) -> bool:
        return unicodedata.category(character)[0] in "PSC" and alphabet.spell(character) is None

    total = written = 0
    for _, line in read_lines(path):
        text = normalize(_SPECIAL_WORD.sub(" ", line))
        # Without its brackets, an annotation would count as spoken words.
        text = TAG.sub(lambda tag: " " if any(map(is_mark, tag[0])) else tag[0], text)
        text = "".join(" " if is_mark(c) else c for c in text)
        units = split_words(text)
        spellings = [alphabet.spell(unit) for unit in units]
        total += len(units)
        written += sum(spelling is not None for spelling in spellings)
        if total > MAX_WORDS:  # The text rule can split words, as at a hyphen.
            raise _too_long(path)
        yield [spelling or unit for spelling, unit in zip(spellings, units, strict=True)]
    if 2 * written <= total:
        raise UserError(
            f"{path}: the tokens can write only {written:,} of its {total:,} words. "
            "Give --lm-text a text in the corpus's language, one sentence a line."
        )
