"""Text to token ids and back: characters, SentencePiece or another library's pieces.

All are numbered as icefall's are.
"""

import codecs
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import sentencepiece

from nunatak.errors import UserError, describe
from nunatak.files import atomic_write, read_lines, write_text
from nunatak.text import byte_pieces
from nunatak.text.foreign_vocabulary import WORD_START, ForeignVocabulary, open_vocabulary
from nunatak.text.words import close_up, has_unspaced

BLANK_ID, SOS_EOS_ID, UNKNOWN_ID = 0, 1, 2
SPECIAL_SYMBOLS = ("<blk>", "<sos/eos>", "<unk>")
MAPPED_NAME = "mapped.json"
MODEL_NAME, BYTE_MODEL_NAME = "bpe.model", "bbpe.model"  # icefall names a unigram model so too.
PieceModel = Literal["bpe", "unigram"]
_MAX_CACHED_WORDS = 200_000
_NO_PIECE = re.compile(r".|<(?!0x).*>|\[.*\]")  # A character, or a tag such as <noise>.


class Tokenizer(ABC):
    """Turns text into token ids and back. `symbols[i]` spells token i, with WORD_START as space."""

    splits_characters = False  # True if a token may hold only some of a character's bytes.

    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols = list(symbols)
        self._spellings = [symbol.replace(WORD_START, " ") for symbol in symbols]
        self._spellings[BLANK_ID] = self._spellings[SOS_EOS_ID] = ""
        self._spellings[UNKNOWN_ID] = "⁇"  # It is one character, so it is one error in a CER.

    @property
    def vocab_size(self) -> int:
        return len(self.symbols)

    @property
    def has_words(self) -> bool:
        """True if the tokens can write a space. Where words end is a matter for `split_words`."""
        return any(symbol.startswith(WORD_START) for symbol in self.symbols)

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
        """Return the text that each token completes, with its spaces."""
        return [self._spellings[i] for i in ids]

    def letters(self, ids: Iterable[int]) -> str:
        """The text that searches match. It differs from `decode`'s as `byte_pieces` describes."""
        return " ".join("".join(self._spellings[i] for i in ids).split())

    def as_letters(self, text: str) -> str:
        """Write a text as `letters` gives it."""
        return text

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a text. A space between two unspaced characters gets no token."""
        return self.encode_verbatim(close_up(text))

    @abstractmethod
    def encode_verbatim(self, text: str) -> list[int]:
        """Return the tokens of a text, with every space that it has."""

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return plain data from which `tokenizer_from_state` rebuilds this tokenizer."""

    def save(self, lang_dir: Path) -> list[Path]:
        """Write the tokenizer into `lang_dir` and return the files."""
        table = "".join(f"{symbol} {i}\n" for i, symbol in enumerate(self.symbols))
        write_text(lang_dir / "tokens.txt", table)
        return [lang_dir / "tokens.txt"]


class CharTokenizer(Tokenizer):
    """Has a token for each character, and WORD_START for the space if the text had spaces."""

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
        return [self._ids.get(c, UNKNOWN_ID) for c in self._space.join(text.split())]

    def state(self) -> dict[str, Any]:
        return {"type": "char", "symbols": self.symbols}


