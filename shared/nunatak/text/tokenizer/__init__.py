"""The tokenizer contract: text to token ids and back, and which ids are special."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from nunatak.files import write_text
from nunatak.text.words import close_up, has_unspaced

WORD_START = "▁"
NO_TOKEN = -1  # The id of a special token that a vocabulary lacks, as in SentencePiece.
BLANK, SOS_EOS, UNK = "<blk>", "<sos/eos>", "<unk>"
SPECIAL_SYMBOLS = (BLANK, SOS_EOS, UNK)  # The vocabularies that we train begin so, like icefall's.


class Tokenizer(ABC):
    """Maps text to token ids and back. `symbols[i]` names token i, with WORD_START as the space.

    Special tokens are found by name, at any position. A subclass may rename them.
    """

    blank_symbol, sos_symbol, eos_symbol, unk_symbol = BLANK, SOS_EOS, SOS_EOS, UNK
    control_symbols: Sequence[str] = ()  # Further tokens without text, such as language tags.
    splits_characters = False  # True if a token may hold only some of a character's bytes.
    # True if the model writes case, punctuation and digits. It then trains on the transcripts as
    # they were written, and is scored on their spoken form.
    is_written = False
    languages: tuple[str, ...] = ()  # those of fine-tuning, if the model is told its language

    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols = list(symbols)
        self._ids = {symbol: i for i, symbol in reversed(list(enumerate(symbols)))}
        names = self.blank_symbol, self.sos_symbol, self.eos_symbol, self.unk_symbol
        self.blank_id, self.sos_id, self.eos_id, self.unk_id = map(self.find, names)
        self.space_id = self.find(WORD_START)
        self.special_ids = frozenset(map(self.find, [*names, *self.control_symbols])) - {NO_TOKEN}
        self.text_ids = [i for i in range(len(symbols)) if i not in self.special_ids]
        self._spellings = [symbol.replace(WORD_START, " ") for symbol in symbols]
        for i in self.special_ids:  # <unk> is one character, so that it is one error in a CER.
            self._spellings[i] = "⁇" if i == self.unk_id else ""

    def find(self, symbol: str) -> int:
        return self._ids.get(symbol, NO_TOKEN)

    def in_language(self, language: str | None) -> Self:
        """The tokenizer for one of `languages`."""
        return self

    def starts_word(self, token: int) -> bool:
        return self.symbols[token].startswith(WORD_START)

    @property
    def vocab_size(self) -> int:
        return len(self.symbols)

    @property
    def text_symbols(self) -> list[str]:
        return [self.symbols[i] for i in self.text_ids]

    @property
    def has_words(self) -> bool:
        """True if some token holds a space. `split_words` decides where words end."""
        return any(map(self.starts_word, self.text_ids))

    @property
    def has_unspaced(self) -> bool:
        """True if some token is of a script that is written without spaces, such as Chinese."""
        return has_unspaced("".join(self.symbols))

    @property
    def is_characters(self) -> bool:
        return all(len(spelling) <= 1 for spelling in self._spellings)

    def decode(self, ids: Iterable[int]) -> str:
        return self.letters(ids)

    def decode_each(self, ids: Iterable[int]) -> list[str]:
        """The text that each token completes, with its spaces."""
        return [self._spellings[i] for i in ids]

    def letters(self, ids: Iterable[int]) -> str:
        """The text that searches match. `byte_pieces` explains how it differs from `decode`'s."""
        return " ".join("".join(self._spellings[i] for i in ids).split())

    def as_letters(self, text: str) -> str:
        """`text` in the form that `letters` returns."""
        return text

    def encode(self, text: str) -> list[int]:
        """Tokenize a text. A space between two characters of an unspaced script is dropped."""
        return self.encode_verbatim(close_up(text))

    @abstractmethod
    def encode_verbatim(self, text: str) -> list[int]:
        """Tokenize a text, keeping all its spaces."""

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Plain data for a checkpoint. Its `type` is a key of `loading.TOKENIZERS`."""

    def table(self) -> str:
        """The content of `tokens.txt`."""
        return "".join(f"{symbol} {i}\n" for i, symbol in enumerate(self.symbols))

    def save(self, lang_dir: Path) -> list[Path]:
        """Write the tokenizer into `lang_dir` and return the files."""
        write_text(lang_dir / "tokens.txt", self.table())
        return [lang_dir / "tokens.txt"]
