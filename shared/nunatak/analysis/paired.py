"""Tests whether two systems really differ on the same utterances."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nunatak.text.scoring import Scored, resampled_interval

SIGNIFICANCE_LEVEL = 0.05
_SHUFFLES = 100_000


class PairedTest(NamedTuple):
    """The second system against the first. A difference below zero favours the second."""

    difference: float  # This and its interval are in points of error rate.
    ci95: tuple[float, float]
    p_value: float
    better: int  # The second has fewer errors in so many utterances.
    worse: int

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL

    def __str__(self) -> str:
        verdict = "significantly better" if self.difference < 0 else "significantly worse"
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        return (
            f"{self.difference:+.2f} points (95% interval {self.ci95[0]:+.2f} to "
            f"{self.ci95[1]:+.2f}), {p_value}: "
            f"{verdict if self.is_significant else 'no significant difference'}"
        )


def paired_test(first: Sequence[Scored], second: Sequence[Scored]) -> PairedTest:
    """A two-sided permutation test, in which each utterance's two results swap places at random."""
    before = {utterance.id: utterance.errors for utterance in first}
    changes = np.array([utterance.errors - before[utterance.id] for utterance in second])
    lengths = np.array([len(utterance.reference) for utterance in second])
    rng, totals = np.random.default_rng(0), np.zeros(_SHUFFLES, int)
    for size, count in zip(*np.unique(abs(changes), return_counts=True), strict=True):
        totals += size * (2 * rng.binomial(count, 0.5, _SHUFFLES) - count)
    as_large = np.count_nonzero(abs(totals) >= abs(changes.sum()))
    low, high = resampled_interval(changes, lengths)
    return PairedTest(
        difference=round(float(100 * changes.sum() / max(1, lengths.sum())), 4),
        ci95=(round(low, 4), round(high, 4)),
        p_value=round(float((as_large + 1) / (_SHUFFLES + 1)), 5),
        better=int((changes < 0).sum()),
        worse=int((changes > 0).sum()),
    )
