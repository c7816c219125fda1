"""The prefixes that each utterance has in its beam, and how one frame extends them.

Utterances are the last axis of every array, so that the innermost loops are long ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nunatak.decoding.ctc.candidates import FrameCandidates
from nunatak.decoding.labels import (
    EMPTY_HASH,
    NO_HASH,
    NO_LABEL,
    best_options,
    count_to,
    longer_hash,
    split_labels,
)
from nunatak.decoding.lm.fixed_point import IMPOSSIBLE, Array, Device, library, log_add, place
from nunatak.decoding.lm.scorers import Scorer


@dataclass(slots=True)
class Prefixes:
    """The beams of a batch, as arrays of (beam, utterances) with the best prefix first.

    An empty place scores IMPOSSIBLE. A prefix is a sequence of labels; see `decoding/labels.py`.
    """

    am: Array  # The CTC score over all alignments.
    am_blank: Array  # The same over those that end in a blank.
    am_token: Array  # The same over those that end in the last token.
    bonus: Array  # The sum of the scorers' scores.
    last_label: Array
    hash: Array
    parent_hash: Array  # The hash of the prefix without its last label.
    states: list[Array]  # (fields, beam, utterances) for each scorer

    @classmethod
    def start(
        cls, beam_size: int, utterances: int, scorers: Sequence[Scorer], device: Device
    ) -> "Prefixes":
        def column(first: int, others: int) -> Array:
            values = np.full((beam_size, utterances), others)
            values[0] = first
            return place(values, device)

        return cls(
            am=column(0, IMPOSSIBLE),
            am_blank=column(0, IMPOSSIBLE),
            am_token=column(IMPOSSIBLE, IMPOSSIBLE),
            bonus=column(0, 0),
            last_label=column(NO_LABEL, NO_LABEL),
            hash=column(EMPTY_HASH, NO_HASH),
            parent_hash=column(NO_HASH, NO_HASH),
            states=[
                place(np.array(s.start)[:, None, None], device) + column(0, 0) for s in scorers
            ],
        )

    def select(self, utterances: slice) -> "Prefixes":
        return Prefixes(
            self.am[:, utterances],
            self.am_blank[:, utterances],
            self.am_token[:, utterances],
            self.bonus[:, utterances],
            self.last_label[:, utterances],
            self.hash[:, utterances],
            self.parent_hash[:, utterances],
            [state[..., utterances] for state in self.states],
        )


def extend(
    old: Prefixes, step: FrameCandidates, scorers: Sequence[Scorer]
) -> tuple[Prefixes, Array, Array]:
    """The beam after one more frame, with each prefix's old place and its new token or a blank.

    An option is an old prefix and a candidate, where candidate 0 leaves the prefix as it is.
    Nothing here reads a value back from the device.
    """
    xp = library(old.am)
    beam_size, count = old.am.shape
    numbers = count_to(max(count, len(step.labels) * beam_size), like=old.am)
    utterances = numbers[:count]

    am, am_blank, am_token = _ctc_scores(old, step, numbers)  # am: (candidates, beam, utterances)
    bonus = xp.zeros_like(am)
    bonus[0] = old.bonus
    for scorer, state in zip(scorers, old.states, strict=True):
        bonus[1:] += scorer.peek(state, *split_labels(step.labels[1:], step.has_breaks))
    options, is_empty = best_options((am + bonus).reshape(-1, count), beam_size, numbers)

    candidates = options // beam_size
    parents = options - candidates * beam_size
    cells, parent_cells = options * count + utterances, parents * count + utterances
    labels = step.labels.take(candidates * count + utterances)
    tokens, breaks = split_labels(labels, step.has_breaks)
    is_new = candidates > 0
    states = []
    for scorer, state in zip(scorers, old.states, strict=True):
        state = state.reshape(len(state), -1)
        state = state.take(parent_cells, axis=1) if xp is np else state[:, parent_cells]
        states.append(xp.where(is_new, scorer.advance(state, tokens, breaks), state))

    am = xp.where(is_empty, IMPOSSIBLE, am.take(cells))
    is_kept = ~(is_new | is_empty)
    old_hash = old.hash.take(parent_cells)
    new_hash = longer_hash(old_hash, labels)
    last_label = xp.where(is_new, labels, old.last_label.take(parent_cells))
    new = Prefixes(
        am=am,
        am_blank=xp.where(is_kept, am_blank.take(parent_cells), IMPOSSIBLE),
        am_token=xp.where(is_kept, am_token.take(parent_cells), am),
        bonus=bonus.take(cells),
        last_label=xp.where(is_empty, NO_LABEL, last_label),
        hash=xp.where(is_empty, NO_HASH, xp.where(is_new, new_hash, old_hash)),
        parent_hash=xp.where(is_new, old_hash, old.parent_hash.take(parent_cells)),
        states=states,
    )
    return new, parents, tokens


def _ctc_scores(old: Prefixes, step: FrameCandidates, numbers: Array) -> tuple[Array, Array, Array]:
    """Every option's CTC score, and the old prefixes' scores ending in a blank and in a token."""
    xp = library(old.am)
    beam_size, count = old.am.shape
    am_blank = xp.where(step.follows_blank, old.am, old.am_blank)
    needs_blank = (old.last_label >> 1) == (step.labels >> 1)  # A repeat needs a blank between.
    am = xp.where(needs_blank, am_blank, old.am) + step.scores

    # Where nothing matches, these are 0: the blank, whose row of `am` is still IMPOSSIBLE.
    repeats = xp.amax((old.last_label == step.labels) * numbers[: len(am), None, None], 0)
    repeat_scores = step.scores.take(repeats * count + numbers[:count])
    am_token = xp.where(step.follows_blank, IMPOSSIBLE, old.am_token + repeat_scores)

    # An extension may equal a prefix that is already in the beam: move its score over there.
    parents = xp.amax(
        (old.hash[:, None] == old.parent_hash) * (numbers[:beam_size, None, None] + 1), 0
    )
    twins = (repeats * beam_size + parents - 1) * (parents > 0) * count + numbers[:count]
    am_token = log_add(am_token, am.take(twins))
    shape, am = am.shape, am.reshape(-1)
    am[twins] = IMPOSSIBLE
    am = am.reshape(shape)

    am_blank = old.am + step.blank_scores
    am[0] = log_add(am_blank, am_token)
    return am, am_blank, am_token
