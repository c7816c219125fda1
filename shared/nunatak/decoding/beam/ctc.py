"""The CTC prefix beam search over one utterance."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nunatak.decoding.beam import FLOOR
from nunatak.decoding.beam.hypotheses import (
    HYPOTHESIS,
    LINK,
    NONE,
    Heap,
    Records,
    extend,
    find_parent,
    finish,
    index_beam,
    link,
    log_add,
    make_heap,
    make_index,
    offer,
    start,
)
from nunatak.decoding.beam.jit import inlined, parallel
from nunatak.decoding.beam.lattice import Lattice
from nunatak.decoding.beam.recombination import LOSER, drop_losers, find_winners
from nunatak.decoding.beam.scorers import Scorers, bonus_ceiling


class Emissions(NamedTuple):
    """One utterance's log-probabilities: all of them, or the few that a GPU has kept."""

    scores: NDArray[np.float32]  # (frames, columns)
    tokens: NDArray[np.int32]  # (frames or 1, columns): each column's token, or NONE to skip it
    blanks: NDArray[np.float32]  # (frames,)


class _Memory(NamedTuple):
    beam: Records  # (beam size,)
    pool: Records  # (beam size + 1,): the next beam, and the option that is being scored
    links: Records  # (frames * beam size,); pages that are never written cost no memory
    heap: Heap
    by_hash: NDArray[np.int32]
    winners: NDArray[np.int32]  # (beam size,)
    losers: Records  # as many as `links`, since each prefix has an entry there
    tokens: NDArray[np.int32]  # (tokens per frame,): the frame's candidates, best first
    scores: NDArray[np.float32]
    stays: NDArray[np.float64]  # (beam size,): each prefix's CTC score, should it stay as it is
    merged_in: NDArray[np.int32]  # (beam size, 2 * tokens per frame): see `_score_stays`


class _Kept(NamedTuple):
    """The options of a frame so far."""

    size: int  # of the heap
    spare: int  # the pool's free place
    floor: float  # No option under this score can enter the beam.
    score_beam: float


class Pruning(NamedTuple):
    beam_size: int
    tokens_per_frame: int
    token_beam: float  # nats below the frame's best output
    score_beam: float  # nats below the best prefix
    recombination_frames: int  # between recombinations, or 0 for none


# The next frame; the sizes of the beam, the traceback and the losers; the skipped blanks' score.
_Position = tuple[int, int, int, int, float]
_START: _Position = 0, 1, 0, 0, 0.0


def search(emissions: Emissions, scorers: Scorers, pruning: Pruning) -> Lattice:
    memory = _start(emissions, scorers, pruning, np.zeros(pruning.beam_size, HYPOTHESIS))
    end = _search(emissions, scorers, memory, pruning, *_START)
    return _finish(scorers, memory, end)


def search_together(
    utterances: Sequence[Emissions],
    scorers: Scorers,
    pruning: Pruning,
    read: Callable[[Records, NDArray[np.int64]], None],
) -> list[Lattice]:
    """`search` with a neural LM. Each utterance runs until it has a token for that to `read`."""
    beams = np.zeros((len(utterances), pruning.beam_size), HYPOTHESIS)
    rows = zip(utterances, beams, strict=True)
    memories = [_start(emissions, scorers, pruning, beam) for emissions, beam in rows]
    at = [_START] * len(utterances)
    while waiting := [i for i, each in enumerate(utterances) if at[i][0] < len(each.blanks)]:
        for i in waiting:
            at[i] = _search(utterances[i], scorers, memories[i], pruning, *at[i])
        read(beams, np.array([size for _, size, *_ in at]))
    return [_finish(scorers, *each) for each in zip(memories, at, strict=True)]


def _start(emissions: Emissions, scorers: Scorers, pruning: Pruning, beam: Records) -> _Memory:
    beam_size, tokens_per_frame = pruning.beam_size, pruning.tokens_per_frame
    start(scorers, beam)
    return _Memory(
        beam=beam,
        pool=np.empty(beam_size + 1, HYPOTHESIS),
        links=np.empty(len(emissions.blanks) * beam_size, LINK),
        heap=make_heap(beam_size),
        by_hash=make_index(beam_size),
        winners=np.empty(beam_size, np.int32),
        losers=np.empty(len(emissions.blanks) * beam_size, LOSER),
        tokens=np.empty(tokens_per_frame, np.int32),
        scores=np.empty(tokens_per_frame, np.float32),
        stays=np.empty(beam_size),
        merged_in=np.full((beam_size, 2 * tokens_per_frame), NONE, np.int32),
    )


def _finish(scorers: Scorers, memory: _Memory, position: _Position) -> Lattice:
    frames, size, _, loser_count, skipped = position
    beam = memory.beam[:size]
    beam["am"] += skipped
    finish(scorers, beam)
    return Lattice(beam, memory.links, memory.losers[:loser_count], frames)


