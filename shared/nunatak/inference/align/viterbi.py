"""CTC forced alignment that can skip unspoken words and untranscribed speech.

Beside the usual CTC states, each word boundary has a *gap* state, which absorbs any frame and can
jump to any later boundary. Costs are in nats below the greedy path, so the same penalties suit a
strong model and a weak one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nunatak.inference.align.emissions import Emissions

_MAX_FRAME_COST = 8.0  # per-frame cap, against a confidently wrong model
# A passage is matched if its tokens cost less than the sum of these two, on average.
_UNWRITTEN_COST = 1.5  # per greedy token inside a gap
_UNSPOKEN_COST = 1.0  # per transcript token that a gap skips
# Penalty for entering or leaving a gap. Insertions and omissions are mostly whole sentences.
_EDGE_COST_AT_SENTENCE, _EDGE_COST_WITHIN = 1.0, 12.0
_WILDCARD_COST = 1.4  # per greedy token that an OOV word absorbs; a little cheaper than a gap
_BLANK, _WILDCARD, _UNUSED = -1, -2, -3  # the last columns of the cost table


class Path(NamedTuple):
    """The Viterbi alignment of some words. Frames count from the start of the searched range."""

    starts: np.ndarray  # each word's first frame, or -1 if it was skipped
    ends: np.ndarray  # one past its last frame
    costs: np.ndarray  # the cost of its frames and of the adjacent blanks
    in_gap: np.ndarray  # mask of the frames that belong to no word


def _cost_table(emissions: Emissions, frames: range, vocabulary: np.ndarray) -> np.ndarray:
    """(frames, columns), with a column for each token of the sorted `vocabulary`, and 3 more."""
    rows = slice(frames.start, frames.stop)
    tokens, costs = emissions.tokens[rows], emissions.costs[rows].astype(np.float32)
    table = np.repeat(costs[:, -1:] + 1, len(vocabulary) + 3, axis=1)  # The rest are less likely.
    columns = np.where(np.isin(tokens, vocabulary), vocabulary.searchsorted(tokens), _UNUSED)
    np.put_along_axis(table, columns, costs, axis=1)
    table[:, _BLANK] = emissions.blank_costs[rows]
    table[:, _WILDCARD] = _WILDCARD_COST * emissions.onsets(frames)
    # Tie-break, so that the trailing frames of a neighbour's token stay with that neighbour.
    table[:, _WILDCARD] += 0.01 * emissions.is_speech[rows]
    return table.clip(max=_MAX_FRAME_COST)


class _Lattice:
    """The Viterbi cost of each state and gap, before each frame and after the last."""

    def __init__(
        self,
        emissions: Emissions,
        frames: range,
        words: Sequence[Sequence[int]],
        at_sentence: np.ndarray,
    ) -> None:
        flat = np.array([token for word in words for token in word or [_WILDCARD]], int)
        vocabulary = np.unique(flat[flat >= 0])
        # Even states are blanks, and state 2i + 1 is token i. Each word's first is a boundary.
        self.columns = np.full(2 * len(flat) + 1, _BLANK)
        self.columns[1::2] = np.where(flat >= 0, vocabulary.searchsorted(flat), flat)
        self.boundaries = 2 * np.cumsum([0, *(len(word) or 1 for word in words)])
        self.table = _cost_table(emissions, frames, vocabulary)
        self.jump_costs = np.full(len(self.columns), np.inf, np.float32)
        self.jump_costs[2:][self.columns[2:] != self.columns[:-2]] = 0
        self.gap_costs = (_UNWRITTEN_COST * emissions.onsets(frames)).astype(np.float32)
        # Gap costs are stored minus the cumulative skip cost. Skipping is then free, and a running
        # minimum applies it to all boundaries at once.
        skipped = _UNSPOKEN_COST * np.cumsum([0, *map(len, words)])
        edges = np.where(at_sentence, _EDGE_COST_AT_SENTENCE, _EDGE_COST_WITHIN)
        self.entering = (edges - skipped).astype(np.float32)
        self.leaving = (edges + skipped).astype(np.float32)
        # Two columns of padding stand before the first state.
        self.states = np.full((len(frames) + 1, len(self.columns) + 2), np.inf, np.float32)
        self.gaps = np.empty((len(frames) + 1, len(self.boundaries)), np.float32)
        self._fill()

    def _fill(self) -> None:
        states, gaps, places = self.states, self.gaps, self.boundaries + 2
        gaps[0] = self.entering[0]
        states[0, places], states[0, 2] = gaps[0] + self.leaving, 0
        for frame, costs in enumerate(self.table):
            before, now = states[frame], states[frame + 1]
            best = np.minimum(before[2:], before[1:-1])
            np.minimum(best, before[:-2] + self.jump_costs, out=best)
            np.add(best, costs.take(self.columns), out=now[2:])
            at_boundaries = now[places]
            gap = np.minimum(gaps[frame] + self.gap_costs[frame], at_boundaries + self.entering)
            gap = np.minimum.accumulate(gap, out=gaps[frame + 1])
            now[places] = np.minimum(at_boundaries, gap + self.leaving)

    def best_states(self) -> np.ndarray:
        """Trace the best path back, and return the state of each frame, or -1 in a gap."""
        states, gaps, cost = self.states, self.gaps, self.states.item
        boundary_of = {state: word for word, state in enumerate(self.boundaries.tolist())}
        jump_costs, path = self.jump_costs.tolist(), np.full(len(self.table), -1)
        frame, state = len(path), len(self.columns) - 1
        state -= cost(frame, state + 1) < cost(frame, state + 2)
        while frame:
            word = boundary_of.get(state)
            if (
                word is not None
                and states[frame, state + 2] == gaps[frame, word] + self.leaving[word]
            ):
                frame, word = self._entry(frame, word)
                state = int(self.boundaries[word])
                if not frame:
                    break
            frame -= 1
            path[frame] = state
            stay, step = cost(frame, state + 2), cost(frame, state + 1)
            state -= 2 if cost(frame, state) + jump_costs[state] < min(stay, step) else step < stay
        return path

    def _entry(self, frame: int, word: int) -> tuple[int, int]:
        """Follow a gap back to the frame and the boundary at which the path entered it."""
        gaps = self.gaps
        while frame and gaps[frame, word] == gaps[frame - 1, word] + self.gap_costs[frame - 1]:
            frame -= 1
        return frame, int((gaps[frame] == gaps[frame, word]).argmax())


def best_path(
    emissions: Emissions, frames: range, words: Sequence[Sequence[int]], at_sentence: np.ndarray
) -> Path:
    """Align the words, given as tokens. Time and memory grow as frames times tokens.

    `at_sentence` has an entry for each boundary, from before the first word to after the last.
    """
    lattice = _Lattice(emissions, frames, words, at_sentence)
    states = lattice.best_states()
    used = np.flatnonzero(states >= 0)
    own = states[used]  # These never fall, so each word's frames can be looked up.
    low = own.searchsorted(lattice.boundaries[:-1], "right")
    high = own.searchsorted(lattice.boundaries[1:])
    is_spoken, padded = high > low, np.append(used, 0)
    # The blanks at a boundary count for the word after it, or for the one before if a gap follows.
    owners = lattice.boundaries.searchsorted(own, "right") - 1
    owners -= ~np.append(is_spoken, False)[owners]
    costs = lattice.table[used, lattice.columns[own]] * (lattice.columns[own] != _WILDCARD)
    return Path(
        starts=np.where(is_spoken, padded[low], -1),
        ends=np.where(is_spoken, padded[high - 1] + 1, -1),
        costs=np.bincount(owners.clip(0), costs, len(words))[: len(words)],
        in_gap=states < 0,
    )
