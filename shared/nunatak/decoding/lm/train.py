"""Training a back-off n-gram model with unmodified Kneser-Ney smoothing, in numpy.

The text is one array of word ids, and an n-gram is known by a place where it occurs. N-grams are
counted in blocks, which wait on disk, so memory holds little more than the text.
"""

import gzip
import pickle
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from typing import IO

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
_BLOCK = 500_000  # occurrences of n-grams that are sorted at once, or more if of one history
_LINES_PER_WRITE = 100_000

Integers = NDArray[np.int32]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class _Text:
    """All sentences end to end, each between <s> and </s>, and one <unk> after the last."""

    vocabulary: list[str]  # The words are in order of first occurrence.
    words: Integers  # These index `vocabulary`.


@dataclass(frozen=True)
class _Block:
    """The distinct n-grams that follow a range of histories, sorted by history."""

    first: int  # number of its first n-gram
    histories: slice  # among the (n-1)-grams
    places: Integers  # position of an occurrence
    counts: Integers  # occurrences
    prefixes: Integers  # index of its prefix within `histories`
    suffixes: Integers  # index of its suffix among the (n-1)-grams

    @property
    def rows(self) -> slice:
        return slice(self.first, self.first + len(self.counts))


class _Order:
    """The n-grams of one order, numbered through its blocks, which lie in a nameless file."""

    def __init__(self, n: int, file: IO[bytes]) -> None:
        self.n, self.size, self._file = n, 0, file
        self._blocks = self._once = self._twice = 0

    def add(self, block: _Block) -> None:
        pickle.dump(block, self._file)
        self.size, self._blocks = self.size + len(block.counts), self._blocks + 1
        self._once += int(np.count_nonzero(block.counts == 1))
        self._twice += int(np.count_nonzero(block.counts == 2))

    def __iter__(self) -> Iterator[_Block]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._blocks))

    @property
    def discount(self) -> float:
        estimate = self._once / max(self._once + 2 * self._twice, 1)
        return min(max(estimate, MIN_DISCOUNT), MAX_DISCOUNT) if self.n > 1 else 0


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
        ExitStack() as stack,
    ):
        orders = [
            _Order(n, stack.enter_context(tempfile.TemporaryFile(dir=arpa_path.parent)))
            for n in range(1, order + 1)
        ]
        _count(text, orders)
        for lines in _arpa_text(text, orders):
            file.write(lines.encode())


def _number_words(sentences: Iterable[list[str]]) -> _Text:
    ids: dict[str, int] = defaultdict(count().__next__)
    words = array("i")
    for sentence in sentences:
        if kept := [word for word in sentence if word not in _NOT_WORDS]:
            words.extend(map(ids.__getitem__, [SENTENCE_START, *kept, SENTENCE_END]))
    words.append(ids[UNKNOWN_WORD])
    return _Text(vocabulary=list(ids), words=np.frombuffer(words, np.int32))


def _count(text: _Text, orders: list[_Order]) -> None:
    """Fill each order in turn, from the unigrams up."""
    words, end_id = text.words, text.vocabulary.index(SENTENCE_END)
    orders[0].add(_unigrams(text))
    # `numbers[i]` is the n-gram that starts at place i, or -1 if the sentence ends too soon.
    numbers = words
    for shorter, order in pairwise(orders):
        next_numbers = np.full(0 if order is orders[-1] else len(words), -1, np.int32)
        for first, end in pairwise(_block_edges(shorter)):
            places = np.flatnonzero((numbers[:-1] >= first) & (numbers[:-1] < end))
            places = places[(numbers[places + 1] >= 0) & (words[places] != end_id)]
            keys = numbers[places].astype(np.int64) * len(words) + numbers[places + 1]
            _, rows, found, counts = np.unique(
                keys, return_index=True, return_inverse=True, return_counts=True
            )
            if len(next_numbers):
                next_numbers[places] = order.size + found
            places = places[rows].astype(np.int32)
            ends = numbers[places] - first, numbers[places + 1]
            order.add(_Block(order.size, slice(first, end), places, counts.astype(np.int32), *ends))
        numbers = next_numbers


