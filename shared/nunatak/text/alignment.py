"""Levenshtein alignment with NIST's optional words and alternatives, in linear memory."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, product
from typing import NamedTuple

import numpy as np

Pair = tuple[str | None, str | None]  # A reference word and its hypothesis. None is a gap.


class OptionalWord(NamedTuple):
    """NIST's `(word)`. Where the other text lacks it, it counts as correct."""

    text: str


class Alternatives(NamedTuple):
    """NIST's `{ a / b c / @ }`. The branch that fits best is scored."""

    branches: Sequence[Sequence["Item"]]


Item = str | OptionalWord | Alternatives


class Costs(NamedTuple):
    substitution: int
    gap: int  # an insertion or a deletion
    optional_gap: int
    empty_branch: int


EDIT_DISTANCE = Costs(substitution=1, gap=1, optional_gap=0, empty_branch=0)
SCLITE = Costs(substitution=4000, gap=3000, optional_gap=2000, empty_branch=1)  # in thousandths

# Rows checkpointed at each level of the backtrace. Three levels cover 262,144 words.
_ROWS_KEPT = 64


def word_of(item: str | OptionalWord) -> str:
    return item if isinstance(item, str) else item.text


def count_readings(items: Sequence[Item]) -> int:
    """The number of ways to expand the alternatives."""
    choices = (item.branches for item in items if isinstance(item, Alternatives))
    return math.prod(sum(map(count_readings, branches)) for branches in choices)


def _readings(items: Sequence[Item]) -> Iterator[list[str | OptionalWord]]:
    choices = (
        [words for branch in item.branches for words in _readings(branch)]
        if isinstance(item, Alternatives)
        else [[item]]
        for item in items
    )
    return (list(chain.from_iterable(chosen)) for chosen in product(*choices))


def best_pairs(reference: Sequence[Item], hypothesis: Sequence[Item], costs: Costs) -> list[Pair]:
    """The alignment of least cost. Ties go as in sclite: substitution, insertion, deletion.

    Each reading of the hypothesis's own alternatives is tried in turn.
    """
    words = next(_readings(hypothesis))
    if count_readings(hypothesis) > 1:
        words = min(_readings(hypothesis), key=lambda w: _Aligner(w, costs).least_cost(reference))
    aligner = _Aligner(words, costs)
    column = aligner.trace(reference, np.zeros(len(words) + 1, np.int32))
    for inserted in reversed(words[:column]):
        aligner.insert(inserted)
    return aligner.pairs[::-1]


class _Aligner:
    """Dynamic programming, a reference word at a time.

    `row[j]` is the least cost of the reference so far against the first j hypothesis words, less
    the cost of inserting those j. Insertions are then free, and a running minimum applies them.
    """

    def __init__(self, hypothesis: Sequence[str | OptionalWord], costs: Costs) -> None:
        self._hypothesis, self._costs = hypothesis, costs
        self._ids: dict[str, int] = {}
        ids = [self._ids.setdefault(word_of(word), len(self._ids)) for word in hypothesis]
        self._words = np.array(ids, np.int32)
        self._if_wrong = np.array([costs.substitution - self._gap(w) for w in hypothesis], np.int32)
        self.pairs: list[Pair] = []  # last first

    def _gap(self, word: str | OptionalWord) -> int:
        return self._costs.gap if isinstance(word, str) else self._costs.optional_gap

    def _diagonal(self, row: np.ndarray, word: str | OptionalWord) -> np.ndarray:
        """The costs of reaching columns 1 and up by a match or a substitution."""
        costs = row[:-1] + self._if_wrong[: len(row) - 1]
        is_match = self._words[: len(costs)] == self._ids.get(word_of(word), -1)
        costs[is_match] -= self._costs.substitution
        return costs

    def _branch_rows(self, row: np.ndarray, item: Alternatives) -> Iterator[np.ndarray]:
        for branch in item.branches:
            yield self._advance(row, branch) if branch else row + self._costs.empty_branch

    def _advance(self, row: np.ndarray, items: Sequence[Item]) -> np.ndarray:
        for item in items:
            if isinstance(item, Alternatives):
                row = np.minimum.reduce(list(self._branch_rows(row, item)))
            else:
                diagonal, row = self._diagonal(row, item), row + self._gap(item)
                np.minimum(row[1:], diagonal, out=row[1:])
                np.minimum.accumulate(row, out=row)
        return row

    def least_cost(self, reference: Sequence[Item]) -> int:
        row = self._advance(np.zeros(len(self._words) + 1, np.int32), reference)
        return int(row[-1]) + sum(map(self._gap, self._hypothesis))

    def insert(self, word: str | OptionalWord) -> None:
        self.pairs.append((None if isinstance(word, str) else word.text, word_of(word)))

    def trace(self, items: Sequence[Item], row: np.ndarray) -> int:
        """Backtrace `items` from the last column of `row`, which precedes them. Return the column.

        Only a few rows are kept, and those between them are computed again.
        """
        column, step = len(row) - 1, -(-len(items) // _ROWS_KEPT) or 1
        pieces, rows = [items[first : first + step] for first in range(0, len(items), step)], [row]
        for piece in pieces if step == 1 else pieces[:-1]:
            rows.append(self._advance(rows[-1], piece))
        for place in reversed(range(len(pieces))):
            before, item = rows[place][: column + 1], pieces[place][0]
            if step > 1:
                column = self.trace(pieces[place], before)
            elif isinstance(item, Alternatives):
                ends = [end[-1] for end in self._branch_rows(before, item)]
                column = self.trace(item.branches[ends.index(min(ends))], before)
            else:
                column = self._trace_word(item, before, rows[place + 1])
        return column

    def _trace_word(self, word: str | OptionalWord, before: np.ndarray, after: np.ndarray) -> int:
        column, diagonal = len(before) - 1, self._diagonal(before, word)
        while column:
            if diagonal[column - 1] == after[column]:
                self.pairs.append((word_of(word), word_of(self._hypothesis[column - 1])))
                return column - 1
            if after[column - 1] != after[column]:
                break
            column -= 1
            self.insert(self._hypothesis[column])
        self.pairs.append((word_of(word), None if isinstance(word, str) else word.text))
        return column