@parallel
def _search(
    emissions: Emissions,
    scorers: Scorers,
    memory: _Memory,
    pruning: Pruning,
    first_frame: int,
    size: int,
    link_count: int,
    loser_count: int,
    skipped: float,
) -> _Position:
    """Go on to the last frame, or to the first that gives a neural LM a token to read."""
    follows_blank, links_before, recombine_at = False, link_count, first_frame
    for frame in range(first_frame, len(emissions.blanks)):
        if frame == recombine_at and pruning.recombination_frames:
            recombine_at += pruning.recombination_frames
            beam, losers = memory.beam[:size], memory.losers[loser_count:]
            find_winners(beam, memory.by_hash, memory.winners)
            lost = drop_losers(beam, memory.winners, losers, frame)
            size, loser_count = size - lost, loser_count + lost
        blank: float = np.float64(emissions.blanks[frame])
        blank = blank if FLOOR < blank < math.inf else FLOOR
        offered = _candidates(emissions, frame, blank, pruning.token_beam, memory)
        if not offered:  # Only a blank is left, which moves every prefix alike.
            skipped, follows_blank = skipped + blank, True
            continue
        beam = memory.beam[:size]
        if follows_blank:
            for place in range(size):
                beam[place].am_blank, beam[place].am_token = beam[place].am, -math.inf
        best = _score_stays(beam, memory, frame, offered, blank)
        kept = _Kept(0, 0, best - pruning.score_beam, pruning.score_beam)
        for candidate in range(offered):
            kept = _extend(scorers, beam, memory, frame, candidate, kept)
            if candidate == 0:  # The likeliest options go first, since they raise the floor most.
                kept = _stay(beam, memory, blank, kept)
        size, follows_blank = 0, False
        for at in range(kept.size):
            if memory.heap.scores[at] >= kept.floor:
                memory.beam[size] = memory.pool[memory.heap.places[at]]
                link_count = link(memory.beam[size], memory.links, link_count, frame)
                size += 1
        if len(scorers.neural) and link_count > links_before:
            return frame + 1, size, link_count, loser_count, skipped
    return len(emissions.blanks), size, link_count, loser_count, skipped


@inlined
def _candidates(
    emissions: Emissions, frame: int, blank: float, token_beam: float, memory: _Memory
) -> int:
    """Keep the frame's best tokens within `token_beam` of its best output. Return how many."""
    row = emissions.scores[frame]
    row_tokens = emissions.tokens[min(frame, len(emissions.tokens) - 1)]
    scores, tokens, count = memory.scores, memory.tokens, 0
    cutoff = np.float32(blank - token_beam)
    for column in range(len(row)):
        score = row[column]
        if not cutoff <= score < math.inf or row_tokens[column] == NONE:
            continue
        if count == len(scores) and score <= scores[count - 1]:
            continue
        count = min(count + 1, len(scores))
        at = count - 1  # an insertion sort, in which the earlier column wins a tie
        while at and scores[at - 1] < score:
            scores[at], tokens[at], at = scores[at - 1], tokens[at - 1], at - 1
        scores[at], tokens[at] = score, row_tokens[column]
        cutoff = max(cutoff, np.float32(score - token_beam))
    while count and scores[count - 1] < cutoff:
        count -= 1
    return count


@inlined
def _score_stays(beam: Records, memory: _Memory, frame: int, offered: int, blank: float) -> float:
    """Score each prefix as it is: after a blank, after a repeat, or as its parent's extension.

    Such an extension is marked with the frame in `merged_in`, so that it is not offered again.
    Return the best total score.
    """
    best, is_indexed = -math.inf, False
    for place in range(len(beam)):
        old, am_token = beam[place], -math.inf
        for candidate in range(offered):
            if memory.tokens[candidate] != old.label >> 1:
                continue
            if not is_indexed:
                index_beam(beam, memory.by_hash)
            am_token, source, is_indexed = (
                old.am_token,
                find_parent(beam, memory.by_hash, old),
                True,
            )
            if source != NONE:
                parent = beam[source]
                is_repeat = parent.label >> 1 == old.label >> 1
                am_token = log_add(am_token, parent.am_blank if is_repeat else parent.am)
                memory.merged_in[source, 2 * candidate + (old.label & 1)] = frame
            am_token += memory.scores[candidate]
        # No extension reads `am_token`, so it can change in place.
        old.am_token, memory.stays[place] = am_token, log_add(old.am + blank, am_token)
        best = max(best, memory.stays[place] + old.bonus)
    return best


@inlined
def _extend(
    scorers: Scorers, beam: Records, memory: _Memory, frame: int, candidate: int, kept: _Kept
) -> _Kept:
    """Offer each prefix with this candidate after it."""
    token, score = memory.tokens[candidate], memory.scores[candidate]
    for breaks in range(1 + scorers.lm.lexicon.needs_breaks):
        for place in range(len(beam)):
            old, new = beam[place], memory.pool[kept.spare]
            # A token can follow itself only after a blank.
            am = (old.am_blank if token == old.label >> 1 else old.am) + score
            is_merged = memory.merged_in[place, 2 * candidate + breaks] == frame
            if is_merged or am + bonus_ceiling(scorers, old, token) < kept.floor:
                continue
            memory.pool[kept.spare] = old
            extend(scorers, old, new, 2 * token + breaks, score)
            new.am, new.am_blank, new.am_token = am, -math.inf, am
            if am + new.bonus > kept.floor:
                kept = _offer(memory.heap, kept, am + new.bonus)
    return kept


@inlined
def _stay(beam: Records, memory: _Memory, blank: float, kept: _Kept) -> _Kept:
    """Offer each prefix as it is."""
    for place in range(len(beam)):
        old, new = beam[place], memory.pool[kept.spare]
        if memory.stays[place] + old.bonus >= kept.floor:
            memory.pool[kept.spare] = old
            new.am, new.am_blank = memory.stays[place], old.am + blank
            kept = _offer(memory.heap, kept, new.am + new.bonus)
    return kept


@inlined
def _offer(heap: Heap, kept: _Kept, total: float) -> _Kept:
    """Offer the option in the pool's free place."""
    loser = offer(heap, kept.size, kept.spare, total)
    size, spare = (kept.size + 1, kept.size + 1) if loser == NONE else (kept.size, loser)
    floor = max(kept.floor, total - kept.score_beam)
    if size == len(heap.scores):
        floor = max(floor, heap.scores[0])
    return _Kept(size, spare, floor, kept.score_beam)
