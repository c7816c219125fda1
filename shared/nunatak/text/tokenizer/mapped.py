"""Another library's vocabulary, renumbered to follow our special tokens."""

import json
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar

from nunatak.files import write_text
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, WORD_START, Tokenizer
from nunatak.text.tokenizer.foreign_vocabulary import ForeignVocabulary, open_vocabulary

MAPPED_NAME = "mapped.json"
_MAX_CACHED_WORDS = 200_000


def split_by_longest_match(text: str, ids: dict[str, int], longest: int, unk_id: int) -> list[int]:
    tokens = []
    while text:
        sizes = range(min(len(text), longest), 0, -1)
        size = next((size for size in sizes if text[:size] in ids), 1)
        tokens.append(ids.get(text[:size], unk_id))
        text = text[size:]
    return tokens


class MappedTokenizer(Tokenizer):
    """The library's id i is i + 3 here, and the characters that it lacks come last.

    `pieces` are all symbols after the special ones; None is a token that is never a target and
    has no text. A word is split as the library does it, unless that would change the word (by
    dropping an accent, say): then it is split by longest match.
    """

    # How the library's pieces become symbols, and how a word is recased for the library.
    CASES: ClassVar[dict[str, tuple[Callable[[str], str], Callable[[str], str]]]] = {
        "same": (str, str),
        "upper": (str.upper, str.lower),
        "lower": (str.lower, str.upper),
    }

    def __init__(
        self,
        pieces: Sequence[str | None],
        source: dict[str, Any],
        case: str,
        vocabulary: ForeignVocabulary | None = None,
    ) -> None:
        numbered = list(enumerate(pieces, len(SPECIAL_SYMBOLS)))
        super().__init__([*SPECIAL_SYMBOLS, *(piece or f"<{i}>" for i, piece in numbered)])
        for i, piece in numbered:
            self._spellings[i] = self._spellings[i] if piece else ""
        self.case, self._pieces, self._source = case, list(pieces), source
        self._vocabulary = vocabulary  # Opened on first use, as decoding seldom needs it.
        self._ids = {piece: i for i, piece in numbered if piece}
        self._longest = max(map(len, self._ids), default=1)
        self._space = WORD_START if self.has_words else ""
        self._words: dict[str, list[int]] = {}

    @classmethod
    def usable_symbols(
        cls, pieces: Sequence[str | None], case: str, characters: Collection[str]
    ) -> list[str | None]:
        """Return each piece as a symbol, or None if it is a repeat or not made of `characters`."""
        alphabet, seen = set(characters), {"", *SPECIAL_SYMBOLS}
        symbols: list[str | None] = []
        for piece in pieces:
            symbol = cls._as_symbol(piece, case, WORD_START in alphabet)
            is_usable = alphabet.issuperset(symbol) and WORD_START not in symbol[1:]
            symbols.append(symbol if is_usable and symbol not in seen else None)
            seen.add(symbol)
        return symbols

    @classmethod
    def _as_symbol(cls, piece: str | None, case: str, has_words: bool) -> str:
        symbol = cls.CASES[case][0](piece or "")
        return symbol if has_words else symbol.removeprefix(WORD_START)

    def split_as_source(self, word: str) -> list[int] | None:
        """Return the library's tokens for a word, or None if they do not spell it."""
        pieces, split = self._vocabulary = self._vocabulary or open_vocabulary(self._source)
        found = split(self.CASES[self.case][1](word)) if split else []
        if not all(i < len(pieces) and pieces[i] for i in found):
            return None
        symbols = [self._as_symbol(pieces[i], self.case, bool(self._space)) for i in found]
        if symbols and not symbols[0].startswith(self._space):
            symbols.insert(0, self._space)  # The library does not mark where words begin.
        ids = [self._ids.get(symbol, self.unk_id) for symbol in symbols if symbol]
        return ids if self.unk_id not in ids and "".join(symbols) == self._space + word else None

    def encode_verbatim(self, text: str) -> list[int]:
        if len(self._words) > _MAX_CACHED_WORDS:
            self._words.clear()
        ids = []
        for word in text.split():
            if word not in self._words:
                self._words[word] = self.split_as_source(word) or split_by_longest_match(
                    self._space + word, self._ids, self._longest, self.unk_id
                )
            ids += self._words[word]
        return ids

    def state(self) -> dict[str, Any]:
        return {"type": "mapped", "pieces": self._pieces, "source": self._source, "case": self.case}

    def save(self, lang_dir: Path) -> list[Path]:
        write_text(lang_dir / MAPPED_NAME, json.dumps(self.state(), ensure_ascii=False))
        return [lang_dir / MAPPED_NAME, *super().save(lang_dir)]
