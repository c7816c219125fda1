"""Tokenizers of characters and of UTF-8 bytes."""

from collections.abc import Iterable, Sequence
from typing import Any

from nunatak.text.tokenizer import SPECIAL_SYMBOLS, WORD_START, Tokenizer
from nunatak.text.words import close_up


class CharTokenizer(Tokenizer):
    """One token per character, with WORD_START for the space if the text has spaces."""

    def __init__(self, symbols: Sequence[str]) -> None:
        super().__init__(symbols)
        self._ids = {symbol: i for i, symbol in enumerate(symbols)}
        self._space = WORD_START if WORD_START in self._ids else ""

    @classmethod
    def train(cls, texts: Iterable[str]) -> "CharTokenizer":
        characters: set[str] = set()
        for text in texts:
            characters.update(WORD_START.join(close_up(text).split()))
        return cls([*SPECIAL_SYMBOLS, *sorted(characters)])

    def encode_verbatim(self, text: str) -> list[int]:
        return [self._ids.get(c, self.unk_id) for c in self._space.join(text.split())]

    def state(self) -> dict[str, Any]:
        return {"type": "char", "symbols": self.symbols}


class ByteTokenizer(Tokenizer):
    """Tokenizes UTF-8 bytes. A token may be part of a character, so only HC-CTC uses it."""

    _FIRST_LETTER = 0x100  # Adding this to a byte over 127 makes it a Latin letter.

    def __init__(self, inner: Tokenizer) -> None:
        super().__init__(inner.symbols)
        self._inner = inner

    @classmethod
    def spell(cls, text: str) -> str:
        return "".join(chr(b + cls._FIRST_LETTER if b > 127 else b) for b in text.encode())

    def encode_verbatim(self, text: str) -> list[int]:
        return self._inner.encode(self.spell(text))

    def decode(self, ids: Iterable[int]) -> str:
        letters = self._inner.decode(ids).replace("⁇", "?")
        return bytes(ord(c) % self._FIRST_LETTER for c in letters).decode(errors="replace")

    def state(self) -> dict[str, Any]:
        return {"type": "bytes", "inner": self._inner.state()}
