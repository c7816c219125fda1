"""Hypothesis recombination, for a CTC search that wants only the best hypothesis.

Prefixes that end in the same label and the same state of every scorer gain the same from any
continuation. Only the best of them can win, so the others need not take up the beam.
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


@inlined
def recombine(beam: Records, by_state: NDArray[np.int32], by_hash: NDArray[np.int32]) -> int:
    """Move the prefixes that can still win to the front, and return their number."""
    by_state[:] = NONE  # Of two states in one bucket, the worse merely waits for a later call.
    for place in range(len(beam)):
        own, bucket = beam[place], _bucket(beam[place], by_state)
        best = by_state[bucket]
        if best == NONE or own.am + own.bonus > beam[best].am + beam[best].bonus:
            by_state[bucket] = place
    for place in range(len(beam)):
        best = by_state[_bucket(beam[place], by_state)]
        beam[place].is_beaten = best != place and _beats(beam[best], beam[place])
    index_beam(beam, by_hash)
    for place in range(len(beam)):  # A parent's alignments may yet add to its child's score.
        parent = find_parent(beam, by_hash, beam[place])
        if parent != NONE:
            beam[place].is_beaten = beam[parent].is_beaten = False
    size = 0
    for place in range(len(beam)):
        if not beam[place].is_beaten:
            beam[size], size = beam[place], size + 1
    return size


@inlined
def _bucket(prefix: Record, by_state: NDArray[np.int32]) -> int:
    key = ((prefix.lm_state << 20 ^ prefix.word_node) << 12 ^ prefix.label) * HASH_MULTIPLIER
    return key >> 40 & len(by_state) - 1


@inlined
def _beats(best: Record, other: Record) -> bool:
    lead = best.bonus - other.bonus
    return (
        best.label == other.label
        and state_of(best) == state_of(other)
        and best.am_blank + lead >= other.am_blank
        and best.am_token + lead >= other.am_token
    )
