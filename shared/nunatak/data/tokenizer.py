"""Text to token ids and back: characters or SentencePiece, numbered as icefall's are."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import sentencepiece

from nunatak.errors import UserError, describe
from nunatak.files import atomic_write, read_lines, write_text

BLANK_ID, SOS_EOS_ID, UNKNOWN_ID = 0, 1, 2
SPECIAL_SYMBOLS = ("<blk>", "<sos/eos>", "<unk>")
WORD_START = "▁"


class Tokenizer(ABC):
    """`symbols[i]` spells token i. A symbol that begins with WORD_START begins a new word."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols = list(symbols)
        self._spellings = [symbol.replace(WORD_START, " ") for symbol in symbols]
        self._spellings[BLANK_ID] = self._spellings[SOS_EOS_ID] = ""
        self._spellings[UNKNOWN_ID] = "⁇"  # one character, so one error in a CER

    @property
    def vocab_size(self) -> int:
        return len(self.symbols)

    @property
    def has_words(self) -> bool:
        """False for text written without spaces, such as AISHELL's."""
        return any(symbol.startswith(WORD_START) for symbol in self.symbols)

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join("".join(self._spellings[i] for i in ids).split())

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Plain data from which `tokenizer_from_state` rebuilds this tokenizer."""

    def save(self, lang_dir: Path) -> list[Path]:
        """Write the tokenizer into `lang_dir` and return the files."""
        table = "".join(f"{symbol} {i}\n" for i, symbol in enumerate(self.symbols))
        write_text(lang_dir / "tokens.txt", table)
        return [lang_dir / "tokens.txt"]


class CharTokenizer(Tokenizer):
    """A token per character. A space between words is the token WORD_START, if there is one."""

    def __init__(self, symbols: Sequence[str]) -> None:
        super().__init__(symbols)
        self._ids = {symbol: i for i, symbol in enumerate(symbols)}
        self._space = WORD_START if WORD_START in self._ids else ""

    @classmethod
    def train(cls, texts: Iterable[str]) -> "CharTokenizer":
        characters: set[str] = set()
        for text in texts:
            characters.update(WORD_START.join(text.split()))
        return cls([*SPECIAL_SYMBOLS, *sorted(characters)])

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(c, UNKNOWN_ID) for c in self._space.join(text.split())]

    def state(self) -> dict[str, Any]:
        return {"type": "char", "symbols": self.symbols}


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        super().__init__([self._processor.id_to_piece(i) for i in range(len(self._processor))])

    @classmethod
    def train(cls, texts: Sequence[str], vocab_size: int) -> "SentencePieceTokenizer":
        """Learn up to `vocab_size` pieces; a small text may give fewer."""
        needed = len(SPECIAL_SYMBOLS) + len(set(" ").union(*texts))
        if vocab_size < needed:
            raise UserError(
                f"--vocab-size {vocab_size} cannot hold the characters of the training text. "
                f"Use at least {needed}."
            )
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",  # the recipe has normalised the text
            max_sentence_length=1 << 20,
            control_symbols=list(SPECIAL_SYMBOLS[:UNKNOWN_ID]),
            unk_id=UNKNOWN_ID,
            bos_id=-1,
            eos_id=-1,
            minloglevel=2,
        )
        return cls(model.getvalue())

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return self._processor.encode(texts)  # on all cores

    def state(self) -> dict[str, Any]:
        return {"type": "sentencepiece", "model": self._model.hex()}

    def save(self, lang_dir: Path) -> list[Path]:
        with atomic_write(lang_dir / "bpe.model") as file:
            file.write(self._model)
        return [lang_dir / "bpe.model", *super().save(lang_dir)]


def tokenizer_from_state(state: dict[str, Any]) -> Tokenizer:
    if state["type"] == "char":
        return CharTokenizer(state["symbols"])
    return SentencePieceTokenizer(bytes.fromhex(state["model"]))


def load_tokenizer(lang_dir: Path) -> Tokenizer:
    """The tokenizer of a `lang_*` folder: its `bpe.model`, or else its `tokens.txt`."""
    path = lang_dir / "bpe.model"
    if path.is_file():
        try:
            tokenizer = SentencePieceTokenizer(path.read_bytes())
        except (RuntimeError, IndexError) as error:
            raise UserError(
                f"{path}: not a SentencePiece model ({describe(error)}). Run stage 2 again."
            ) from None
        _check_special_symbols(tokenizer.symbols, path)
        return tokenizer
    path = lang_dir / "tokens.txt"
    if not path.is_file():
        raise UserError(f"{path} is missing. Run stage 2 first: prepare.sh --stage 2")
    return CharTokenizer(_read_symbols(path))


def _read_symbols(path: Path) -> list[str]:
    symbols: dict[int, str] = {}
    for number, line in read_lines(path):
        fields = line.split()
        if len(fields) != 2 or not fields[1].isdecimal() or int(fields[1]) in symbols:
            raise UserError(f"{path}:{number}: expected a symbol and an id of its own.")
        is_disambiguation = fields[0][0] == "#" and fields[0][1:].isdecimal()
        if not is_disambiguation:  # those belong to graphs and are no model outputs
            symbols[int(fields[1])] = fields[0]
    if sorted(symbols) != list(range(len(symbols))):
        raise UserError(f"{path}: the ids have a gap. Number them from 0, or run stage 2 again.")
    ordered = [symbols[i] for i in range(len(symbols))]
    _check_special_symbols(ordered, path)
    return ordered


def _check_special_symbols(symbols: Sequence[str], path: Path) -> None:
    if tuple(symbols[: len(SPECIAL_SYMBOLS)]) != SPECIAL_SYMBOLS:
        raise UserError(
            f"{path}: ids 0 to 2 must be {' '.join(SPECIAL_SYMBOLS)}. Run stage 2 again."
        )
