"""What the CTC and RNN-T beam searches share: hypotheses, their merging, pruning and traceback.

A hypothesis is a sequence of labels, and a 64-bit hash stands for it. A label is a token times 2,
plus 1 if the search put a word boundary before it, which it does only where the text does not show
the LM's words. A beam is an array of records, in no order.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nunatak.decoding.beam.jit import compiled, inlined
from nunatak.decoding.beam.scorers import (
    SCORER_FIELDS,
    Record,
    Scorers,
    score_end,
    score_token,
    start_scores,
)

Records = NDArray[np.void]

NONE = -1
HYPOTHESIS = np.dtype(
    [
        ("am", "f8"),  # the acoustic score, summed over the alignments that the beam has kept
        ("am_blank", "f8"),  # CTC: the same over the alignments that end in a blank
        ("am_token", "f8"),  # CTC: the same over those that end in the last token
        ("hash", "i8"),
        ("parent_hash", "i8"),  # of the sequence without its last label
        ("label", "i4"),  # the last one
        ("link", "i4"),  # its last entry in the traceback; see `link`
        ("source", "i4"),  # its place in the previous frame's beam
        ("ancestor", "i4"),  # RNN-T: its path's place in the beam when that was last settled
        ("token_score", "f4"),  # the log-probability of the token that it took in this frame
        *SCORER_FIELDS,
        ("is_longer", "?"),  # It took a token in this frame.
    ],
    align=True,
)
LINK = np.dtype([("previous", "i4"), ("token", "i4"), ("frame", "i4"), ("score", "f4")])
HASH_MULTIPLIER = 0x5851F42D4C957F2D  # It is odd, so no bit is lost when the product wraps.


class Heap(NamedTuple):
    """The best options of a frame so far, as a min-heap of places in a pool of records."""

    scores: NDArray[np.float64]
    places: NDArray[np.int32]


def make_heap(size: int) -> Heap:
    return Heap(np.empty(size), np.empty(size, np.int32))


def make_index(beam_size: int) -> NDArray[np.int32]:
    """An open-addressing hash table for `index_beam`, which stays at most a quarter full."""
    return np.empty(2 << beam_size.bit_length() + 1, np.int32)


@inlined
def log_add(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    if not low > high - 16:  # The sum is then within float32's rounding of the log-probabilities.
        return high
    return high + math.log(np.float32(1) + math.exp(np.float32(low - high)))


@compiled
def start(scorers: Scorers, beam: Records) -> None:
    """Put the empty hypothesis first in a zeroed beam."""
    empty = beam[0]
    empty.am_token, empty.hash, empty.label, empty.link = -math.inf, 1, NONE, NONE
    start_scores(scorers, empty)


@inlined
def extend(scorers: Scorers, old: Record, new: Record, label: int, score: float) -> None:
    """Turn `new`, a copy of `old`, into `old` plus a label. The caller sets the acoustic score."""
    new.parent_hash, new.hash = old.hash, ((old.hash ^ old.hash >> 29) + label) * HASH_MULTIPLIER
    new.label, new.token_score, new.is_longer = label, score, True
    score_token(scorers, old, new, label >> 1, label & 1 == 1)


@inlined
def index_beam(beam: Records, index: NDArray[np.int32]) -> None:
    index[:] = NONE
    for place in range(len(beam)):
        index[_bucket(beam, index, beam[place].hash)] = place


@inlined
def find_parent(beam: Records, index: NDArray[np.int32], child: Record) -> int:
    """The place of the hypothesis whose extension would merge with `child`, or NONE."""
    return index[_bucket(beam, index, child.parent_hash)]


@inlined
def _bucket(beam: Records, index: NDArray[np.int32], wanted: int) -> int:
    bucket = wanted >> 40 & len(index) - 1
    while index[bucket] != NONE and beam[index[bucket]].hash != wanted:
        bucket = bucket + 1 & len(index) - 1
    return bucket


@inlined
def offer(heap: Heap, count: int, place: int, score: float) -> int:
    """Offer an option to a heap that holds `count`. Return the place that loses out, or NONE.

    An option that only ties with the worst of a full heap loses, so the search is deterministic.
    """
    scores, places = heap
    if count < len(scores):  # Most frames never fill the heap, so it is ordered only once full.
        scores[count], places[count] = score, place
        for at in range((count + 1) // 2 - 1 if count + 1 == len(scores) else -1, -1, -1):
            _sift_down(heap, at, places[at], scores[at])
        return NONE
    if not score > scores[0]:
        return place
    loser = places[0]
    _sift_down(heap, 0, place, score)
    return loser


@inlined
def _sift_down(heap: Heap, at: int, place: int, score: float) -> None:
    scores, places = heap
    while 2 * at + 1 < len(scores):
        child = 2 * at + 1
        child += child + 1 < len(scores) and scores[child + 1] < scores[child]
        if scores[child] >= score:
            break
        scores[at], places[at], at = scores[child], places[child], child
    scores[at], places[at] = score, place


@inlined
def link(survivor: Record, links: Records, count: int, frame: int) -> int:
    """Add a survivor's new token to the traceback, which has `count` entries. Return its new size.

    A path's first entry points to `-1 - place`, the place in the beam at which the path began.
    """
    if not survivor.is_longer:
        return count
    entry = links[count]
    entry.previous, entry.token, entry.frame = survivor.link, survivor.label >> 1, frame
    entry.score, survivor.link, survivor.is_longer = survivor.token_score, count, False
    return count + 1


@compiled
def trace_back(links: Records, last: int, path: Records) -> tuple[int, int]:
    """Fill the end of `path`. Return where its entries start, and the place at which it began."""
    first = len(path)
    while last >= 0:
        first -= 1
        path[first] = links[last]
        last = links[last].previous
    return first, -1 - last


@compiled
def finish(scorers: Scorers, beam: Records) -> None:
    """Score each hypothesis as a whole utterance, in place."""
    for place in range(len(beam)):
        score_end(scorers, beam[place])
