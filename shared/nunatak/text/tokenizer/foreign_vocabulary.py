"""Other libraries' vocabularies: the text of their pieces, and their word splitting."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sentencepiece

from nunatak.text.tokenizer import WORD_START


class ForeignVocabulary(NamedTuple):
    """The pieces of another library's tokenizer, and its way of splitting a word into them."""

    # By the library's own ids: the text of each piece, with WORD_START for the space before a
    # word. None for a piece that is no text, such as half a character.
    pieces: Sequence[str | None]
    split: Callable[[str], list[int]] | None  # A word's ids. A plain table has none.


def open_vocabulary(source: dict[str, Any]) -> ForeignVocabulary:
    """Open a vocabulary from `source`, which holds a file's `format` and its `content`."""
    content = source["content"]
    if source["format"] == "table":
        return ForeignVocabulary(content, None)
    if source["format"] == "huggingface":
        return _hugging_face(content)
    processor = sentencepiece.SentencePieceProcessor(model_proto=bytes.fromhex(content))
    pieces = [processor.id_to_piece(i) for i in range(len(processor))]
    return ForeignVocabulary(pieces, processor.encode)


def _hugging_face(text: str) -> ForeignVocabulary:
    import tokenizers

    spec = json.loads(text) | {"padding": None, "truncation": None}
    model = spec["model"]
    if model.get("dropout"):  # A transcript must have the same tokens every time.
        model["dropout"] = None
    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
    tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded  # Version 1 needs it.
    steps = json.dumps([spec.get(part) for part in ("normalizer", "pre_tokenizer", "decoder")])
    is_bytes = '"type": "ByteLevel"' in steps
    inner, end = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")

    def read(piece: str) -> str | None:
        piece = piece.removesuffix(end or "")
        text = _from_byte_letters(piece) if is_bytes else piece
        if text and inner:  # WordPiece marks the pieces that do not begin a word.
            text = text.removeprefix(inner) if text.startswith(inner) else " " + text
        return text and text.replace(" ", WORD_START)

    by_id = {i: piece for piece, i in tokenizer.get_vocab().items()}
    pieces = [read(by_id[i]) if i in by_id else None for i in range(len(by_id))]
    adds_space = re.search('"type": "Prepend"', steps)
    space = "" if adds_space else " "  # A word is split as it would be inside a sentence.

    def split(word: str) -> list[int]:
        try:
            return tokenizer.encode(space + word, add_special_tokens=False).ids
        except Exception:  # The word needs an unknown token, and the vocabulary has none.
            return []

    return ForeignVocabulary(pieces, split)


# Byte-level BPE writes a printable Latin-1 byte as itself, and the rest, in order, from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def piece_bytes(piece: str) -> bytes:
    """The bytes that a piece of Hugging Face's byte-level BPE stands for."""
    return bytes(map(_BYTE_OF_LETTER.__getitem__, piece))


def _from_byte_letters(piece: str) -> str | None:
    try:
        return piece_bytes(piece).decode()
    except (KeyError, UnicodeDecodeError):
        return None
