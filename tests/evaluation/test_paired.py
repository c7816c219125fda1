"""Intervals and significance, over speakers where they are known."""

import itertools
import random

import pytest
from benchmarks.significance import simulate

from nunatak.evaluation.paired import paired_test
from nunatak.text.scoring import align, confidence_interval, summary, with_speakers


def system(errors, speakers=None):
    scored = [align(str(i), ["A"] * 5, ["A"] * (5 - n)) for i, n in enumerate(errors)]
    return with_speakers(scored, {s.id: f"s{int(s.id) % speakers}" for s in scored if speakers})


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("utterances", "speakers"), [(9, None), (27, 9)])
def test_the_p_value_is_that_of_all_swaps(seed, utterances, speakers):
    rng = random.Random(seed)
    counts = [[rng.randrange(most) for _ in range(utterances)] for most in (3, 3 + seed % 3)]
    changes = [sum(counts[1][n::9]) - sum(counts[0][n::9]) for n in range(9)]
    sums = [abs(sum(swapped)) for swapped in itertools.product(*[(c, -c) for c in changes])]
    test = paired_test(system(counts[0], speakers), system(counts[1])[::-1])
    exact = sum(total >= abs(sum(changes)) for total in sums) / len(sums)
    assert test.p_value == pytest.approx(exact, abs=0.01) and test.speakers == speakers
    assert test.difference == pytest.approx(20 * sum(changes) / utterances, abs=1e-3)
    assert test.ci95[0] <= test.difference <= test.ci95[1]


@pytest.mark.parametrize("speakers", [1, 3, 5, 6])
def test_few_speakers_get_no_verdict(speakers):
    test = paired_test(system([0] * 60, speakers), system([2] * 60, speakers))
    assert test.is_significant is (True if speakers == 6 else None)
    assert ("no verdict" in str(test)) == ("significant" not in str(test)) == (speakers < 6)


def test_equal_systems_are_rarely_significant_and_intervals_hold_the_rate():
    significant, covered = simulate(speakers=8, utterances=60, trials=40, known=True)
    assert significant <= 0.1 and covered >= 0.85


def test_the_interval_spans_the_speakers():
    errors = [0, 1, 2] * 100
    assert confidence_interval(system(errors)) == pytest.approx((18.2, 21.8), abs=0.4)
    assert confidence_interval(system(errors, 1)) == confidence_interval(system(errors))
    result = summary(system(errors, 3), "wer")
    assert result["speakers"] == 3 and result["ci95"][0] == 0 and result["ci95"][1] > 40
