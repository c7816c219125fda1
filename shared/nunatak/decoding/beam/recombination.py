"""Hypothesis recombination in the CTC search.

Prefixes that end in the same label and the same state of every scorer gain the same from any
continuation. Only the best of them can win, so the others leave the beam. They are kept as losers,
from which `lattice.py` makes the n-best list.
"""

import numpy as np
from numpy.typing import NDArray

from nunatak.decoding.beam.hypotheses import (
    HASH_MULTIPLIER,
    NONE,
    Records,
    find_parent,
    index_beam,
)
from nunatak.decoding.beam.jit import inlined
from nunatak.decoding.beam.scorers import Record, state_of

LOSER = np.dtype(
    [
        ("link", "i4"),  # its last entry in the traceback
        ("winner", "i4"),  # that of the prefix which beat it
        ("frame", "i4"),
        ("total_gap", "f4"),  # how far its scores lie below the winner's
        ("am_gap", "f4"),
        ("lm_gap", "f4"),
    ]
)


@inlined
def find_winners(beam: Records, index: NDArray[np.int32], winners: NDArray[np.int32]) -> None:
    """For each place in the beam, find that of the prefix which beats it, or NONE."""
    index[:] = NONE  # by state. Of two states in one bucket, the worse waits for a later call.
    for place in range(len(beam)):
        own, bucket = beam[place], _bucket(beam[place], index)
        best = index[bucket]
        if best == NONE or own.am + own.bonus > beam[best].am + beam[best].bonus:
            index[bucket] = place
    for place in range(len(beam)):
        own, best = beam[place], index[_bucket(beam[place], index)]
        winners[place] = best if best != place and _beats(beam[best], own) else NONE
    if len(beam) == len(winners):  # A full beam loses more by pruning than by the case below.
        return
    index_beam(beam, index)
    for place in range(len(beam)):  # A parent's alignments may yet add to its child's score.
        parent = find_parent(beam, index, beam[place])
        if parent != NONE:
            winners[place] = winners[parent] = NONE


@inlined
def drop_losers(beam: Records, winners: NDArray[np.int32], losers: Records, frame: int) -> int:
    """Move the beaten prefixes from the beam to the start of `losers`. Return their number."""
    count = 0
    for place in range(len(beam)):
        if winners[place] != NONE:
            own, best, loser = beam[place], beam[winners[place]], losers[count]
            loser.link, loser.winner, loser.frame = own.link, best.link, frame
            loser.am_gap, loser.lm_gap = best.am - own.am, best.lm_score - own.lm_score
            loser.total_gap, count = loser.am_gap + best.bonus - own.bonus, count + 1
    size = 0
    for place in range(len(beam)):
        if winners[place] == NONE:
            beam[size], size = beam[place], size + 1
    return count


@inlined
def _bucket(prefix: Record, index: NDArray[np.int32]) -> int:
    key = ((prefix.lm_state << 20 ^ prefix.word_node) << 12 ^ prefix.label) * HASH_MULTIPLIER
    return key >> 40 & len(index) - 1


@inlined
def _beats(best: Record, other: Record) -> bool:
    lead = best.bonus - other.bonus
    return (
        best.label == other.label
        and state_of(best) == state_of(other)
        and best.am_blank + lead >= other.am_blank
        and best.am_token + lead >= other.am_token
    )
