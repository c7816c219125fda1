"""SentencePiece tokenizers: BPE and unigram, with byte fallback, and icefall's byte-level BPE."""

import codecs
import io
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import sentencepiece

from nunatak.errors import UserError
from nunatak.files import atomic_write
from nunatak.text.tokenizer import BLANK, SOS_EOS, SPECIAL_SYMBOLS, UNK, Tokenizer, byte_pieces
from nunatak.text.words import close_up, has_unspaced

MODEL_NAME, BYTE_MODEL_NAME = "bpe.model", "bbpe.model"  # icefall's names, for unigram models too.
PieceModel = Literal["bpe", "unigram"]
BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


class SentencePieceTokenizer(Tokenizer):
    """Subword units of a serialised SentencePiece model. See also `sentencepiece_tokenizer`."""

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
        texts: Iterable[str],
        vocab_size: int,
        *,
        within_words: bool = False,
        piece_model: PieceModel = "bpe",
    ) -> "SentencePieceTokenizer":
        """Train up to `vocab_size` pieces; a small text may give fewer. It reads `texts` twice.

        With `within_words`, each character of an unspaced script stays a piece of its own.
        """
        characters = {" ", *chain.from_iterable(texts)}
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
            control_symbols=[BLANK, SOS_EOS],
            user_defined_symbols=singles,
            unk_id=SPECIAL_SYMBOLS.index(UNK),
            bos_id=-1,
            eos_id=-1,
            minloglevel=2,
        )
        return cls(model.getvalue())

    def encode_verbatim(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return self._processor.encode([close_up(text) for text in texts])  # on all cores

    def state(self) -> dict[str, Any]:
        return {"type": "sentencepiece", "model": self._model.hex()}

    def save(self, lang_dir: Path) -> list[Path]:
        with atomic_write(lang_dir / self._file_name) as file:
            file.write(self._model)
        return [lang_dir / self._file_name, *super().save(lang_dir)]


class ByteFallback(Tokenizer):
    """Encodes a character that has no piece as its bytes, such as <0xE5> <0x86> <0xB7>."""

    splits_characters = True

    def _spell_bytes(self) -> None:
        self._whole = {" ", *self.symbols}  # A character among these is never split.
        for i, symbol in enumerate(self.symbols):
            if BYTE_PIECE.fullmatch(symbol):
                self._spellings[i] = byte_pieces.to_letters(bytes.fromhex(symbol[3:-1]))

    def decode(self, ids: Iterable[int]) -> str:
        """Incomplete UTF-8 is dropped, so that a stream's text only grows."""
        return " ".join(byte_pieces.to_bytes(self.letters(ids)).decode(errors="ignore").split())

    def decode_each(self, ids: Iterable[int]) -> list[str]:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        return [decoder.decode(byte_pieces.to_bytes(self._spellings[i])) for i in ids]

    def as_letters(self, text: str) -> str:
        return "".join(c if c in self._whole else byte_pieces.to_letters(c.encode()) for c in text)


class ByteFallbackTokenizer(ByteFallback, SentencePieceTokenizer):
    def __init__(self, model: bytes) -> None:
        super().__init__(model)
        self._spell_bytes()


class ByteLevelTokenizer(ByteFallbackTokenizer):
    """icefall's byte-level BPE, trained on UTF-8 with one letter standing for each byte."""

    _file_name = BYTE_MODEL_NAME

    def __init__(self, model: bytes) -> None:
        super().__init__(model)
        self._whole = set()
        for i in self.text_ids:
            if data := byte_pieces.bbpe_bytes(self.symbols[i]):
                self._spellings[i] = byte_pieces.to_letters(data)
        # icefall trains these pieces on upper-case text, and encodes in upper case.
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
    """The tokenizer class that fits a model's pieces. `is_byte_level` overrides the guess."""
    plain = SentencePieceTokenizer(model)
    if is_byte_level or byte_pieces.looks_like_bbpe(plain.text_symbols):
        return ByteLevelTokenizer(model)
    return ByteFallbackTokenizer(model) if "<0x00>" in plain.symbols else plain
