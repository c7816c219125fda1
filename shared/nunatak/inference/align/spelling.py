"""Tokenises transcript words for alignment."""

import unicodedata

import numpy as np
import regex

from nunatak.text.asr_rules import Case, normalize_text
from nunatak.text.tokenizer import Tokenizer

_SPOKEN = regex.compile(r"[\p{L}\p{M}\p{N}⁇]")
_BRACKET = regex.compile(r"[\p{Ps}\p{Pe}]|^<|>\p{P}*$")
_ACCENT = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Cyrillic}])\p{Mn}+")


class Speller:
    """Spaces and punctuation make no sound, so their tokens count as blanks in an alignment."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        spellings = [tokenizer.letters([token]) for token in range(tokenizer.vocab_size)]
        self.letters = ["".join(_SPOKEN.findall(text)).casefold() for text in spellings]
        self.is_silent = np.array([not letters for letters in self.letters])
        written = "".join(spellings[token] for token in tokenizer.text_ids).replace("ß", "")
        self._case: Case = (
            "upper" if written.isupper() else "lower" if written.islower() else "keep"
        )
        self._known: dict[str, tuple[int, ...]] = {}

    def text(self, path: np.ndarray) -> str:
        """The text of a CTC path, which has a token for each frame."""
        return self._tokenizer.decode(path[np.diff(path, prepend=-1) != 0].tolist())

    def tokens(self, word: str) -> tuple[int, ...]:
        """The word's tokens, or none if it has an OOV character, as most numbers do."""
        if word not in self._known:
            text = normalize_text(word, self._case, "remove")
            bare = normalize_text(_BRACKET.sub(" ", word), self._case, "remove")  # It is no tag.
            plain = _ACCENT.sub("", unicodedata.normalize("NFKD", bare)).replace("'", "")
            plain = normalize_text(plain, self._case, "remove")
            spellings = map(self._tokenizer.encode, (text, bare, plain, plain.lower()))
            unk_id = self._tokenizer.unk_id
            found = next((tokens for tokens in spellings if tokens and unk_id not in tokens), [])
            self._known[word] = tuple(token for token in found if not self.is_silent[token])
        return self._known[word]
