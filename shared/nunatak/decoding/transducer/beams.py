"""The hypotheses that each utterance has in its beam, and how one frame extends them.

The beams of a batch are one integer array of (fields, beam, utterances), with the best hypothesis
first. So streams join a batch and leave it with one copy. Scores are fixed-point, and an empty
place scores IMPOSSIBLE. Nothing here reads a value back from the device, or waits for it.

A transducer skips a word cheaply. So hypotheses that stall within a hotword, and keep its partial
boost, would crowd out the one that goes on with the words that were spoken. The beam is therefore
ranked without partial boosts, and has as many extra places that are ranked with them.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from nunatak.decoding.labels import (
    EMPTY_HASH,
    FLOOR,
    MAX_BEAM_SIZE,
    NO_HASH,
    NO_LABEL,
    best_options,
    count_to,
    longer_hash,
    search_device,
    split_labels,
)
from nunatak.decoding.lm.fixed_point import (
    IMPOSSIBLE,
    ONE,
    Array,
    Device,
    library,
    log_add,
    place,
    to_fixed,
)
from nunatak.decoding.lm.hotwords import DEFAULT_BOOST, Hotwords
from nunatak.decoding.lm.scorers import Scorer
from nunatak.text.tokenizer import BLANK_ID, UNKNOWN_ID

# These are the first fields. The predictor's context and each scorer's state follow them.
AM = 0  # This is the transducer's score, summed over the alignments that the beam has kept.
BONUS = 1  # This is the sum of the scorers' scores.
HASH, PARENT_HASH, LAST_LABEL = 2, 3, 4  # The parent is the sequence without its last label.
ANCESTOR = 5  # This is the place that the hypothesis's path had when the beam was last settled.
WAITED_FOR = 6  # This is the partial boost for which the last settling was put off, or 0.
_FIRST_WRITTEN_ID = UNKNOWN_ID + 1
# A hotword's token may lie at most so many times its boost below the frame's best. Otherwise the
# boost of a phrase's spoken words would pay for the rest, in place of the words that follow them.
_HOTWORD_REACH = 3


class Move(NamedTuple):
    """The last step of each new hypothesis's best path. Each array is (beam, utterances)."""

    parents: Array  # This is its place in the beam before the frame.
    tokens: Array  # This is the token that it took, or the blank.
    scores: Array  # This is the transducer's score of that token.


