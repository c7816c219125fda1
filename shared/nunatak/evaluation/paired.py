"""A paired significance test of two systems on the same utterances."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nunatak.text.scoring import (
    Scored,
    bootstrap_interval,
    count_speakers,
    speaker_blocks,
    with_speakers,
)

SIGNIFICANCE_LEVEL = 0.05
MIN_BLOCKS = 6  # Five speakers who all favour one system give p = 2 / 2**5, which is above that.
_PERMUTATIONS = 100_000


class PairedTest(NamedTuple):
    """The second system against the first. A difference below zero favours the second."""

    difference: float  # absolute, in percentage points, like `ci95`
    ci95: tuple[float, float]
    p_value: float | None  # None if there are too few speakers or utterances
    better: int  # number of utterances in which the second has fewer errors
    worse: int
    speakers: int | None  # None if they are unknown, so that utterances count as independent.

    @property
    def is_significant(self) -> bool | None:
        return None if self.p_value is None else self.p_value < SIGNIFICANCE_LEVEL

    def __str__(self) -> str:
        change = f"{self.difference:+.2f} points"
        if self.p_value is None:
            lack = f"speakers and the set has {self.speakers}" if self.speakers else "utterances"
            return f"{change}: no verdict, since a test needs {MIN_BLOCKS} {lack}"
        verdict = "significantly better" if self.difference < 0 else "significantly worse"
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        over = f"{self.speakers} speakers" if self.speakers else "utterances, speakers unknown"
        return (
            f"{change} (95% interval {self.ci95[0]:+.2f} to {self.ci95[1]:+.2f} over {over}), "
            f"{p_value}: {verdict if self.is_significant else 'no significant difference'}"
        )


def paired_test(first: Sequence[Scored], second: Sequence[Scored]) -> PairedTest:
    """A two-sided permutation test, in which each speaker's two results swap places at random.

    The speakers are those of `second`, or of `first` if only that knows any.
    """
    if count_speakers(second) is None and count_speakers(first) is not None:
        second = with_speakers(second, {s.id: s.speaker for s in first if s.speaker})
    before = {utterance.id: utterance.errors for utterance in first}
    changes = np.array([utterance.errors - before[utterance.id] for utterance in second])
    by_block = np.bincount(speaker_blocks(second), changes).astype(int)
    low, high = bootstrap_interval(second, changes)
    length = sum(len(utterance.reference) for utterance in second)
    return PairedTest(
        difference=round(float(100 * changes.sum() / max(1, length)), 4),
        ci95=(round(low, 4), round(high, 4)),
        p_value=_p_value(by_block) if len(by_block) >= MIN_BLOCKS else None,
        better=int((changes < 0).sum()),
        worse=int((changes > 0).sum()),
        speakers=count_speakers(second),
    )


def _p_value(changes: np.ndarray) -> float:
    """The fraction of random sign flips whose sum is at least as large as the observed one."""
    rng, totals = np.random.default_rng(0), np.zeros(_PERMUTATIONS, int)
    for size, count in zip(*np.unique(abs(changes), return_counts=True), strict=True):
        totals += size * (2 * rng.binomial(count, 0.5, _PERMUTATIONS) - count)
    as_large = np.count_nonzero(abs(totals) >= abs(changes.sum()))
    return round(float((as_large + 1) / (_PERMUTATIONS + 1)), 5)