class SentencePieceTokenizer(Tokenizer):
    """Word pieces, from the bytes of a SentencePiece model. See also `sentencepiece_tokenizer`."""

    _file_name = MODEL_NAME

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        super().__init__([self._processor.id_to_piece(i) for i in range(len(self._processor))])

    @property
    def piece_model(self) -> PieceModel:
        """A BPE model's scores are ranks, and a unigram model's are log-probabilities."""
        scores = map(self._processor.get_score, range(self.vocab_size))
        return "bpe" if all(score.is_integer() for score in scores) else "unigram"

    @classmethod
    def train(
        cls,
        texts: Sequence[str],
        vocab_size: int,
        *,
        within_words: bool = False,
        piece_model: PieceModel = "bpe",
    ) -> "SentencePieceTokenizer":
        """Learn up to `vocab_size` pieces; a small text may give fewer.

        With `within_words`, each character of an unspaced script stays a piece of its own.
        """
        characters = set(" ").union(*texts)
        singles = sorted(filter(has_unspaced, characters)) if within_words else []
        needed = len(SPECIAL_SYMBOLS) + len(characters)
        if vocab_size < needed:
            raise UserError(
                f"--vocab-size {vocab_size} cannot hold the characters of the training text. "
                f"Use at least {needed}."
            )
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=map(close_up, texts),
            model_writer=model,
            model_type=piece_model,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",  # The recipe has normalised the text.
            max_sentence_length=1 << 20,
            control_symbols=list(SPECIAL_SYMBOLS[:UNKNOWN_ID]),
            user_defined_symbols=singles,
            unk_id=UNKNOWN_ID,
            bos_id=-1,
            eos_id=-1,
            minloglevel=2,
        )
        return cls(model.getvalue())

    def encode_verbatim(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return self._processor.encode([close_up(text) for text in texts])  # This uses all cores.

    def state(self) -> dict[str, Any]:
        return {"type": "sentencepiece", "model": self._model.hex()}

    def save(self, lang_dir: Path) -> list[Path]:
        with atomic_write(lang_dir / self._file_name) as file:
            file.write(self._model)
        return [lang_dir / self._file_name, *super().save(lang_dir)]


class ByteFallbackTokenizer(SentencePieceTokenizer):
    """Writes a character that has no piece as its bytes, such as <0xE5> <0x86> <0xB7>."""

    splits_characters = True

    def __init__(self, model: bytes) -> None:
        super().__init__(model)
        self._whole = {" ", *self.symbols}  # A character among these is never split.
        for i in filter(self._processor.is_byte, range(self.vocab_size)):
            self._spellings[i] = byte_pieces.to_letters(bytes.fromhex(self.symbols[i][3:-1]))

    def decode(self, ids: Iterable[int]) -> str:
        """Bytes that make no character are dropped, so a stream's text only grows."""
        return " ".join(byte_pieces.to_bytes(self.letters(ids)).decode(errors="ignore").split())

    def decode_each(self, ids: Iterable[int]) -> list[str]:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        return [decoder.decode(byte_pieces.to_bytes(self._spellings[i])) for i in ids]

    def as_letters(self, text: str) -> str:
        return "".join(c if c in self._whole else byte_pieces.to_letters(c.encode()) for c in text)


class ByteLevelTokenizer(ByteFallbackTokenizer):
    """icefall's byte-level BPE, whose pieces are learned on UTF-8, with a letter for each byte."""

    _file_name = BYTE_MODEL_NAME

    def __init__(self, model: bytes) -> None:
        super().__init__(model)
        self._whole = set()
        for i, symbol in enumerate(self.symbols):
            if i > UNKNOWN_ID and (data := byte_pieces.bbpe_bytes(symbol)):
                self._spellings[i] = byte_pieces.to_letters(data)
        # icefall learns these pieces on upper-case text, and encodes in upper case.
        self._is_upper = not any(map(str.islower, "".join(self._spellings)))

    def decode(self, ids: Iterable[int]) -> str:
        return close_up(super().decode(ids))

    def encode_verbatim(self, text: str) -> list[int]:
        return super().encode_verbatim(self._as_model_text(text))

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return super().encode_many([self._as_model_text(close_up(text)) for text in texts])

    def _as_model_text(self, text: str) -> str:
        return byte_pieces.bbpe_text(text.upper() if self._is_upper else text)

    def state(self) -> dict[str, Any]:
        return super().state() | {"is_byte_level": True}


def sentencepiece_tokenizer(model: bytes, *, is_byte_level: bool = False) -> SentencePieceTokenizer:
    """The tokenizer that a model's pieces call for. `is_byte_level` settles a doubt."""
    plain = SentencePieceTokenizer(model)
    if is_byte_level or byte_pieces.looks_like_bbpe(plain.symbols[len(SPECIAL_SYMBOLS) :]):
        return ByteLevelTokenizer(model)
    return ByteFallbackTokenizer(model) if "<0x00>" in plain.symbols else plain


class ByteTokenizer(Tokenizer):
    """Tokenizes UTF-8 bytes. A token may be half a letter, so only inner layers use it."""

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


class MappedTokenizer(Tokenizer):
    """Another library's vocabulary: its id i is i + 3 here, and characters that it lacks follow.

    `pieces` are all symbols after the special ones; None is a token that is never a target and
    spells nothing. A word is split as the library does it, unless that would change the word (by
    dropping an accent, say): then the longest symbols that match are taken.
    """

    # How the library's pieces become symbols, and how a word is put to the library.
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
        self._vocabulary = vocabulary  # It is opened on first use, as decoding seldom needs it.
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
        ids = [self._ids.get(symbol, UNKNOWN_ID) for symbol in symbols if symbol]
        return ids if UNKNOWN_ID not in ids and "".join(symbols) == self._space + word else None

    def _split_by_longest_match(self, word: str) -> list[int]:
        rest, ids = self._space + word, []
        while rest:
            sizes = range(min(len(rest), self._longest), 0, -1)
            size = next((size for size in sizes if rest[:size] in self._ids), 1)
            ids.append(self._ids.get(rest[:size], UNKNOWN_ID))
            rest = rest[size:]
        return ids

    def encode_verbatim(self, text: str) -> list[int]:
        if len(self._words) > _MAX_CACHED_WORDS:
            self._words.clear()
        ids = []
        for word in text.split():
            if word not in self._words:
                self._words[word] = self.split_as_source(word) or self._split_by_longest_match(word)
            ids += self._words[word]
        return ids

    def state(self) -> dict[str, Any]:
        return {"type": "mapped", "pieces": self._pieces, "source": self._source, "case": self.case}

    def save(self, lang_dir: Path) -> list[Path]:
        write_text(lang_dir / MAPPED_NAME, json.dumps(self.state(), ensure_ascii=False))
        return [lang_dir / MAPPED_NAME, *super().save(lang_dir)]


def tokenizer_from_state(state: dict[str, Any]) -> Tokenizer:
    if state["type"] == "bytes":
        return ByteTokenizer(tokenizer_from_state(state["inner"]))
    if state["type"] == "mapped":
        return MappedTokenizer(state["pieces"], state["source"], state["case"])
    if state["type"] == "char":
        return CharTokenizer(state["symbols"])
    model = bytes.fromhex(state["model"])
    return sentencepiece_tokenizer(model, is_byte_level=state.get("is_byte_level", False))


def load_tokenizer(lang_dir: Path) -> Tokenizer:
    """Load a `lang_*` folder's `mapped.json`, its SentencePiece model, or its `tokens.txt`."""
    path = lang_dir / MAPPED_NAME
    if path.is_file():
        try:
            return tokenizer_from_state(json.loads(path.read_bytes()))
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path}: damaged ({describe(error)}). Run stage 2 again.") from None
    for name in (MODEL_NAME, BYTE_MODEL_NAME):
        if (lang_dir / name).is_file():
            return read_sentencepiece(lang_dir / name)
    path = lang_dir / "tokens.txt"
    if not path.is_file():
        raise UserError(f"{path} is missing. Run stage 2 first: prepare.sh --stage 2")
    symbols = read_symbols(path)
    _check_special_symbols(symbols, path)
    if pieces := [symbol for symbol in symbols if not _NO_PIECE.fullmatch(symbol)]:
        raise UserError(
            f"{path} has word pieces, such as {pieces[0]}, and only their SentencePiece model says "
            f"how to split a text into them. Put it in that folder as {MODEL_NAME}, or as "
            f"{BYTE_MODEL_NAME} for byte-level BPE."
        )
    return CharTokenizer(symbols)


