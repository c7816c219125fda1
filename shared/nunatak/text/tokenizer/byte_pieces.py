"""Word pieces that may hold part of a character: byte-level BPE, and SentencePiece's byte fallback.

Searches match text letter by letter. So each byte of a character that tokens may split is written
as a *byte letter*, from a script that no corpus uses. That script is unspaced, so a byte letter may
begin or end a word, as the Chinese character that it usually belongs to may.
"""

import re
import unicodedata
from collections.abc import Iterable

from nunatak.text.tokenizer import WORD_START

_TANGUT = 0x17000  # A byte over 127 is written as this code point plus the byte.
_TO_LETTER = {byte: _TANGUT + byte for byte in range(0x80, 0x100)}
_BYTE_LETTERS = re.compile(f"([{chr(_TANGUT + 0x80)}-{chr(_TANGUT + 0xFF)}]+)")
_CONTINUATIONS = range(_TANGUT + 0x80, _TANGUT + 0xC0)

# icefall's byte-level BPE writes printable ASCII as itself. The other bytes take, in order, the
# letters from U+0100 that SentencePiece's normalisation leaves alone.
_STABLE = (c for c in map(chr, range(0x100, 0x200)) if unicodedata.is_normalized("NFKC", c))
_BBPE_LETTERS = [chr(byte) if 0x20 <= byte < 0x7F else next(_STABLE) for byte in range(256)]
_BBPE_BYTES = {letter: byte for byte, letter in enumerate(_BBPE_LETTERS)} | {WORD_START: 0x20}
# It puts spaces around each character of these CJK and Hangul blocks.
_BBPE_SPACED = re.compile(
    "[\u1100-\u11ff\u2e80-\ua4cf\ua840-\ud7af\uf900-\ufaff\ufe30-\ufe4f\uff65-\uffdc"
    "\U00020000-\U0002ffff]"
)
_TAIL = rb"[\x80-\xbf]"
# A run of UTF-8, which may begin and end inside a character.
_FRAGMENT = re.compile(
    rb"%b{0,3}([\x00-\x7f]|[\xc2-\xdf]%b|[\xe0-\xef]%b{2}|[\xf0-\xf4]%b{3})*([\xc2-\xf4]%b{0,2})?"
    % ((_TAIL,) * 5)
)
_LONG_CHARACTER = re.compile(rb"[\xe0-\xf4]" + _TAIL)


def to_letters(data: bytes) -> str:
    return data.decode("latin-1").translate(_TO_LETTER)


def to_bytes(letters: str) -> bytes:
    """The UTF-8 of a text that may hold byte letters."""
    parts = _BYTE_LETTERS.split(letters)  # Every second part is a run of byte letters.
    return b"".join(
        bytes(ord(c) - _TANGUT for c in part) if number % 2 else part.encode()
        for number, part in enumerate(parts)
    )


def starts_inside_character(letters: str) -> bool:
    return bool(letters) and ord(letters[0]) in _CONTINUATIONS


def bbpe_text(text: str) -> str:
    """The text as icefall gives it to a byte-level SentencePiece model."""
    spaced = " ".join(_BBPE_SPACED.sub(r" \g<0> ", text).split())
    return "".join(_BBPE_LETTERS[byte] for byte in spaced.encode())


def bbpe_bytes(piece: str) -> bytes | None:
    """The bytes that a piece stands for, or None if it is no piece of byte-level BPE."""
    return bytes(map(_BBPE_BYTES.__getitem__, piece)) if set(piece) <= _BBPE_BYTES.keys() else None


def looks_like_bbpe(pieces: Iterable[str]) -> bool:
    """Latvian or Hausa is written in the same letters, but its pieces do not read as UTF-8."""
    found = [bbpe_bytes(piece) for piece in pieces]
    is_utf8 = all(data is not None and _FRAGMENT.fullmatch(data) for data in found)
    return is_utf8 and any(_LONG_CHARACTER.search(data) for data in found if data)
