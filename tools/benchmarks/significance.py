#!/usr/bin/env python3
"""Simulate two equally good systems, to calibrate the paired test and the WER confidence interval.

Each speaker has an error rate of their own, around 15 %, and each system's rate on that speaker
varies by a further 15 % of it. The test should call 5 % of the trials significant or fewer, and
the interval should cover the true rate in 95 %.
"""

import argparse
from dataclasses import replace

import numpy as np

from nunatak.evaluation.paired import paired_test
from nunatak.text.scoring import Scored, align, confidence_interval

RATE, WORDS = 0.15, 12
_WITH_ERRORS = [align("", ["A"] * WORDS, ["A"] * (WORDS - n)) for n in range(WORDS + 1)]


def equal_systems(rng: np.random.Generator, speakers: int, utterances: int) -> list[list[Scored]]:
    """Two systems' results, with `utterances` per speaker."""
    rates = RATE * rng.gamma(10, 1 / 10, speakers) * rng.normal(1, 0.15, (2, speakers))
    errors = rng.binomial(WORDS, rates.repeat(utterances, axis=1).clip(0, 1))
    return [
        [
            replace(_WITH_ERRORS[count], id=str(row), speaker=str(row // utterances))
            for row, count in enumerate(system)
        ]
        for system in errors
    ]


def simulate(speakers: int, utterances: int, trials: int, known: bool) -> tuple[float, float]:
    """Return the false-positive rate of the test, and the coverage of the interval."""
    rng, significant, covered = np.random.default_rng(0), 0, 0
    for _ in range(trials):
        systems = equal_systems(rng, speakers, utterances)
        if not known:
            systems = [[replace(row, speaker=None) for row in system] for system in systems]
        significant += bool(paired_test(*systems).is_significant)
        low, high = confidence_interval(systems[0])
        covered += low <= 100 * RATE <= high
    return significant / trials, covered / trials


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speakers", type=int, nargs="+", default=[2, 3, 6, 10, 40])
    parser.add_argument("--utterances", type=int, default=200, help="utterances per speaker")
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--unknown", action="store_true", help="ignore the speaker labels")
    flags = parser.parse_args()
    print("speakers  significant  interval holds the rate")
    for count in flags.speakers:
        shares = simulate(count, flags.utterances, flags.trials, not flags.unknown)
        print("{:8}  {:11.1%}  {:23.1%}".format(count, *shares), flush=True)
