"""Caps the text that stage 2 trains on: a fast word count, and subsampling of a larger corpus."""

import logging
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from nunatak.text.words import has_unspaced

MAX_WORDS = 20_000_000  # A 3-gram of this text is an ARPA file of up to 1 GB.

_SPACE, _LETTER, _WHOLE_WORD, _SIGN = range(4)  # character classes for counting words
_BLOCK_CHARACTERS = 1_000_000

logger = logging.getLogger(__name__)


class Transcripts:
    """Training transcripts that may be too many for memory. Each call of `read` gives them all."""

    def __init__(self, read: Callable[[], Iterable[str]]) -> None:
        self._read = read
        self._words = sum(map(count_words, in_blocks(read())))

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    @cached_property
    def sample(self) -> Iterable[str]:
        """All transcripts, or about MAX_WORDS words of them, taken evenly from the whole corpus."""
        if self._words <= MAX_WORDS:
            return self
        share = MAX_WORDS / self._words
        logger.warning(
            f"The transcripts have {self._words:,} words, and stage 2 learns from at most "
            f"{MAX_WORDS:,}, so it takes an evenly spread {share:.0%} of them. For a language "
            "model of them all, train one with KenLM and give its ARPA file with --lm."
        )
        return _Share(self, share)


@dataclass(frozen=True)
class _Share:
    """An even share of some texts. One with a new character is always taken, so it gets a token."""

    texts: Iterable[str]
    share: float

    def __iter__(self) -> Iterator[str]:
        characters: set[str] = set()
        allowance = 0.0  # the sample's remaining budget, in characters
        for text in self.texts:
            allowance += self.share * len(text)
            if allowance > 0 or not characters.issuperset(text):
                characters.update(text)
                allowance -= len(text)
                yield text


def in_blocks(lines: Iterable[str]) -> Iterator[list[str]]:
    """Yield the lines in lists of a size that suits `count_words`."""
    block: list[str] = []
    size = 0
    for line in lines:
        block.append(line)
        size += len(line) + 1
        if size >= _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    yield block


def count_words(lines: list[str]) -> int:
    """Count what `split_words` finds, less punctuation that stands alone, but many times faster."""
    text = " " + " ".join(lines)
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    present = np.flatnonzero(np.bincount(codes))
    kind_of_code = np.zeros(present[-1] + 1, np.uint8)
    kind_of_code[present] = [_kind(chr(code)) for code in present.tolist()]
    kinds = kind_of_code[codes]
    kinds = kinds[kinds != _SIGN]
    begins_word = (kinds[1:] == _LETTER) & (kinds[:-1] != _LETTER)
    return int(np.count_nonzero(begins_word) + np.count_nonzero(kinds == _WHOLE_WORD))


@cache
def _kind(character: str) -> int:
    if character.isspace():
        return _SPACE
    if unicodedata.category(character)[0] in "PSC":
        return _SPACE if has_unspaced(character) else _SIGN
    return _WHOLE_WORD if has_unspaced(character) else _LETTER
