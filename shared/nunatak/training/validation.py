"""Validation, split over the ranks so that each item counts once."""

import logging
import math
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from nunatak.data.batching.train_data import TrainData
from nunatak.reporting.media import Picture, Sample, Sound
from nunatak.runtime.ranks.group import Group
from nunatak.tasks.base import Task
from nunatak.training.average import RunningAverage
from nunatak.training.memory_advice import is_out_of_memory
from nunatak.training.progress.monitor import weighted_loss
from nunatak.training.stepper import Stepper

if TYPE_CHECKING:
    from nunatak.training.sharding import Shards

logger = logging.getLogger(__name__)

SAMPLES_SHOWN = 3


class Validation(NamedTuple):
    """The outcome of a validation. All but the samples are the same on every rank."""

    figures: dict[str, float | None]  # named `valid_*`; None where not finite
    samples: dict[str, Sample]
    score: tuple[float, float]  # metric and loss of the better of the plain and averaged weights
    prefers_average: bool = False


class Interrupted(Exception):
    """A rank was asked to stop during validation. All ranks raise this, and can still save."""


class OutOfMemory(Interrupted):
    """A rank ran out of memory in validation."""


def validate(
    task: Task,
    shards: "Shards | None",
    stepper: Stepper,
    data: TrainData,
    average: RunningAverage | None,
    group: Group,
) -> Validation:
    """Score the weights on every validation set, and then their running average on dev."""
    score = partial(_score, task, shards, stepper, data, group)
    plain = score("", "valid")
    for name in data.valid_names[1:]:
        other = score(name, "valid")
        plain.figures.update({f"{key}/{name}": value for key, value in other.figures.items()})
    if average is None or average.count < 2:
        return plain
    with average.applied():
        averaged = score("", "valid_averaged")
    return Validation(
        figures=plain.figures | averaged.figures,
        samples=plain.samples,
        score=min(plain.score, averaged.score),
        prefers_average=averaged.score < plain.score,
    )


def _score(
    task: Task,
    shards: "Shards | None",
    stepper: Stepper,
    data: TrainData,
    group: Group,
    set_name: str,
    prefix: str,
) -> Validation:
    is_first = prefix == "valid"
    batches = data.valid_batches(set_name)
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    samples: dict[str, str] = {}
    previews: dict[str, Picture | Sound] = {}
    items, fits = 0, True
    with stepper.evaluating(shards):
        while not group.stop_requested:
            try:
                with group.watch("validating"):
                    batch = next(batches, None)
                    if batch is None:
                        break
                    for message in batch.unreadable if is_first else ():
                        logger.warning("%s Skipped in validation.", message)
                    result = stepper.evaluate(batch, task)
                    if is_first and group.is_leader and batch.ids and not items:
                        previews = stepper.preview(batch, task)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                fits = False
                break
            sums.update(result.sums)
            counts.update(result.counts)
            items += len(batch.ids)
            samples = dict(sorted((samples | result.samples).items())[:SAMPLES_SHOWN])

    stops, failures = group.sum([group.stop_requested, not fits])
    if stops:
        raise Interrupted
    if failures:
        raise OutOfMemory
    shares = group.gather((sums, counts, items))
    names = dict.fromkeys(name for rank_sums, _, _ in shares for name in rank_sums)
    figures = {
        name: sum(s[name] for s, _, _ in shares) / max(1, sum(c[name] for _, c, _ in shares))
        for name in names
    }
    figures |= task.derived_metrics(figures) if figures else {}
    items = sum(count for _, _, count in shares)
    loss = weighted_loss(figures, task.loss_weights) if items else math.nan
    named = {"loss": loss} if task.loss_weights else {}
    for name, value in figures.items():
        if name not in task.loss_weights:
            named[name] = value
        elif len(task.loss_weights) > 1:
            named[f"{name}_loss"] = value
    if is_first:
        named[data.units.valid_count or data.units.items] = items
    score = (named.get(task.metric, 0.0), loss) if math.isfinite(loss) else (math.inf, math.inf)
    return Validation(
        figures={f"{prefix}_{k}": v if math.isfinite(v) else None for k, v in named.items()},
        samples={**samples, **previews},
        score=score,
    )