class Beams:
    """The rules of a search's beams. `tries_breaks` also offers each token as a new word."""

    def __init__(
        self,
        size: int,
        first_context: Sequence[int],
        scorers: Sequence[Scorer],
        *,
        tokens_per_frame: int,
        tries_breaks: bool,
    ) -> None:
        self._scorers = scorers
        self._tokens_per_frame, self._tries_breaks = tokens_per_frame, tries_breaks
        parts = [[0, 0, EMPTY_HASH, NO_HASH, NO_LABEL, 0, 0], first_context]
        parts += [scorer.start for scorer in scorers]
        self._start = [value for part in parts for value in part]
        edges = pairwise(accumulate(map(len, parts)))
        self.context, *self._states = (slice(*ends) for ends in edges)
        self._hotwords = scorers[-1] if isinstance(scorers[-1], Hotwords) else None
        self._plain_size = size
        self._size = min(2 * size, MAX_BEAM_SIZE) if self._hotwords else size

    def start(self, utterances: int, device: Device) -> Array:
        beams = np.tile(np.array(self._start)[:, None, None], (1, self._size, utterances))
        beams[AM, 1:], beams[HASH, 1:] = IMPOSSIBLE, NO_HASH
        return place(beams, device)

    def _candidates(self, log_probs: Tensor, is_real: Tensor) -> tuple[Array, Array, Array]:
        """The labels and scores of each hypothesis's best tokens, and the score of its blank.

        The first two are (candidates, beam, utterances), where candidate 0 is kept for the blank.
        """
        log_probs = log_probs.nan_to_num(FLOOR, 0).clamp_min(FLOOR)
        blanks = log_probs[..., BLANK_ID].logaddexp(log_probs[..., UNKNOWN_ID])  # As in icefall.
        written = log_probs[..., _FIRST_WRITTEN_ID:]
        best = written.topk(min(self._tokens_per_frame, written.size(2)))
        labels = 2 * (best.indices + _FIRST_WRITTEN_ID)
        scores = to_fixed(best.values).masked_fill(~is_real[:, None], IMPOSSIBLE)
        if self._tries_breaks:
            labels, scores = torch.cat([labels, labels + 1], dim=2), scores.repeat(1, 1, 2)
        labels, scores = pad(labels, (1, 0), value=BLANK_ID), pad(scores, (1, 0), value=IMPOSSIBLE)
        device = search_device(log_probs)
        return (
            place(labels.permute(2, 0, 1).contiguous(), device),
            place(scores.permute(2, 0, 1).contiguous(), device),
            place(to_fixed(blanks) * is_real, device),
        )

    def extend(self, old: Array, log_probs: Tensor, is_real: Tensor) -> tuple[Array, Move]:
        """The beams after one more frame, whose `log_probs` are (beam, utterances, vocabulary).

        An utterance for which `is_real` is false has ended, and keeps its hypotheses.
        """
        xp, (_, size, count) = library(old), old.shape
        labels, scores, blank_scores = self._candidates(log_probs, is_real)
        numbers = count_to(max(count, len(labels) * size), like=old)
        utterances, cells_each = numbers[:count], size * count
        if self._hotwords:
            scores = self._within_reach(self._hotwords, old, labels, scores, blank_scores)
        am = old[AM] + scores

        # A hypothesis's twin is its parent's extension by its last label, which spells the same.
        # The twin's score moves over. Where there is none, the index is in the row of the blank.
        is_parent = (old[HASH][:, None] == old[PARENT_HASH]) & (old[PARENT_HASH] != NO_HASH)
        parent = xp.amax(is_parent * (numbers[:size, None, None] + 1), 0) - 1
        has_parent = parent >= 0
        is_last_label = labels[:, parent * has_parent, utterances] == old[LAST_LABEL]
        candidate = xp.amax((is_last_label & has_parent) * numbers[: len(am), None, None], 0)
        twins = candidate * cells_each + parent * has_parent * count + utterances
        by_twin, by_blank = am.take(twins), old[AM] + blank_scores
        _rule_out(am, twins)
        am[0] = log_add(by_blank, by_twin)

        bonus = xp.zeros_like(am)
        bonus[0] = old[BONUS]
        for scorer, fields in zip(self._scorers, self._states, strict=True):
            bonus[1:] += scorer.peek(old[fields], *split_labels(labels[1:], self._tries_breaks))
        options, is_empty = self._best(old, labels, am + bonus, numbers)
        cells = options * count + utterances
        new = self._follow(old[:, options % size, utterances], labels.take(cells))
        new[AM], new[BONUS] = am.take(cells), bonus.take(cells)

        # Of two paths that merged, the likelier one gives the tokens their times.
        old_cells = cells % cells_each
        took_twin = (options < size) & (by_twin > by_blank).take(old_cells)
        cells = xp.where(took_twin, twins.take(old_cells), cells)
        new[ANCESTOR] = old[ANCESTOR].take(cells % cells_each)
        move = Move(cells // count % size, labels.take(cells) >> 1, scores.take(cells))
        return _without(new, is_empty), move

    def _within_reach(
        self, hotwords: Hotwords, old: Array, labels: Array, scores: Array, blank_scores: Array
    ) -> Array:
        """The candidates' `scores`, less those of the hotword tokens that are too unlikely."""
        xp, boosts = library(old), hotwords.boost_ahead(old[self._states[-1]], labels >> 1)
        reach = _HOTWORD_REACH * boosts.clip(min=round(DEFAULT_BOOST * ONE))
        is_far = xp.maximum(scores[1], blank_scores) - scores > reach
        return xp.where(is_far & (boosts > 0), IMPOSSIBLE, scores)

    def _best(
        self, old: Array, labels: Array, totals: Array, numbers: Array
    ) -> tuple[Array, Array]:
        """`best_options` of the candidates' `totals`, which are (candidates, beam, utterances)."""
        xp, count = library(old), old.shape[2]
        if self._hotwords is None:
            return best_options(totals.reshape(-1, count), self._size, numbers)
        state, boost = old[self._states[-1]], self._hotwords.partial_boost
        earned = totals - xp.concatenate([boost(state)[None], boost(state, labels[1:] >> 1)])
        plain = best_options(earned.reshape(-1, count), self._plain_size, numbers)
        _rule_out(totals, plain[0] * count + numbers[:count])
        extra = best_options(totals.reshape(-1, count), self._size - self._plain_size, numbers)
        return xp.concatenate([plain[0], extra[0]]), xp.concatenate([plain[1], extra[1]])

    def _follow(self, beams: Array, labels: Array) -> Array:
        """Append each hypothesis's label, unless that is the blank. The caller sets the scores."""
        xp, longer = library(beams), beams + 0
        tokens, breaks = split_labels(labels, self._tries_breaks)
        longer[HASH], longer[PARENT_HASH] = longer_hash(beams[HASH], labels), beams[HASH]
        longer[LAST_LABEL] = labels
        longer[self.context] = xp.concatenate([beams[self.context][1:], tokens[None]])
        for scorer, fields in zip(self._scorers, self._states, strict=True):
            longer[fields] = scorer.advance(beams[fields], tokens, breaks)
        return xp.where(labels == BLANK_ID, beams, longer)

    def settle(self, beams: Array, is_due: Array) -> Array:
        """Where `is_due`, drop the paths that had parted from the best one by the last settling.

        That is put off while such a path leads with a partial boost which is still growing.
        """
        xp = library(beams)
        if self._hotwords:
            totals = beams[AM] + beams[BONUS]
            leads = (totals > totals[:1]) & (beams[ANCESTOR] != beams[ANCESTOR, :1])
            boost = xp.amax(self._hotwords.partial_boost(beams[self._states[-1]]) * leads, 0)
            waits = boost > beams[WAITED_FOR, 0]
            beams[WAITED_FOR] = xp.where(is_due, boost * waits, beams[WAITED_FOR])
            is_due = is_due & ~waits
        beams = _without(beams, is_due & (beams[ANCESTOR] != beams[ANCESTOR, :1]))
        places = count_to(self._size, like=beams)[:, None]
        beams[ANCESTOR] = xp.where(is_due, places, beams[ANCESTOR])
        return beams

    def final_scores(self, beams: Array) -> np.ndarray:
        """Return (utterances, beam, 3): the total score, the transducer's and the n-gram's."""
        xp = library(beams)
        totals, lm_scores = beams[AM], xp.zeros_like(beams[AM])
        for scorer, fields in zip(self._scorers, self._states, strict=True):
            bonus, lm_score = scorer.finish(beams[fields])
            totals, lm_scores = totals + bonus, lm_scores + lm_score
        return place(xp.stack([totals, beams[AM], lm_scores]), None).T


def _rule_out(scores: Array, cells: Array) -> None:
    """Make the scores at these flat indexes IMPOSSIBLE, in place."""
    if library(scores) is np:
        scores.put(cells, IMPOSSIBLE)
    else:  # Assigning at indexes would copy the number to the GPU, and wait for that.
        scores.view(-1).index_fill_(0, cells.reshape(-1), IMPOSSIBLE)


def _without(beams: Array, is_dropped: Array) -> Array:
    """Empty some places of the beams, in place."""
    xp = library(beams)
    for field, value in ((AM, IMPOSSIBLE), (BONUS, 0), (HASH, NO_HASH), (PARENT_HASH, NO_HASH)):
        beams[field] = xp.where(is_dropped, value, beams[field])
    return beams
