"""L: how tokens spell the words of a language model."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nunatak.decoding.graph.fst import Fst
from nunatak.errors import UserError
from nunatak.lm.arpa import Arpa
from nunatak.lm.units import match_units
from nunatak.text.tokenizer import UNKNOWN_ID, WORD_START, CharTokenizer, Tokenizer


@dataclass(frozen=True)
class Lexicon:
    """Entry i has label i + 1 in the graphs."""

    words: list[str]
    spellings: list[tuple[int, ...]]
    arpa_ids: list[int]
    over_tokens: bool  # the model's "words" are single tokens
    separator: int | None  # the token between two words, where spellings do not hold it


def make_lexicon(arpa: Arpa, tokenizer: Tokenizer) -> Lexicon:
    units = match_units(arpa, tokenizer)
    token_ids = {symbol: i for i, symbol in enumerate(tokenizer.symbols)}
    spellings: dict[str, tuple[int, ...]] = {}
    for word in sorted(units.word_ids):
        tokens = [token_ids[word]] if units.over_tokens else tokenizer.encode(word)
        if tokens and UNKNOWN_ID not in tokens:
            spellings[word] = tuple(tokens)
    if not spellings:
        raise UserError(
            f"{arpa.path}: the tokenizer can write none of the model's words. "
            "Use a model of this corpus's language."
        )
    has_separator = isinstance(tokenizer, CharTokenizer) and not units.over_tokens
    return Lexicon(
        words=list(spellings),
        spellings=list(spellings.values()),
        arpa_ids=[units.word_ids[word] for word in spellings],
        over_tokens=units.over_tokens,
        separator=token_ids.get(WORD_START) if has_separator else None,
    )


def make_lexicon_fst(lexicon: Lexicon, vocab_size: int, backoff_label: int) -> Fst:
    """Tokens to words. Inputs from `vocab_size` up are Kaldi's #0, #1, ..., which make LG
    determinizable: #0 lets G back off, and the others end a spelling that begins another.
    """
    before_word = 0
    after_word = before_word if lexicon.separator is None else 1
    arcs = [(before_word, vocab_size, backoff_label, before_word)]
    if lexicon.separator is not None:
        arcs.append((after_word, lexicon.separator, 0, before_word))
    ambiguous = {a for a, b in pairwise(sorted(lexicon.spellings)) if b[: len(a)] == a}
    uses: Counter[tuple[int, ...]] = Counter()
    num_states = after_word + 1
    for label, spelling in enumerate(lexicon.spellings, 1):
        tokens = list(spelling)
        if spelling in ambiguous:
            uses[spelling] += 1
            tokens.append(vocab_size + uses[spelling])
        inner = range(num_states, num_states + len(tokens) - 1)
        num_states += len(inner)
        outputs = [label] + [0] * len(inner)
        arcs += zip([before_word, *inner], tokens, outputs, [*inner, after_word], strict=True)
    finals = np.full(num_states, np.inf)
    finals[[before_word, after_word]] = 0.0
    table = np.array(arcs, np.int32)
    return Fst.from_arcs(finals, (table[:, 0], table[:, 1], table[:, 2], 0.0, table[:, 3]))
