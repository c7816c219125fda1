"""Recognises dev and test sentences in an LM's text, whatever their case and punctuation."""

import unicodedata
from collections.abc import Iterable, Iterator

import regex

from nunatak.text.words import split_words

# An utterance is often part of a book's sentence, or spans two. Shorter runs match by chance.
SHARED_WORDS = 8

_APOSTROPHE = regex.compile("['’ʼ]")
_PUNCTUATION = regex.compile(r"[^\p{L}\p{M}\p{N} ]+")


def _bare_words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold()
    return split_words(_PUNCTUATION.sub(" ", _APOSTROPHE.sub("", text)))


def _runs(words: list[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(SHARED_WORDS)), strict=False)


class HeldOutText:
    """Contains any line with a held-out sentence's letters, or a run of SHARED_WORDS from one."""

    def __init__(self, sentences: Iterable[str]) -> None:
        spoken = list(map(_bare_words, sentences))
        self._whole = {"".join(words) for words in spoken}
        self._runs = {run for words in spoken for run in _runs(words)}

    def __contains__(self, line: str) -> bool:
        words = _bare_words(line)
        return "".join(words) in self._whole or not self._runs.isdisjoint(_runs(words))
