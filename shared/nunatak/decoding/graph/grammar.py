"""G: an n-gram model as a transducer with a state for each history."""

import math

import numpy as np

from nunatak.decoding.graph.fst import Array, Fst, find
from nunatak.decoding.lm.arpa import LOG10_ZERO, SENTENCE_END, SENTENCE_START, UNKNOWN_WORD, Arpa

_ROOT = 0  # The empty history.
_IMPOSSIBLE = 0.99 * LOG10_ZERO * math.log(10)
_Arcs = tuple[Array, Array, Array, Array]  # Sources, labels, costs and targets.


class _Histories:
    """Numbers the n-grams below the top order, shortest first."""

    def __init__(self, arpa: Arpa) -> None:
        self._width = len(arpa.vocabulary)
        # History i has key `_keys[i - 1]`: its prefix's number, then its last word. A longer
        # history has a later prefix, so appending each order keeps the keys sorted.
        self._keys = np.empty(0, np.int64)
        lower, costs = [np.array([_ROOT])], [np.zeros(1, np.float32)]
        for ngrams in arpa.ngrams[:-1]:
            prefixes = self.number(ngrams.words[:, :-1])
            rows = np.flatnonzero(prefixes >= 0)
            keys = prefixes[rows] * self._width + ngrams.words[rows, -1]
            keys, firsts = np.unique(keys, return_index=True)
            lower.append(self.longest_suffix(ngrams.words[rows[firsts], 1:]))
            costs.append(-ngrams.backoffs[rows[firsts]])
            self._keys = np.concatenate([self._keys, keys])
        self.backoff_targets = np.concatenate(lower)
        self.backoff_costs = np.concatenate(costs)

    def number(self, words: Array) -> Array:
        """The history that each row of `words` is, or -1."""
        states = np.full(len(words), _ROOT, np.int64)
        for column in words.T:
            places = find(self._keys, states * self._width + column)
            states = np.where(places < 0, -1, places + 1)
        return states

    def longest_suffix(self, words: Array) -> Array:
        states = np.full(len(words), -1, np.int64)
        for start in range(words.shape[1] + 1):
            open_rows = np.flatnonzero(states < 0)
            states[open_rows] = self.number(words[open_rows, start:])
        return states


def make_grammar(arpa: Arpa, word_ids: list[tuple[int, ...]], backoff_label: int) -> Fst:
    """Label i + 1 is the run of words `word_ids[i]`, and the next label is any other word.

    Most runs are one word. Each word of a longer run also has a label of its own.

    An arc that backs off reads `backoff_label` and writes nothing. Final costs have their
    back-off included.
    """
    labels = np.zeros(len(arpa.vocabulary), np.int32)
    singles = {run[0]: label for label, run in enumerate(word_ids, 1) if len(run) == 1}
    labels[list(singles)] = list(singles.values())
    start_id, end_id, unknown_id = (
        _word_id(arpa, mark) for mark in (SENTENCE_START, SENTENCE_END, UNKNOWN_WORD)
    )
    histories = _Histories(arpa)
    lower, lower_costs = histories.backoff_targets, histories.backoff_costs
    finals = np.full(len(lower), np.inf, np.float32)
    parts = []
    for ngrams in arpa.ngrams:
        sources, last = histories.number(ngrams.words[:, :-1]), ngrams.words[:, -1]
        ends = (sources >= 0) & (last == end_id)
        finals[sources[ends]] = -ngrams.log_probs[ends]
        rows = (sources >= 0) & (labels[last] > 0)
        targets = histories.longest_suffix(ngrams.words[rows, -max(arpa.order - 1, 1) :])
        parts.append((sources[rows], labels[last[rows]], -ngrams.log_probs[rows], targets))
    sources, words, costs, targets = map(np.concatenate, zip(*parts, strict=True))

    predicts = np.isfinite(finals)
    predicts[sources] = predicts[_ROOT] = True
    if end_id < 0:
        finals[_ROOT] = 0.0
    for _ in range(arpa.order - 1):
        finals = np.minimum(finals, lower_costs + finals[lower])
        idle = ~predicts[targets]  # A history that predicts nothing can only back off.
        costs[idle] += lower_costs[targets[idle]]
        targets[idle] = lower[targets[idle]]

    runs = {label: labels[list(run)] for label, run in enumerate(word_ids, 1) if len(run) > 1}
    if runs:
        arcs = _add_runs(runs, (sources, words, costs, targets), histories)
        sources, words, costs, targets = arcs

    start = _ROOT if start_id < 0 else int(histories.longest_suffix(np.array([[start_id]]))[0])
    state = np.arange(len(finals))
    state[[0, start]] = start, 0
    backing, other_word = np.arange(1, len(finals)), len(word_ids) + 1
    return Fst.from_arcs(
        finals[state],
        (state[sources], words, words, costs, state[targets]),
        (state[_ROOT], other_word, other_word, _unknown_cost(arpa, unknown_id), state[_ROOT]),
        (state[backing], backoff_label, 0, lower_costs[1:], state[lower[1:]]),
    )


def _add_runs(runs: dict[int, Array], arcs: _Arcs, histories: _Histories) -> _Arcs:
    """Beside each arc for a run's first word, add one that scores the whole run."""
    state_count = len(histories.backoff_targets)
    keys = arcs[1].astype(np.int64) * state_count + arcs[0]
    order = keys.argsort()
    keys = keys[order]
    sources, _, costs, targets = (column[order] for column in arcs)
    parts = [arcs]
    for label, words in runs.items():
        offsets = words.astype(np.int64) * state_count
        rows = np.arange(*keys.searchsorted([offsets[0], offsets[0] + state_count]))
        totals, states = costs[rows], targets[rows]
        for offset in offsets[1:]:
            # The empty history has an arc for every word, so backing off ends there.
            while (is_missing := (found := find(keys, offset + states)) < 0).any():
                totals[is_missing] += histories.backoff_costs[states[is_missing]]
                states[is_missing] = histories.backoff_targets[states[is_missing]]
            totals, states = totals + costs[found], targets[found]
        parts.append((sources[rows], np.full(len(rows), label), totals, states))
    sources, words, costs, targets = map(np.concatenate, zip(*parts, strict=True))
    return sources, words, costs, targets


def _word_id(arpa: Arpa, mark: str) -> int:
    spellings = [word for word in (mark, mark.upper()) if word in arpa.vocabulary]
    return arpa.vocabulary.index(spellings[0]) if spellings else -1


def _unknown_cost(arpa: Arpa, unknown_id: int) -> float:
    """Return the cost of <unk>, or of the rarest word if the model rules <unk> out."""
    log_probs = arpa.ngrams[0].log_probs
    if unknown_id >= 0 and log_probs[unknown_id] > _IMPOSSIBLE:
        return -float(log_probs[unknown_id])
    return -float(log_probs[log_probs > _IMPOSSIBLE].min(initial=0))
