"""Parakeet's word pieces: from its tokenizer.json, fitted to a corpus, and back to that file."""

import json
from pathlib import Path
from typing import Any

from nunatak.errors import UserError, describe
from nunatak.models.pretrained.hub_files import read_json
from nunatak.text.tokenizer import WORD_START, Tokenizer
from nunatak.text.tokenizer.foreign_vocabulary import open_vocabulary
from nunatak.text.tokenizer.make import MIN_COVERAGE, TrainingText, named_tokenizer
from nunatak.text.tokenizer.mapped import MappedTokenizer
from nunatak.text.words import has_unspaced

# A frame lasts 80 ms, in which a speaker says more than one letter. So an alphabet needs pieces.
_NEW_PIECES = 256


def read_vocabulary(path: Path, size: int, blank: int) -> tuple[Tokenizer, list[int | None]]:
    """Our tokenizer, which has the blank first, and each token's row among `size` outputs."""
    spec = read_json(path)
    source = {"format": "huggingface", "content": json.dumps(spec, ensure_ascii=False)}
    try:
        vocabulary = open_vocabulary(source)
        special = {token["id"] for token in spec.get("added_tokens", ()) if token["special"]}
    except Exception as error:  # The library raises a bare Exception.
        raise UserError(
            f"{path}: not a usable tokenizer ({describe(error)}). Fetch it again."
        ) from None
    pieces = dict(enumerate(vocabulary.pieces[:size]))
    if blank not in range(size) or len(pieces.keys() | {blank}) < size:
        raise UserError(
            f"{path} has {len(pieces)} tokens, and config.json has {size} with the blank at "
            f"{blank}. Fetch both again."
        )
    unknown = spec["model"].get("unk_token") or "<unk>"
    unk = next((row for row, piece in pieces.items() if piece == unknown and row != blank), None)
    rows = [row for row in pieces if row not in {blank, unk, *special}]
    tokenizer = MappedTokenizer([pieces[row] for row in rows], source, "same", vocabulary)
    return tokenizer, [blank, None, unk, *rows]


def tokenizer_for(old: Tokenizer | None, text: TrainingText) -> Tokenizer:
    """The model's pieces in the text's letter case, and the characters that they lack.

    A text in another script gets tokens of its own.
    """
    if old and text.coverage(old.text_symbols) == 1:
        return old
    if isinstance(old, MappedTokenizer):
        stored = old.state()

        def recased(case: str) -> list[str]:
            recase = MappedTokenizer.CASES[case][0]
            return [*dict.fromkeys(map(recase, filter(None, stored["pieces"])))]

        case = max(MappedTokenizer.CASES, key=lambda case: text.coverage(recased(case)))
        pieces = recased(case)
        if text.coverage(pieces) >= MIN_COVERAGE:
            added = sorted(set(text.characters).difference(pieces))
            # `case` is relative to the source's pieces, and `old` may have been recased already.
            case = old.case if case == "same" else case if old.case == "same" else "same"
            return MappedTokenizer([*pieces, *added], stored["source"], case)
    characters = "".join(text.characters)
    is_alphabet = len(characters) <= _NEW_PIECES // 2 and not has_unspaced(characters)
    return named_tokenizer(str(_NEW_PIECES) if is_alphabet else "char", text)


def tokenizer_file(tokenizer: Tokenizer) -> dict[str, Any]:
    """A tokenizer.json with our ids. As in SentencePiece's BPE, earlier pieces merge first."""
    ids = {symbol: i for i, symbol in enumerate(tokenizer.symbols)}
    merges = []
    for piece in tokenizer.text_symbols:
        splits = [[piece[:i], piece[i:]] for i in range(1, len(piece))]
        merges += [pair for pair in splits if all(part in ids for part in pair)]
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spaces = {"type": "Metaspace", "replacement": WORD_START, "prepend_scheme": "always"}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": tokenizer.symbols[i], "special": True, **switches}
            for i in sorted(tokenizer.special_ids)
        ],
        "pre_tokenizer": spaces if tokenizer.has_words else {"type": "WhitespaceSplit"},
        "decoder": spaces,
        "model": {"type": "BPE", "unk_token": tokenizer.unk_symbol, "vocab": ids, "merges": merges},
    }
