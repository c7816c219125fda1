"""L: how tokens spell the words of a language model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from nunatak.decoding.graph.fst import Fst
from nunatak.decoding.lm.arpa import Arpa
from nunatak.decoding.lm.units import match_units
from nunatak.errors import UserError
from nunatak.text.tokenizer import NO_TOKEN, WORD_START, Tokenizer
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.words import has_unspaced, is_script_break, split_words

_Spelling = tuple[int, ...]
_Arc = tuple[int, int, int, int]  # Source, input, output and target.
# Any word may begin in the first state. In the second, a spaced word has just ended.
_OPEN, _AFTER_WORD = 0, 1


@dataclass(frozen=True)
class Lexicon:
    """The entries of a graph, of which entry i has label i + 1.

    An entry is a word of the model, or a token such as 今天 that holds several of them.
    """

    words: list[str]
    spellings: list[_Spelling]
    arpa_ids: list[tuple[int, ...]]
    over_tokens: bool  # The model's "words" are single tokens.
    tokenizer: Tokenizer


def require_blank_0(tokenizer: Tokenizer) -> None:
    """k2 takes label 0 for the blank, and L takes it for epsilon."""
    if tokenizer.blank_id != 0:
        raise UserError(
            f"graph decoding needs the blank to be token 0, and this model's is "
            f"{tokenizer.blank_id}. Use --method ctc-beam-search, without --k2-python."
        )


def make_lexicon(arpa: Arpa, tokenizer: Tokenizer) -> Lexicon:
    require_blank_0(tokenizer)
    units = match_units(arpa, tokenizer)
    token_ids = {symbol: i for i, symbol in enumerate(tokenizer.symbols)}
    spellings: dict[str, _Spelling] = {}
    for word in sorted(units.word_ids):
        tokens = [token_ids[word]] if units.over_tokens else tokenizer.encode(word)
        if tokens and tokenizer.unk_id not in tokens:
            spellings[word] = tuple(tokens)
    if not spellings:
        raise UserError(
            f"{arpa.path}: the tokenizer can write none of the model's words. "
            "Use a model of this corpus's language."
        )
    runs = {word: [word] for word in spellings}
    if not units.over_tokens:
        for token in range(tokenizer.vocab_size):
            piece = tokenizer.decode([token])
            words = split_words(piece)
            if len(words) > 1 and piece not in runs and all(word in runs for word in words):
                runs[piece], spellings[piece] = words, (token,)
    return Lexicon(
        words=list(spellings),
        spellings=list(spellings.values()),
        arpa_ids=[tuple(units.word_ids[word] for word in run) for run in runs.values()],
        over_tokens=units.over_tokens,
        tokenizer=tokenizer,
    )


def make_lexicon_fst(lexicon: Lexicon, vocab_size: int, backoff_label: int) -> Fst:
    """Tokens to words.

    Inputs from `vocab_size` up are Kaldi's #0, #1, ..., which make LG determinizable: #0 lets G
    back off, and the others end a spelling that begins another.
    """
    tokenizer = lexicon.tokenizer
    if tokenizer.has_words and tokenizer.has_unspaced and not lexicon.over_tokens:
        arcs = _mixed_arcs(lexicon, vocab_size, backoff_label)
    else:
        arcs = _plain_arcs(lexicon, vocab_size, backoff_label)
    table = np.array(list(arcs), np.int32)
    finals = np.full(max(table[:, 3].max(), _AFTER_WORD) + 1, np.inf)
    finals[[_OPEN, _AFTER_WORD]] = 0.0
    return Fst.from_arcs(finals, (table[:, 0], table[:, 1], table[:, 2], 0.0, table[:, 3]))


def _plain_arcs(lexicon: Lexicon, vocab_size: int, backoff_label: int) -> Iterator[_Arc]:
    """Each entry has one spelling, and a space lies between any two or between none."""
    tokenizer, end = lexicon.tokenizer, _OPEN
    yield _OPEN, vocab_size, backoff_label, _OPEN
    if (space := tokenizer.space_id) != NO_TOKEN:
        if isinstance(tokenizer, CharTokenizer) and not lexicon.over_tokens:
            end = _AFTER_WORD
            yield _AFTER_WORD, space, 0, _OPEN
        elif lexicon.over_tokens and tokenizer.has_unspaced and WORD_START not in lexicon.words:
            yield _OPEN, space, 0, _OPEN  # A model of Chinese characters has no space.
    next_state = _AFTER_WORD + 1
    endings = _endings(lexicon.spellings, vocab_size)
    for label, (spelling, ending) in enumerate(zip(lexicon.spellings, endings, strict=True), 1):
        tokens = spelling + ending
        inner = range(next_state, next_state + len(tokens) - 1)
        next_state += len(inner)
        outputs = [label] + [0] * len(inner)
        yield from zip([_OPEN, *inner], tokens, outputs, [*inner, end], strict=True)


def _mixed_arcs(lexicon: Lexicon, vocab_size: int, backoff_label: int) -> Iterator[_Arc]:
    """A space must lie between two spaced words, and is optional beside an unspaced character."""
    tokenizer = lexicon.tokenizer
    token_ids = {symbol: i for i, symbol in enumerate(tokenizer.symbols)}
    texts = [symbol.removeprefix(WORD_START) for symbol in tokenizer.symbols]
    spaces = [token_ids[WORD_START]] if WORD_START in token_ids else []
    for state in (_OPEN, _AFTER_WORD):
        yield state, vocab_size, backoff_label, state
        yield from ((state, space, 0, _OPEN) for space in spaces)

    entries = list(_bare_entries(lexicon, texts))
    endings = _endings([pieces for _, pieces in entries], vocab_size)
    next_state = _AFTER_WORD + 1
    for (label, pieces), ending in zip(entries, endings, strict=True):
        inner = range(next_state, next_state + len(pieces) + len(ending) - 1)
        next_state += len(inner)
        word = lexicon.words[label - 1]  # A piece such as <0xE5> does not show its script.
        targets = [*inner, _OPEN if has_unspaced(word[-1]) else _AFTER_WORD]
        for i, piece in enumerate(pieces):
            bare, spaced = token_ids.get(piece), token_ids.get(WORD_START + piece)
            if i == 0:
                arcs = [(_OPEN, bare), (_OPEN, spaced), (_AFTER_WORD, spaced)]
                if has_unspaced(word[0]):
                    arcs.append((_AFTER_WORD, bare))
            else:
                arcs = [(inner[i - 1], bare)]
                if is_script_break(pieces[i - 1], piece):
                    arcs.append((inner[i - 1], spaced))
                    yield from ((inner[i - 1], space, 0, inner[i - 1]) for space in spaces)
            output = label if i == 0 else 0
            yield from ((state, token, output, targets[i]) for state, token in arcs if token)
        yield from ((inner[-1], mark, 0, targets[-1]) for mark in ending)


def _bare_entries(lexicon: Lexicon, texts: list[str]) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each label with its pieces less their spaces, once for each way that tokens split it."""
    tokenizer = lexicon.tokenizer
    # After an unspaced character a word has no WORD_START, and may be split into other pieces.
    context = next((text for text in texts if len(text) == 1 and has_unspaced(text)), "")
    entries = zip(lexicon.words, lexicon.spellings, lexicon.arpa_ids, strict=True)
    for label, (word, spelling, run) in enumerate(entries, 1):
        alone = tuple(filter(None, (texts[token] for token in spelling)))
        after = tuple(filter(None, (texts[token] for token in tokenizer.encode(context + word))))
        splits = [alone]
        if "".join(after[1:]) == word:
            splits.append(after[1:])
        if len(run) == 1 and all(map(has_unspaced, word)):
            splits.append(tuple(word))  # Its characters may come one by one.
        yield from ((label, pieces) for pieces in dict.fromkeys(splits) if pieces)


def _endings(spellings: Sequence[tuple[Any, ...]], vocab_size: int) -> list[_Spelling]:
    """For each spelling, its disambiguation symbol if it equals another or is a prefix of one."""
    ambiguous = {a for a, b in pairwise(sorted(spellings)) if b[: len(a)] == a}
    uses: Counter[tuple[Any, ...]] = Counter()
    endings: list[_Spelling] = []
    for spelling in spellings:
        uses[spelling] += 1
        endings.append((vocab_size + uses[spelling],) if spelling in ambiguous else ())
    return endings