def _unigrams(text: _Text) -> _Block:
    places, counts, no_history = np.zeros((3, len(text.vocabulary)), np.int32)
    for start in range(0, len(text.words), _BLOCK):
        words = text.words[start : start + _BLOCK]
        places[words] = np.arange(start, start + len(words))
        np.add.at(counts, words, np.int32(1))
    # <unk> counts once for each word that was seen once, which is the Good-Turing estimate.
    # A history that every word has followed then still has a word to back off to.
    singletons = sum(text.vocabulary[i] not in _NOT_WORDS for i in np.flatnonzero(counts == 1))
    counts[-1] = max(singletons, 1)
    counts[_START_ID] = 0  # <s> is never predicted.
    return _Block(0, slice(0, 1), places, counts, no_history, no_history)


def _block_edges(histories: _Order) -> list[int]:
    """Divide the n-grams into ranges that occur about `_BLOCK` times. <s> is one of them."""
    edges = {0, min(1, histories.size)}
    for block in histories:
        starts = block.first + 1 + np.flatnonzero(np.diff(block.counts.cumsum() // _BLOCK))
        edges.update([*starts.tolist(), block.rows.stop])
    return sorted(edges)


def _estimate(orders: list[_Order]) -> Iterator[tuple[_Block, Floats]]:
    """Yield the first order's blocks, with each n-gram's probability given its history."""
    # Below the top order, an n-gram counts once for each distinct word that precedes it.
    # Nothing precedes <unk> or an n-gram that begins with <s>, so those keep their counts.
    contexts = np.zeros(orders[0].size, np.int32)
    for longer in orders[1] if len(orders) > 1 else ():
        np.add.at(contexts, longer.suffixes, np.int32(1))
    for block in orders[0]:
        own = contexts[block.rows]
        counts = np.where(own > 0, own, block.counts).astype(np.float64)
        totals = np.bincount(block.prefixes, weights=counts)
        yield block, (counts - orders[0].discount) / totals[block.prefixes]


def _backoffs(shorter_probs: Floats, block: _Block, probs: Floats) -> Floats:
    """Return the weights that make each history's probabilities sum to 1, or NaN for no history."""
    size = block.histories.stop - block.histories.start
    seen = np.bincount(block.prefixes, probs, minlength=size)
    seen_below = np.bincount(block.prefixes, shorter_probs[block.suffixes], minlength=size)
    is_history = (seen > 0) & (seen_below < 1)
    return np.divide(1 - seen, 1 - seen_below, out=np.full(size, np.nan), where=is_history)


def _arpa_text(text: _Text, orders: list[_Order]) -> Iterator[str]:
    yield "\\data\\\n"
    yield from (f"ngram {order.n}={order.size}\n" for order in orders)
    vocabulary = np.array(text.vocabulary, object)
    for order in orders:
        yield f"\n\\{order.n}-grams:\n"
        for places, probs, backoffs in _section(orders[order.n - 1 :]):
            for start in range(0, len(places), _LINES_PER_WRITE):
                rows = slice(start, start + _LINES_PER_WRITE)
                columns = [
                    vocabulary[text.words[places[rows] + i]].tolist() for i in range(order.n)
                ]
                fields = zip(
                    _format_logs(np.maximum(probs[rows], 10**LOG10_ZERO), "{:.7f}\t"),
                    map(" ".join, zip(*columns, strict=True)),
                    _format_logs(backoffs[rows], "\t{:.7f}"),
                    strict=True,
                )
                yield "\n".join(map("".join, fields)) + "\n"
    yield "\n\\end\\\n"


def _section(orders: list[_Order]) -> Iterator[tuple[Integers, Floats, Floats]]:
    """Yield the first order's places, probabilities and back-off weights, in pieces."""
    if len(orders) == 1:
        for block, probs in _estimate(orders):
            yield block.places, probs, np.full(len(probs), np.nan)
        return
    places, probs = np.empty(orders[0].size, np.int32), np.empty(orders[0].size)
    for block, own in _estimate(orders):
        places[block.rows], probs[block.rows] = block.places, own
    for longer, longer_probs in _estimate(orders[1:]):
        rows = longer.histories
        yield places[rows], probs[rows], _backoffs(probs, longer, longer_probs)


def _format_logs(values: Floats, pattern: str) -> list[str]:
    """Format each value's log10, with "" for NaN. Most values repeat, and are formatted once."""
    distinct, indexes = np.unique(values, return_inverse=True)
    texts = np.array([pattern.format(log) for log in np.log10(distinct).tolist()], object)
    texts[np.isnan(distinct)] = ""
    return texts[indexes].tolist()
