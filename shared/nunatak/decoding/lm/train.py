"""Training a back-off n-gram model with unmodified Kneser-Ney smoothing, in numpy.

The text is one array of word ids, and an n-gram is known by the place where it first occurs. At
most three orders are in memory at once, so memory grows with the text and hardly with the order.
"""

import gzip
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nunatak.decoding.lm.arpa import (
    LOG10_ZERO,
    MAX_ORDER,
    SENTENCE_END,
    SENTENCE_START,
    UNKNOWN_WORD,
)
from nunatak.errors import UserError
from nunatak.files import atomic_write

# On tiny or repetitive text the estimated discount reaches 1, which leaves nothing for what was
# seen, or nearly 0, which leaves nothing for what was not.
MIN_DISCOUNT, MAX_DISCOUNT = 0.1, 0.95

_NOT_WORDS = {"", SENTENCE_START, SENTENCE_END, UNKNOWN_WORD}
_START_ID = 0
_LINES_PER_WRITE = 100_000

Integers = NDArray[np.int32]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class _Text:
    """All sentences end to end, each between <s> and </s>, and one <unk> after the last."""

    vocabulary: list[str]  # The words are in order of first occurrence.
    words: Integers  # These index `vocabulary`.


@dataclass(frozen=True)
class _Counts:
    """The distinct n-grams of one order, numbered in order of first occurrence."""

    order: int
    places: Integers  # position of the first occurrence
    counts: Integers  # occurrences
    prefixes: Integers  # index of its prefix among the (n-1)-grams
    suffixes: Integers  # index of its suffix among them


def train_ngram(sentences: Iterable[list[str]], order: int, arpa_path: Path) -> None:
    """Write a normalised model that includes <unk>, gzipped if the name ends in `.gz`."""
    if not 1 <= order <= MAX_ORDER:
        raise UserError(f"An n-gram order of {order} is not possible. Use 1 to {MAX_ORDER}.")
    text = _number_words(sentences)
    if _NOT_WORDS.issuperset(text.vocabulary):
        raise UserError(f"{arpa_path}: the text to train on has no words. Check the text.")
    is_gzipped = arpa_path.suffix == ".gz"
    with (
        atomic_write(arpa_path) as raw,
        gzip.GzipFile("", "wb", 6, raw, mtime=0) if is_gzipped else nullcontext(raw) as file,
    ):
        for block in _arpa_text(text, order):
            file.write(block.encode())


def _number_words(sentences: Iterable[list[str]]) -> _Text:
    ids: dict[str, int] = defaultdict(count().__next__)
    words = array("i")
    for sentence in sentences:
        if kept := [word for word in sentence if word not in _NOT_WORDS]:
            words.extend(map(ids.__getitem__, [SENTENCE_START, *kept, SENTENCE_END]))
    words.append(ids[UNKNOWN_WORD])
    return _Text(vocabulary=list(ids), words=np.frombuffer(words, np.int32))


def _count(text: _Text, top_order: int) -> Iterator[_Counts]:
    """Count each order in turn, from the unigrams up."""
    words = text.words
    # `numbers[i]` is the n-gram that starts at place i, or -1 if the sentence ends too soon.
    numbers = words
    places = _first_places(words)
    no_history = np.zeros_like(places)
    counts = np.bincount(words).astype(np.int32)
    # <unk> counts once for each word that was seen once, which is the Good-Turing estimate.
    # A history that every word has followed then still has a word to back off to.
    singletons = sum(text.vocabulary[i] not in _NOT_WORDS for i in np.flatnonzero(counts == 1))
    counts[-1] = max(singletons, 1)
    counts[_START_ID] = 0  # <s> is never predicted.
    yield _Counts(order=1, places=places, counts=counts, prefixes=no_history, suffixes=no_history)

    end_id = text.vocabulary.index(SENTENCE_END)
    for order in range(2, top_order + 1):
        fits = (numbers[:-1] >= 0) & (numbers[1:] >= 0) & (words[:-1] != end_id)
        keys = numbers[:-1][fits].astype(np.int64)
        keys *= len(words)
        keys += numbers[1:][fits]
        found = _number_by_first_occurrence(keys)
        del keys
        places = np.flatnonzero(fits)[_first_places(found)].astype(np.int32)
        prefixes, suffixes = numbers[places], numbers[places + 1]
        numbers = np.full(len(words), -1, np.int32)
        numbers[:-1][fits] = found
        counts = np.bincount(found).astype(np.int32)
        del fits, found
        yield _Counts(
            order=order, places=places, counts=counts, prefixes=prefixes, suffixes=suffixes
        )


