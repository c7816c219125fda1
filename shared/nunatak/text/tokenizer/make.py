"""Tokenizers that a flag names: a user's file, or one made from the training text."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from nunatak.errors import UserError, describe, first_few
from nunatak.files import read_lines
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, WORD_START, Tokenizer
from nunatak.text.tokenizer.characters import ByteTokenizer, CharTokenizer
from nunatak.text.tokenizer.foreign_vocabulary import ForeignVocabulary, open_vocabulary
from nunatak.text.tokenizer.loading import read_symbols
from nunatak.text.tokenizer.mapped import MappedTokenizer
from nunatak.text.tokenizer.pieces import (
    BYTE_MODEL_NAME,
    PieceModel,
    SentencePieceTokenizer,
    sentencepiece_tokenizer,
)

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 64 * 2**20
MAX_SAMPLE_TEXTS = 50_000  # Keeps start-up short on a large corpus.
MIN_COVERAGE = 0.8  # A tokenizer that covers less of the text is for another language.
_NATIVE_COVERAGE = 0.99
_SAMPLE_WORDS = 2000
_FORMATS = "Give a SentencePiece model, a tokens.txt or a Hugging Face tokenizer.json."


class TrainingText:
    """The text that tokenizers are made from. Each call of `read` gives all `count` transcripts."""

    def __init__(self, read: Callable[[], Iterable[str]], count: int) -> None:
        self._read, self._count = read, count

    @cached_property
    def characters(self) -> Counter[str]:
        """How often each character occurs. A space between words counts as WORD_START."""
        counts: Counter[str] = Counter()
        for text in self._read():
            counts.update(WORD_START.join(text.split()))
        return counts

    @cached_property
    def sample(self) -> list[str]:
        return list(islice(self._read(), 0, None, -(-self._count // MAX_SAMPLE_TEXTS)))

    def coverage(self, symbols: Iterable[str | None]) -> float:
        known = set().union(*filter(None, symbols))
        return sum(n for c, n in self.characters.items() if c in known) / self.characters.total()

    def char_tokenizer(self) -> CharTokenizer:
        return CharTokenizer([*SPECIAL_SYMBOLS, *sorted(self.characters)])

    def every_character_sample(self) -> list[str]:
        unseen = set(self.characters).difference(WORD_START, *self.sample)
        return self.sample + sorted(unseen)


def is_file_name(name: str) -> bool:
    return name != "char" and not name.isdecimal()


def named_tokenizer(name: str, text: TrainingText, piece_model: PieceModel = "bpe") -> Tokenizer:
    """Make the tokenizer that `name` asks for: `char`, a number of pieces, or a file."""
    if is_file_name(name):
        return read_tokenizer(Path(name).expanduser(), text)
    if name == "char":
        return text.char_tokenizer()
    needed = len(SPECIAL_SYMBOLS) + len({WORD_START, *text.characters})
    if not needed <= int(name) <= 1_000_000:
        raise UserError(
            f"a tokenizer of {name} pieces does not suit the training text. Use char, or a number "
            f"from {needed}, which holds its characters, to 1000000."
        )
    return SentencePieceTokenizer.train(
        text.every_character_sample(), int(name), piece_model=piece_model
    )


def smaller_tokenizers(final: Tokenizer, levels: int, text: TrainingText) -> list[Tokenizer]:
    """Make a tokenizer for each HC-CTC level: characters, then ever larger BPE up to `final`.

    The sizes grow geometrically. Where `final` is characters already, UTF-8 bytes take the
    place of the characters, if they are fewer.
    """
    first: Tokenizer = text.char_tokenizer()
    texts = text.every_character_sample()
    as_bytes = ByteTokenizer(CharTokenizer.train(map(ByteTokenizer.spell, texts)))
    if is_bytewise := as_bytes.vocab_size < final.vocab_size <= first.vocab_size:
        first, texts = as_bytes, [ByteTokenizer.spell(line) for line in texts]
    tokenizers = [first]
    for level in range(1, levels):
        size = round(first.vocab_size * (final.vocab_size / first.vocab_size) ** (level / levels))
        if size <= first.vocab_size + 1:  # There is no room for a piece beside BPE's own space.
            tokenizers.append(first)
        else:
            pieces = SentencePieceTokenizer.train(texts, size)
            tokenizers.append(ByteTokenizer(pieces) if is_bytewise else pieces)
    return tokenizers


def read_tokenizer(path: Path, text: TrainingText) -> Tokenizer:
    """Read a user's file. Its ids are kept if it has our special ids and covers the text."""
    try:
        source = _read_source(path)
        vocabulary = open_vocabulary(source)
    except (UserError, OSError):
        raise
    except Exception as error:  # The libraries raise a bare Exception.
        cause = describe(error).split(" at line ")[0]  # That line is of our copy, not the file.
        raise UserError(f"{path}: not a usable tokenizer ({cause}). {_FORMATS}") from None
    special, rest = vocabulary.pieces[:3], vocabulary.pieces[3:]
    is_native = tuple(special) == SPECIAL_SYMBOLS
    if is_native and source["format"] == "sentencepiece":
        model = bytes.fromhex(source["content"])
        own = sentencepiece_tokenizer(model, is_byte_level=path.name == BYTE_MODEL_NAME)
        if _covers(own, text):
            return own
    is_characters = source["format"] == "table" and all(len(piece or "") == 1 for piece in rest)
    if is_native and is_characters and text.coverage(rest) >= _NATIVE_COVERAGE:
        return CharTokenizer(source["content"])
    return _map(path, source, vocabulary, text)


