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
from nunatak.decoding.beam.jit import compiled, inlined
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
    tokens: NDArray[np.int32]  # (tokens per frame,): the frame's candidates, best first
    scores: NDArray[np.float32]
    merged_in: NDArray[np.int32]  # (beam size, 2 * tokens per frame): see `_keep_prefixes`


class Pruning(NamedTuple):
    beam_size: int
    tokens_per_frame: int
    token_beam: float  # nats


# The next frame, the sizes of the beam and of the traceback, and the score of the skipped blanks.
_Position = tuple[int, int, int, float]
_START: _Position = 0, 1, 0, 0.0


def search(emissions: Emissions, scorers: Scorers, pruning: Pruning) -> tuple[Records, Records]:
    """Return the final beam, scored as whole utterances, and its traceback."""
    memory = _start(emissions, scorers, pruning, np.zeros(pruning.beam_size, HYPOTHESIS))
    end = _search(emissions, scorers, memory, pruning.token_beam, *_START)
    return _finish(scorers, memory, end)


def search_together(
    utterances: Sequence[Emissions],
    scorers: Scorers,
    pruning: Pruning,
    read: Callable[[Records, NDArray[np.int64]], None],
) -> list[tuple[Records, Records]]:
    """`search` with a neural LM. Each utterance runs until it has a token for that to `read`."""
    beams = np.zeros((len(utterances), pruning.beam_size), HYPOTHESIS)
    rows = zip(utterances, beams, strict=True)
    memories = [_start(emissions, scorers, pruning, beam) for emissions, beam in rows]
    at = [_START] * len(utterances)
    while waiting := [i for i, each in enumerate(utterances) if at[i][0] < len(each.blanks)]:
        for i in waiting:
            at[i] = _search(utterances[i], scorers, memories[i], pruning.token_beam, *at[i])
        read(beams, np.array([size for _, size, _, _ in at]))
    return [_finish(scorers, *each) for each in zip(memories, at, strict=True)]


def _start(emissions: Emissions, scorers: Scorers, pruning: Pruning, beam: Records) -> _Memory:
    beam_size, tokens_per_frame, _ = pruning
    start(scorers, beam)
    return _Memory(
        beam=beam,
        pool=np.empty(beam_size + 1, HYPOTHESIS),
        links=np.empty(len(emissions.blanks) * beam_size, LINK),
        heap=make_heap(beam_size),
        by_hash=make_index(beam_size),
        tokens=np.empty(tokens_per_frame, np.int32),
        scores=np.empty(tokens_per_frame, np.float32),
        merged_in=np.full((beam_size, 2 * tokens_per_frame), NONE, np.int32),
    )


def _finish(scorers: Scorers, memory: _Memory, position: _Position) -> tuple[Records, Records]:
    _, size, _, skipped = position
    beam = memory.beam[:size]
    beam["am"] += skipped
    finish(scorers, beam)
    return beam, memory.links


@compiled
def _search(
    emissions: Emissions,
    scorers: Scorers,
    memory: _Memory,
    token_beam: float,
    first_frame: int,
    size: int,
    link_count: int,
    skipped: float,
) -> _Position:
    """Go on to the last frame, or to the first that gives a neural LM a token to read."""
    follows_blank, links_before = False, link_count
    for frame in range(first_frame, len(emissions.blanks)):
        blank: float = np.float64(emissions.blanks[frame])
        blank = blank if FLOOR < blank < math.inf else FLOOR
        offered = _candidates(emissions, frame, blank, token_beam, memory)
        if not offered:  # Only a blank is left, which moves every prefix alike.
            skipped, follows_blank = skipped + blank, True
            continue
        beam = memory.beam[:size]
        if follows_blank:
            for place in range(size):
                beam[place].am_blank, beam[place].am_token = beam[place].am, -math.inf
        _keep_prefixes(beam, memory, frame, offered, blank)
        size, follows_blank = _extend_prefixes(scorers, beam, memory, frame, offered), False
        for place in range(size):
            memory.beam[place] = memory.pool[memory.heap.places[place]]
            link_count = link(memory.beam[place], memory.links, link_count, frame)
        if len(scorers.neural) and link_count > links_before:
            return frame + 1, size, link_count, skipped
    return len(emissions.blanks), size, link_count, skipped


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
def _keep_prefixes(beam: Records, memory: _Memory, frame: int, offered: int, blank: float) -> None:
    """Offer each prefix as it is: after a blank, after a repeat, or as its parent's extension.

    Such an extension is marked with the frame in `merged_in`, so that it is not offered again.
    """
    index_beam(beam, memory.by_hash)
    for place in range(len(beam)):
        memory.pool[place] = beam[place]
        old, new = beam[place], memory.pool[place]
        new.am_blank, new.am_token = old.am + blank, -math.inf
        for candidate in range(offered):
            if memory.tokens[candidate] != old.label >> 1:
                continue
            new.am_token = old.am_token
            source = find_parent(beam, memory.by_hash, old)
            if source != NONE:
                parent = beam[source]
                is_repeat = parent.label >> 1 == old.label >> 1
                new.am_token = log_add(old.am_token, parent.am_blank if is_repeat else parent.am)
                memory.merged_in[source, 2 * candidate + (old.label & 1)] = frame
            new.am_token += memory.scores[candidate]
        new.am = log_add(new.am_blank, new.am_token)
        offer(memory.heap, place, place, new.am + new.bonus)


@inlined
def _extend_prefixes(
    scorers: Scorers, beam: Records, memory: _Memory, frame: int, offered: int
) -> int:
    """Offer each prefix with each candidate after it. Return the size of the new beam."""
    size = spare = len(beam)
    for choice in range(0, 2 * offered, 1 if scorers.lm.lexicon.needs_breaks else 2):
        token, score = memory.tokens[choice >> 1], memory.scores[choice >> 1]
        for place in range(len(beam) - 1, -1, -1):  # A heap's best lie near its end.
            if memory.merged_in[place, choice] == frame:
                continue
            old, new = beam[place], memory.pool[spare]
            # A token can follow itself only after a blank.
            am = (old.am_blank if token == old.label >> 1 else old.am) + score
            is_full = size == len(memory.beam)
            if is_full and am + bonus_ceiling(scorers, old, token) < memory.heap.scores[0]:
                continue
            memory.pool[spare] = old
            extend(scorers, old, new, 2 * token + (choice & 1), score)
            new.am, new.am_blank, new.am_token = am, -math.inf, am
            if am + new.bonus > -math.inf:
                spare = offer(memory.heap, size, spare, am + new.bonus)
                if spare == NONE:
                    size = spare = size + 1
    return size
