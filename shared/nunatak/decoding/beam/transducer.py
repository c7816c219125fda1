"""One frame of the RNN-T beam search, for a batch of utterances or streams.

RNN-T skips a word cheaply. So hypotheses that stall within a hotword, and keep its partial boost,
would crowd out the one that goes on with the words that were spoken. The beam is therefore ranked
without partial boosts, and has as many extra places that are ranked with them.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nunatak.decoding.beam.hypotheses import (
    HYPOTHESIS,
    NONE,
    Heap,
    Records,
    extend,
    find_parent,
    index_beam,
    link,
    log_add,
    make_index,
    offer,
    start,
)
from nunatak.decoding.beam.jit import compiled, inlined
from nunatak.decoding.beam.scorers import Record, Scorers
from nunatak.decoding.lm.hotwords import DEFAULT_BOOST

# A hotword's token may lie at most this many boosts below the frame's best output. Otherwise the
# boost of a phrase's spoken words would pay for the rest, in place of the words that follow them.
HOTWORD_REACH = 3.0
_COUNTERS = np.dtype(
    [
        ("size", "i4"),  # hypotheses in the beam
        ("links", "i4"),  # entries in the traceback
        ("frames", "i4"),  # frames searched
        ("waited_for", "f4"),  # the partial boost for which the last settling was put off, or 0
    ]
)


class Beams(NamedTuple):
    """The state of each utterance's search. Its best hypothesis comes first."""

    hypotheses: Records  # (utterances, places)
    contexts: NDArray[np.int64]  # (utterances, places, context size): the predictor's input
    counters: Records  # (utterances,)


class Candidates(NamedTuple):
    """The joiner's output for each hypothesis, pruned to its best tokens, best first."""

    blanks: NDArray[np.float32]  # (utterances, places)
    scores: NDArray[np.float32]  # (utterances, places, tokens per frame)
    tokens: NDArray[np.int64]


class Memory(NamedTuple):
    pool: Records  # (places + 1,): the next beam, and the option that is being scored
    contexts: NDArray[np.int64]  # (places, context size)
    places: NDArray[np.int32]  # (places,): both heaps' places, one after the other
    plain: Heap
    extra: Heap
    by_hash: NDArray[np.int32]
    merged: NDArray[np.bool_]  # (places, 2 * tokens per frame): extensions that have been offered
    hotword_reach: float


def make_memory(beam_size: int, places: int, context_size: int, tokens_per_frame: int) -> Memory:
    scores, ranked = np.empty(places), np.empty(places, np.int32)
    return Memory(
        pool=np.empty(places + 1, HYPOTHESIS),
        contexts=np.empty((places, context_size), np.int64),
        places=ranked,
        plain=Heap(scores[:beam_size], ranked[:beam_size]),
        extra=Heap(scores[beam_size:], ranked[beam_size:]),
        by_hash=make_index(places),
        merged=np.empty((places, 2 * tokens_per_frame), bool),
        hotword_reach=float(HOTWORD_REACH),
    )


def start_beam(scorers: Scorers, places: int, context: list[int]) -> tuple[np.ndarray, ...]:
    """One row of `Beams`, which holds the empty hypothesis."""
    hypotheses, counters = np.zeros(places, HYPOTHESIS), np.zeros((), _COUNTERS)
    counters["size"] = 1
    start(scorers, hypotheses)
    return hypotheses, np.tile(context, (places, 1)), counters


@compiled
def step(
    scorers: Scorers,
    beams: Beams,
    links: Records,
    candidates: Candidates,
    rows: NDArray[np.intp],
    settling_frames: int,
    memory: Memory,
) -> None:
    """Advance these rows by a frame, and settle them every `settling_frames`, unless that is 0."""
    for row in rows:
        counters, beam, contexts = beams.counters[row], beams.hypotheses[row], beams.contexts[row]
        size = _select(scorers, beam[: counters.size], candidates, row, memory)
        _put_best_first(memory, size)
        counters.frames += 1
        if settling_frames and counters.frames % settling_frames == 0:
            size = _settle(scorers, counters, memory, size)
        for place in range(size):
            beam[place] = memory.pool[memory.places[place]]
            new, context = beam[place], memory.contexts[place]
            for i in range(len(context) - new.is_longer):
                context[i] = contexts[new.source, i + new.is_longer]
            if new.is_longer:
                context[-1] = new.label >> 1
            counters.links = link(new, links[row], counters.links, counters.frames - 1)
        for place in range(size):
            for i in range(contexts.shape[1]):
                contexts[place, i] = memory.contexts[place, i]
        counters.size = size


