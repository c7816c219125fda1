"""H: turns a graph over tokens into one over CTC frames, with no epsilon on its input.

Composing with the usual CTC topology and removing epsilons copies a state's arcs for each token
that can precede it, which is quadratic in the vocabulary. Here the *last* frame of a token moves
to the state that follows it, and to each state that that one backs off to. The kinds of state:

    start     the arcs of LG's start and of all that it backs off to
    rest      one for each state of LG: its arcs, and a loop on blank
    inside    (state of LG, token): a token has begun, and another frame of it must follow
    guard     (state of LG, token): a rest state less its arc on the token that has just ended,
              since a token can follow itself only after a blank
"""

from typing import NamedTuple

import numpy as np

from nunatak.decoding.graph.fst import Array, Fst, find

# Guards are quadratic at one state, the unigram back-off, and only for thousands of tokens. Past
# this many arcs it gets none: a word that is reached by backing off that far may then begin with
# the token that ended the last word, with no blank between.
_MAX_GUARD_ARCS = 1_000_000
_BLANK_LABEL = 1  # token 0, plus 1


class _Moves(NamedTuple):
    """Paths through LG that read no token, in parallel arrays that are ordered by source state."""

    sources: Array
    words: Array
    costs: Array
    targets: Array


def add_ctc_topology(lg: Fst, vocab_size: int) -> Fst:
    """Turn LG into an HLG, whose input labels are token ids plus 1.

    Any input label of `lg` that is not a token, such as #0, is treated as an epsilon.
    """
    is_token = (lg.arcs["input"] > 0) & (lg.arcs["input"] < vocab_size)
    sources, arcs = lg.sources[is_token], lg.arcs[is_token]
    degrees = np.bincount(sources, minlength=len(lg.finals))
    is_useful = (degrees > 0) | np.isfinite(lg.finals)
    closure = _epsilon_closure(lg, ~is_token, is_useful)

    insides, inside_of_arc = np.unique(
        _pair(arcs["target"], arcs["input"], vocab_size), return_inverse=True
    )
    inside_states, inside_tokens = np.divmod(insides, vocab_size)
    exit_sources, exit_moves = _join(inside_states, closure.sources)
    exit_states, exit_tokens = closure.targets[exit_moves], inside_tokens[exit_sources]
    exit_words, exit_costs = closure.words[exit_moves], closure.costs[exit_moves]
    exit_pairs = _pair(exit_states, exit_tokens, vocab_size)

    guards = np.intersect1d(exit_pairs, _pair(sources, arcs["input"], vocab_size))
    guard_arcs = np.bincount(guards // vocab_size, minlength=len(degrees)) * degrees
    guards = guards[guard_arcs[guards // vocab_size] <= _MAX_GUARD_ARCS]
    guard_states, guard_tokens = np.divmod(guards, vocab_size)

    first_rest = 1
    first_guard = first_rest + len(lg.finals)
    first_inside = first_guard + len(guards)
    exit_guards = find(guards, exit_pairs)
    exit_targets = np.where(exit_guards < 0, first_rest + exit_states, first_guard + exit_guards)

    # A step is an arc of LG, taken from a rest state, a guard or the start.
    guard_of_copy, copies = _join(guard_states, sources)
    allowed = arcs["input"][copies] != guard_tokens[guard_of_copy]
    opening = np.flatnonzero(closure.sources == lg.start)
    move_of_first, firsts = _join(closure.targets[opening], sources)
    step_arcs = np.concatenate([firsts, np.arange(len(arcs)), copies[allowed]])
    step_sources = np.concatenate(
        [np.zeros_like(firsts), first_rest + sources, first_guard + guard_of_copy[allowed]]
    )
    steps, step_insides = arcs[step_arcs], inside_of_arc[step_arcs]
    steps["cost"][: len(firsts)] += closure.costs[opening[move_of_first]]
    steps["input"] += 1
    brief, brief_exits = _join(step_insides, exit_sources)  # tokens that last one frame

    start_final = (closure.costs[opening] + lg.finals[closure.targets[opening]]).min()
    resting = np.append(0, first_rest + np.flatnonzero(is_useful))
    staying = first_inside + np.arange(len(insides))
    return Fst.from_arcs(
        np.concatenate(
            [[start_final], lg.finals, lg.finals[guard_states], np.full(len(insides), np.inf)]
        ),
        (resting, _BLANK_LABEL, 0, 0.0, resting),
        (first_guard + np.arange(len(guards)), _BLANK_LABEL, 0, 0.0, first_rest + guard_states),
        (step_sources, steps["input"], steps["output"], steps["cost"], first_inside + step_insides),
        (staying, inside_tokens + 1, 0, 0.0, staying),
        (first_inside + exit_sources, exit_tokens + 1, exit_words, exit_costs, exit_targets),
        (
            step_sources[brief],
            steps["input"][brief],
            steps["output"][brief] + exit_words[brief_exits],
            steps["cost"][brief] + exit_costs[brief_exits],
            exit_targets[brief_exits],
        ),
    )


def _epsilon_closure(lg: Fst, is_epsilon: Array, is_useful: Array) -> _Moves:
    """Find every path that reads no token and ends in a useful state, including empty paths.

    A token and the epsilons after it write at most one word, so their labels can be added.
    """
    sources, arcs = lg.sources[is_epsilon], lg.arcs[is_epsilon]
    states = np.arange(len(lg.finals), dtype=np.int32)
    moves = _Moves(states, np.zeros_like(states), np.zeros_like(lg.finals), states)
    found = []
    while len(moves.sources):  # ends, because backing off shortens the history
        found.append([column[is_useful[moves.targets]] for column in moves])
        old, new = _join(moves.targets, sources)
        moves = _Moves(
            moves.sources[old],
            moves.words[old] + arcs["output"][new],
            moves.costs[old] + arcs["cost"][new],
            arcs["target"][new],
        )
    columns = [np.concatenate(column) for column in zip(*found, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    return _Moves(*(column[order] for column in columns))


def _pair(states: Array, tokens: Array, vocab_size: int) -> Array:
    return states.astype(np.int64) * vocab_size + tokens


def _join(keys: Array, sorted_keys: Array) -> tuple[Array, Array]:
    """All (i, j) for which `keys[i] == sorted_keys[j]`, in order. Keys are small integers."""
    sizes = np.bincount(sorted_keys, minlength=keys.max(initial=0) + 1)
    starts, counts = (np.cumsum(sizes) - sizes)[keys], sizes[keys]
    left = np.repeat(np.arange(len(keys), dtype=np.int32), counts)
    right = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(len(left))
    return left, right.astype(np.int32)
