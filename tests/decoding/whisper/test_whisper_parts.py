"""Properties of Whisper's padding, segments, loop guard and time warping."""

import itertools

import numpy as np
import pytest
import torch

from nunatak.decoding.whisper.segments import cut_at_pauses, halves
from nunatak.decoding.whisper.times import warp
from nunatak.models.whisper.padding import FRAMES, STAND_INS, padded_lengths, spans
from nunatak.models.whisper.search import without_loops


def test_speech_and_stand_ins_cover_each_position_of_30_seconds_once():
    lengths = torch.arange(1, FRAMES + 1)
    first, counts = spans(padded_lengths(lengths, STAND_INS), FRAMES)
    assert (counts.sum(dim=1) == FRAMES).all()
    assert torch.equal(first[:, 1:], counts.cumsum(dim=1)[:, :-1])
    assert (counts[torch.arange(FRAMES) < lengths[:, None]] == 1).all()


@pytest.mark.parametrize("seed", range(20))
def test_segments_cover_the_recording_and_end_in_pauses(seed):
    rng = np.random.default_rng(seed)
    energy, limit = rng.normal(0, 1, rng.integers(1, 20000)), int(rng.integers(500, 3001))
    is_pause = np.arange(len(energy)) % 100 < 30
    energy[is_pause] -= 15
    segments = cut_at_pauses(energy, limit)
    assert [frame for each in segments for frame in each] == list(range(len(energy)))
    assert all(min(limit // 4, len(energy)) <= len(each) <= limit for each in segments)
    assert all(is_pause[each.start] for each in segments)
    if len(segments[-1]) >= 300:
        first, second = halves(energy, segments[-1])
        assert [*first, *second] == [*segments[-1]] and is_pause[second.start]


@pytest.mark.parametrize("seed", range(20))
def test_warping_finds_the_best_division(seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(rng.integers(1, 5), rng.integers(1, 8)))
    tokens, frames = scores.shape

    def total(edges):
        return sum(row[a:b].sum() for row, a, b in zip(scores, edges, edges[1:], strict=False))

    if frames >= tokens:
        inner = itertools.combinations(range(1, frames), tokens - 1)
    else:
        inner = itertools.combinations_with_replacement(range(frames + 1), tokens - 1)
    edges = warp(scores)
    assert (edges[0], edges[-1], len(edges)) == (0, frames, tokens + 1)
    assert total(edges) == pytest.approx(max(total([0, *each, frames]) for each in inner))


def test_a_loop_is_cut_to_one_round_and_a_short_repeat_stays():
    assert without_loops([1, *[2, 3, 4] * 9, 5]) == [1, 2, 3, 4, 5]
    assert without_loops([7] * 40 + [8, 9] * 20) == [7, 8, 9]
    for kept in ([1, 2] * 7, [*range(20)] * 2, []):
        assert without_loops(kept) == kept
