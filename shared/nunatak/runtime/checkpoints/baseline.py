"""The baseline of a fine-tuning run: its starting model, validated before the first step.

Its line in metrics.jsonl has epoch 0. It is the best checkpoint until a trained one beats it.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nunatak.files import read_records

Record = Mapping[str, Any]  # a line of metrics.jsonl


def is_baseline(state: Mapping[str, Any]) -> bool:
    """Whether a checkpoint holds a run's starting model. Training never resumes from it."""
    return bool(state.get("is_baseline"))


def score_of(record: Record, metric: str, prefix: str = "valid") -> tuple[float, float]:
    """The error rate, and the loss to break ties. A figure that is missing is infinite."""
    error, loss = (record.get(f"{prefix}_{name}") for name in (metric, "loss"))
    return math.inf if error is None else error, math.inf if loss is None else loss


class Outcome(NamedTuple):
    """The starting model's score on dev, and that of the best validation after it."""

    metric: str
    before: tuple[float, float]
    after: tuple[float, float]  # infinite if there has been none
    step: int  # of `after`

    @property
    def has_improved(self) -> bool:
        return self.after < self.before

    def __str__(self) -> str:
        metric, before, after = self.metric.upper(), self.before[0], self.after[0]
        if self.has_improved:
            return (
                f"Dev {metric} is {before:.2f}% before fine-tuning, and {after:.2f}% after, at "
                f"step {self.step}."
            )
        rival = "No trained model has been validated yet"
        if after < math.inf:
            rival = f"Fine-tuning's best is {after:.2f}%, at step {self.step}"
        return f"The starting model stays the best, with a dev {metric} of {before:.2f}%. {rival}."


def read_outcome(exp_dir: Path) -> Outcome | None:
    """Before and after for the run in `exp_dir`, or None if it has no baseline."""
    first, *later = read_records(exp_dir / "metrics.jsonl") or [{}]
    metric = next((name for name in ("wer", "cer") if first.get(f"valid_{name}") is not None), "")
    if first.get("epoch") != 0 or not metric:
        return None
    scores = (
        (score_of(record, metric, prefix), record["step"])
        for record in later
        for prefix in ("valid", "valid_averaged")
    )
    after, step = min(scores, default=((math.inf, math.inf), 0))
    return Outcome(metric=metric, before=score_of(first, metric), after=after, step=step)
