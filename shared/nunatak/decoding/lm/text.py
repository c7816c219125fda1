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

_CACHED_WORDS = 50_000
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


class LmWords:
    """Splits a line into words in the tokens' letter case, without punctuation that they lack."""

    def __init__(self, normalize: Callable[[str], str], tokenizer: Tokenizer) -> None:
        self._normalize = normalize
        self.spell = functools.lru_cache(_CACHED_WORDS)(Alphabet(tokenizer).spell)

    def _is_mark(self, character: str) -> bool:
        return unicodedata.category(character)[0] in "PSC" and self.spell(character) is None

    def __call__(self, line: str) -> list[str]:
        text = self._normalize(_SPECIAL_WORD.sub(" ", line))
        if marks := set(filter(self._is_mark, set(text))):
            # Without its brackets, an annotation would count as spoken words.
            text = TAG.sub(lambda tag: tag[0] if marks.isdisjoint(tag[0]) else " ", text)
            text = text.translate(dict.fromkeys(map(ord, marks), " "))
        return [self.spell(unit) or unit for unit in split_words(text)]


def read_lm_text(
    path: Path, normalize: Callable[[str], str], tokenizer: Tokenizer
) -> Iterator[list[str]]:
    """Yield each line's `LmWords`, for an n-gram LM."""
    check_text_size(path)
    words_of, total, written = LmWords(normalize, tokenizer), 0, 0
    for _, line in read_lines(path):
        words = words_of(line)
        total += len(words)
        written += sum(words_of.spell(word) is not None for word in words)
        if total > MAX_WORDS:  # The text rule can split words, as at a hyphen.
            raise _too_long(path)
        yield words
    if 2 * written <= total:
        raise UserError(
            f"{path}: the tokens can write only {written:,} of its {total:,} words. "
            "Give --lm-text a text in the corpus's language, one sentence a line."
        )