def _number_by_first_occurrence(keys: NDArray[np.int64]) -> Integers:
    """Turn keys such as [7, 3, 7, 5] into [0, 1, 0, 2], and leave `keys` sorted.

    `np.unique` could do most of this, but it takes three times the memory.
    """
    rows = keys.argsort().astype(np.int32)
    keys.sort()
    is_new = np.ones(len(keys), bool)
    is_new[1:] = keys[1:] != keys[:-1]
    first_rows = np.minimum.reduceat(rows, np.flatnonzero(is_new))
    is_first = np.zeros(len(keys), bool)
    is_first[first_rows] = True
    ranks = is_first.cumsum(dtype=np.int32)[first_rows] - 1
    numbers = np.empty_like(rows)
    numbers[rows] = ranks[is_new.cumsum(dtype=np.int32) - 1]
    return numbers


def _first_places(numbers: Integers) -> Integers:
    """Find where 0, 1, 2 and so on first occur, given that they first occur in this order."""
    highest = np.maximum.accumulate(numbers)
    return np.flatnonzero(np.diff(highest, prepend=np.int32(-1))).astype(np.int32)


def _estimate(text: _Text, top_order: int) -> Iterator[tuple[_Counts, Floats]]:
    """Yield each order's n-grams, and the discounted probability of each given its history."""
    orders = _count(text, top_order)
    ngrams = next(orders)
    for longer in orders:
        yield ngrams, _probabilities(ngrams, longer)
        ngrams = longer
    yield ngrams, _probabilities(ngrams, None)


def _probabilities(ngrams: _Counts, longer: _Counts | None) -> Floats:
    counts = ngrams.counts.astype(np.float64)
    if longer is not None:
        # Below the top order, an n-gram counts once for each distinct word that precedes it.
        # Nothing precedes <unk> or an n-gram that begins with <s>, so those keep their counts.
        contexts = np.bincount(longer.suffixes, minlength=len(counts))
        np.copyto(counts, contexts, where=contexts > 0)
    totals = np.bincount(ngrams.prefixes, weights=counts)
    if ngrams.order > 1:
        once, twice = (int(np.count_nonzero(ngrams.counts == n)) for n in (1, 2))
        counts -= np.clip(once / max(once + 2 * twice, 1), MIN_DISCOUNT, MAX_DISCOUNT)
    counts /= totals[ngrams.prefixes]
    return counts


def _backoffs(probs: Floats, longer: _Counts, longer_probs: Floats) -> Floats:
    """Return the weights that make each history's probabilities sum to 1, or NaN for no history."""
    seen = np.bincount(longer.prefixes, longer_probs, minlength=len(probs))
    seen_below = np.bincount(longer.prefixes, probs[longer.suffixes], minlength=len(probs))
    is_history = (seen > 0) & (seen_below < 1)
    return np.divide(1 - seen, 1 - seen_below, out=np.full(len(probs), np.nan), where=is_history)


def _arpa_text(text: _Text, top_order: int) -> Iterator[str]:
    yield "\\data\\\n"
    for ngrams in _count(text, top_order):  # Counting twice costs less than keeping every order.
        yield f"ngram {ngrams.order}={len(ngrams.places)}\n"
    orders = _estimate(text, top_order)
    ngrams, probs = next(orders)
    for longer, longer_probs in orders:
        yield from _section(text, ngrams, probs, _backoffs(probs, longer, longer_probs))
        ngrams, probs = longer, longer_probs
    yield from _section(text, ngrams, probs, np.full(len(probs), np.nan))
    yield "\n\\end\\\n"


def _section(text: _Text, ngrams: _Counts, probs: Floats, backoffs: Floats) -> Iterator[str]:
    """Yield the lines of one order, with the n-grams of a history together."""
    yield f"\n\\{ngrams.order}-grams:\n"
    vocabulary = np.array(text.vocabulary, object)
    by_history = np.argsort(ngrams.prefixes, kind="stable")
    for start in range(0, len(by_history), _LINES_PER_WRITE):
        rows = by_history[start : start + _LINES_PER_WRITE]
        places = ngrams.places[rows]
        columns = [vocabulary[text.words[places + i]].tolist() for i in range(ngrams.order)]
        fields = zip(
            _format_logs(np.maximum(probs[rows], 10**LOG10_ZERO), "{:.7f}\t"),
            map(" ".join, zip(*columns, strict=True)),
            _format_logs(backoffs[rows], "\t{:.7f}"),
            strict=True,
        )
        yield "\n".join(map("".join, fields)) + "\n"


def _format_logs(values: Floats, pattern: str) -> list[str]:
    """Format each value's log10, with "" for NaN. Most values repeat, and are formatted once."""
    distinct, indexes = np.unique(values, return_inverse=True)
    texts = np.array([pattern.format(log) for log in np.log10(distinct).tolist()], object)
    texts[np.isnan(distinct)] = ""
    return texts[indexes].tolist()