@inlined
def _select(
    scorers: Scorers, beam: Records, candidates: Candidates, row: int, memory: Memory
) -> int:
    """Fill the heaps with the best of each hypothesis's blank and tokens. Return their number."""
    blanks, scores, tokens = candidates.blanks[row], candidates.scores[row], candidates.tokens[row]
    index_beam(beam, memory.by_hash)
    memory.merged[:] = False
    for place in range(len(beam)):
        memory.pool[place] = beam[place]
        old, new = beam[place], memory.pool[place]
        new.source, new.am = place, old.am + blanks[place]
        source = find_parent(beam, memory.by_hash, old)
        for candidate in range(0 if source == NONE else tokens.shape[1]):
            if tokens[source, candidate] != old.label >> 1:
                continue
            memory.merged[source, 2 * candidate + (old.label & 1)] = True
            parent, score = beam[source], scores[source, candidate]
            if _is_far(scorers, old, max(scores[source, 0], blanks[source]) - score, memory):
                continue
            if parent.am + score > new.am:  # The likelier path gives the tokens their times.
                new.source, new.link, new.ancestor = source, parent.link, parent.ancestor
                new.token_score, new.is_longer = score, True
            new.am = log_add(new.am, parent.am + score)
        _offer(scorers, memory, place, place)
    size = spare = len(beam)
    for choice in range(0, 2 * tokens.shape[1], 1 if scorers.lm.lexicon.needs_breaks else 2):
        for place in range(len(beam)):
            if memory.merged[place, choice]:
                continue
            memory.pool[spare] = beam[place]
            old, new, score = beam[place], memory.pool[spare], scores[place, choice >> 1]
            extend(scorers, old, new, 2 * tokens[place, choice >> 1] + (choice & 1), score)
            new.source, new.am = place, old.am + score
            gap = max(scores[place, 0], blanks[place]) - score
            if new.bonus > -math.inf and not _is_far(scorers, new, gap, memory):
                spare = _offer(scorers, memory, size, spare)
                if spare == NONE:
                    size = spare = size + 1
    return size


@inlined
def _is_far(scorers: Scorers, longer: Record, gap: float, memory: Memory) -> bool:
    """True if its last token is a hotword's, and lay too far below the frame's best output."""
    boost = scorers.hotwords.states[longer.hotword_state].boost
    return boost > 0 and gap > memory.hotword_reach * max(boost, DEFAULT_BOOST)


@inlined
def _partial_boost(scorers: Scorers, hypothesis: Record) -> float:
    return scorers.hotwords.states[hypothesis.hotword_state].partial_boost


@inlined
def _offer(scorers: Scorers, memory: Memory, size: int, place: int) -> int:
    """What loses among the plain places is offered to the extra ones. Return what loses there."""
    new, plain_size = memory.pool[place], len(memory.plain.scores)
    earned = new.am + new.bonus - _partial_boost(scorers, new)
    loser = offer(memory.plain, min(size, plain_size), place, earned)
    if loser == NONE or not len(memory.extra.scores):
        return loser
    new = memory.pool[loser]
    return offer(memory.extra, size - plain_size, loser, new.am + new.bonus)


@inlined
def _put_best_first(memory: Memory, size: int) -> None:
    best, places = 0, memory.places
    for at in range(min(size, len(memory.plain.scores))):
        best = at if memory.plain.scores[at] > memory.plain.scores[best] else best
    places[0], places[best] = places[best], places[0]


@inlined
def _settle(scorers: Scorers, counters: Record, memory: Memory, size: int) -> int:
    """Drop the paths that had parted from the best one by the last settling. Return what is left.

    That is put off while such a path leads with a partial boost which is still growing.
    """
    best, boost = memory.pool[memory.places[0]], 0.0
    ancestor = best.ancestor
    for place in memory.places[:size]:
        other = memory.pool[place]
        if other.ancestor != ancestor and other.am + other.bonus > best.am + best.bonus:
            boost = max(boost, _partial_boost(scorers, other))
    if boost > counters.waited_for:
        counters.waited_for = boost
        return size
    counters.waited_for, kept = 0.0, 0
    for place in memory.places[:size]:
        if memory.pool[place].ancestor == ancestor:
            memory.pool[place].ancestor, memory.places[kept] = kept, place
            kept += 1
    return kept