def read_sentencepiece(path: Path) -> Tokenizer:
    """Read a SentencePiece model that is numbered as ours and icefall's are."""
    try:
        is_byte_level = path.name == BYTE_MODEL_NAME
        tokenizer = sentencepiece_tokenizer(path.read_bytes(), is_byte_level=is_byte_level)
    except (RuntimeError, IndexError) as error:
        raise UserError(
            f"{path}: not a SentencePiece model ({describe(error)}). Run stage 2 again."
        ) from None
    _check_special_symbols(tokenizer.symbols, path)
    return tokenizer


def read_symbols(path: Path) -> list[str]:
    """Read the symbols of a `tokens.txt`, by id."""
    symbols: dict[int, str] = {}
    for number, line in read_lines(path):
        fields = line.split()
        if len(fields) != 2 or not fields[1].isdecimal() or int(fields[1]) in symbols:
            raise UserError(f"{path}:{number}: expected a symbol and an id of its own.")
        is_disambiguation = fields[0][0] == "#" and fields[0][1:].isdecimal()
        if not is_disambiguation:  # Those belong to graphs, and the model has no such outputs.
            symbols[int(fields[1])] = fields[0]
    if sorted(symbols) != list(range(len(symbols))):
        raise UserError(f"{path}: the ids have a gap. Number them from 0, or run stage 2 again.")
    return [symbols[i] for i in range(len(symbols))]


def _check_special_symbols(symbols: Sequence[str], path: Path) -> None:
    if tuple(symbols[: len(SPECIAL_SYMBOLS)]) != SPECIAL_SYMBOLS:
        raise UserError(
            f"{path}: ids 0 to 2 must be {' '.join(SPECIAL_SYMBOLS)}. Run stage 2 again."
        )