def _covers(tokenizer: Tokenizer, text: TrainingText) -> bool:
    """Byte fallback counts only outside ASCII: an ASCII byte means the wrong letter case."""
    known = tokenizer.text_symbols
    if tokenizer.splits_characters:
        known = [symbol for symbol in known if not symbol.startswith("<0x")]
        wide = (c for c in text.characters if not c.isascii())
        known += [c for c in wide if tokenizer.unk_id not in tokenizer.encode(c)]
    return text.coverage(known) >= _NATIVE_COVERAGE


def _read_source(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path}: there is no such tokenizer file. {_FORMATS}")
    if not 0 < path.stat().st_size <= MAX_FILE_BYTES:
        limit = MAX_FILE_BYTES // 2**20
        raise UserError(f"{path}: it is empty, or over the limit of {limit} MiB. {_FORMATS}")
    data = path.read_bytes()
    # A SentencePiece model begins with a piece: field 1, its length, and field 1 again.
    if path.suffix == ".model" or (data[:1] == data[2:3] == b"\n" and b"\x15" in data[:64]):
        return {"format": "sentencepiece", "content": data.hex()}
    # JSON is read whole, since it is often one long line and normalising would change its pieces.
    if path.suffix.lower() == ".json" or data.lstrip(b"\xef\xbb\xbf \t\r\n")[:2] in (b'{"', b"{\n"):
        try:
            spec = json.loads(data)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}:{error.lineno}: not valid JSON ({error.msg}). {_FORMATS}"
            ) from None
        if not isinstance(spec, dict) or not isinstance(spec.get("model"), dict):
            raise UserError(f'{path}: it has no "model", as a tokenizer.json has. {_FORMATS}')
        return {"format": "huggingface", "content": json.dumps(spec, ensure_ascii=False)}
    if next(read_lines(path), None) is None:
        raise UserError(f"{path}: it is empty. {_FORMATS}")
    return {"format": "table", "content": read_symbols(path)}


def _map(
    path: Path, source: dict[str, Any], vocabulary: ForeignVocabulary, text: TrainingText
) -> MappedTokenizer:
    """Choose the letter case in which the pieces cover the text best, and add what they lack."""
    words = list(islice(dict.fromkeys(" ".join(text.sample).split()), _SAMPLE_WORDS))
    letters = text.characters.copy()
    del letters[WORD_START]
    candidates = []
    for case in MappedTokenizer.CASES:
        symbols = MappedTokenizer.usable_symbols(vocabulary.pieces, case, text.characters)
        known = set().union(*filter(None, symbols))
        coverage = sum(letters[c] for c in known) / max(1, letters.total())
        added = sorted(set(text.characters).difference(symbols))
        tokenizer = MappedTokenizer([*symbols, *added], source, case, vocabulary)
        kept = sum(tokenizer.split_as_source(word) is not None for word in words)
        candidates.append(((kept, coverage), tokenizer, symbols, added))
    (kept, coverage), tokenizer, symbols, added = max(candidates, key=lambda entry: entry[0])
    if coverage < MIN_COVERAGE:
        lacking = [c for c, _ in letters.most_common() if c in added]
        raise UserError(
            f"{path}: its tokens write only {coverage:.0%} of the training text's characters, and "
            f"not {' '.join(lacking[:8])}. Use a tokenizer made for this language."
        )
    in_case = "" if tokenizer.case == "same" else f", in {tokenizer.case} case"
    additions = f"; added {first_few(added, 12, ' ')}" if added else ""
    usable = f"{sum(map(bool, symbols))} of its {len(symbols)} tokens"
    logger.info(f"{path}: {usable} suit the training text{in_case}{additions}.")
    if vocabulary.split and kept < 0.9 * len(words):
        logger.warning(
            f"{path} changes or cannot write {len(words) - kept} of {len(words)} words tried. "
            "They are split by longest match."
        )
    return tokenizer
