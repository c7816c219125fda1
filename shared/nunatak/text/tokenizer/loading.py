"""Loading a tokenizer from a checkpoint or from a `lang_*` folder."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nunatak.errors import UserError, describe
from nunatak.files import read_lines
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, Tokenizer
from nunatak.text.tokenizer.characters import ByteTokenizer, CharTokenizer
from nunatak.text.tokenizer.mapped import MAPPED_NAME, MappedTokenizer
from nunatak.text.tokenizer.pieces import BYTE_MODEL_NAME, MODEL_NAME, sentencepiece_tokenizer
from nunatak.text.tokenizer.whisper import WhisperTokenizer

_NO_PIECE = re.compile(r".|<(?!0x).*>|\[.*\]")  # A character, or a tag such as <noise>.

# The inverse of `Tokenizer.state`, by the state's `type`.
TOKENIZERS: dict[str, Callable[[dict[str, Any]], Tokenizer]] = {
    "char": lambda state: CharTokenizer(state["symbols"]),
    "bytes": lambda state: ByteTokenizer(tokenizer_from_state(state["inner"])),
    "mapped": lambda state: MappedTokenizer(state["pieces"], state["source"], state["case"]),
    "whisper": WhisperTokenizer.from_state,
    "sentencepiece": lambda state: sentencepiece_tokenizer(
        bytes.fromhex(state["model"]), is_byte_level=state.get("is_byte_level", False)
    ),
}


def tokenizer_from_state(state: dict[str, Any]) -> Tokenizer:
    return TOKENIZERS[state["type"]](state)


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
    """Read a SentencePiece model whose special ids are ours and icefall's."""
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
