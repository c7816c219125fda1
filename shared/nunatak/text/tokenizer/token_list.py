"""A tokenizer for any model's list of output tokens, in that model's own order."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from nunatak.errors import UserError
from nunatak.text.tokenizer import BLANK, UNK, WORD_START, Tokenizer
from nunatak.text.tokenizer.mapped import split_by_longest_match
from nunatak.text.tokenizer.pieces import BYTE_PIECE, ByteFallback

_BLANKS = re.compile(r"<(blk|blank|pad|eps|b)>|\[(pad|blank)\]|", re.IGNORECASE)
_CONTROLS = re.compile(r"<(/?s|[bse]os|sos/eos|mask)>|\[(cls|sep|mask)\]|#\d+", re.IGNORECASE)
_UNKNOWNS = re.compile(r"<unk>|\[unk\]|⁇", re.IGNORECASE)
_SPACES = re.compile(r"[| ]|<space>|</w>", re.IGNORECASE)
_NO_TEXT = "<no text {}>"


class TokenList(Tokenizer):
    """Knows no splitting rule, so it encodes by longest match. Only hotwords need that."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self.control_symbols = [s for i, s in enumerate(symbols) if s == _NO_TEXT.format(i)]
        super().__init__(symbols)
        self._ids = {self._spellings[i]: i for i in self.text_ids}

    @property
    def has_words(self) -> bool:
        return any(WORD_START in symbol for symbol in self.symbols)

    def encode_verbatim(self, text: str) -> list[int]:
        letters, longest = self.as_letters(text), max(map(len, self._ids))
        # Pieces carry their space before or after them. A space token lies only between words.
        before = " " * any(len(piece) > 1 and piece[0] == " " for piece in self._ids)
        after = " " * any(len(piece) > 1 and piece[-1] == " " for piece in self._ids)
        return split_by_longest_match(before + letters + after, self._ids, longest, self.unk_id)

    def state(self) -> dict[str, Any]:
        return {"type": "list", "symbols": self.symbols}


class ByteTokenList(ByteFallback, TokenList):
    def __init__(self, symbols: Sequence[str]) -> None:
        super().__init__(symbols)
        self._spell_bytes()
        self._ids = {self._spellings[i]: i for i in self.text_ids}


def read_token_list(tokens: Sequence[str] | Mapping[str, int], blank: int) -> TokenList:
    """Recognise the special tokens and word marks of SentencePiece, WordPiece and wav2vec2."""
    if isinstance(tokens, Mapping):
        if sorted(tokens.values()) != list(range(len(tokens))):
            raise UserError("the vocabulary's ids must be 0, 1, 2 and so on, each once.")
        tokens = sorted(tokens, key=tokens.__getitem__)
    names = [*tokens, BLANK] if blank == len(tokens) else list(tokens)
    if not -len(names) <= blank < len(names) or not all(isinstance(name, str) for name in names):
        raise UserError(f"give a string for each token, and a blank from 0 to {len(tokens)}.")
    blank %= len(names)
    named = [i for i, name in enumerate(names) if _BLANKS.fullmatch(name)]
    # fairseq uses <s> as the blank, although it has a <pad>.
    is_text = names[blank].isalnum() or bool(_SPACES.fullmatch(names[blank]))
    if (named and blank not in named and names[blank] != "<s>") or is_text:
        likely = named[0] if named else len(names)
        raise UserError(f"the blank is token {blank}, {names[blank]!r}. Try blank={likely}.")
    is_word_piece = any(name.startswith("##") and len(name) > 2 for name in names)

    def symbol(number: int, name: str) -> str:
        if number == blank or _UNKNOWNS.fullmatch(name):
            return BLANK if number == blank else UNK
        if number in named or _CONTROLS.fullmatch(name):
            return _NO_TEXT.format(number)
        if is_word_piece:
            return name[2:] if name.startswith("##") else WORD_START + name
        return _SPACES.sub(WORD_START, name)

    symbols = [symbol(number, name) for number, name in enumerate(names)]
    return (ByteTokenList if any(map(BYTE_PIECE.fullmatch, symbols)) else TokenList)(symbols)
