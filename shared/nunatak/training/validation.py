"""Validation, split over the ranks so that each utterance counts once."""

import logging
import math
from collections import Counter
from collections.abc import Iterator

import torch

from nunatak.batching.batch import Batch
from nunatak.ranks.group import Group
from nunatak.reporting.media import Picture, Sample, Sound
from nunatak.training.monitor import weighted_loss
from nunatak.training.stepper import Stepper

logger = logging.getLogger(__name__)

SAMPLES_SHOWN = 3


@torch.no_grad()
def validate(
    stepper: Stepper, batches: Iterator[Batch], group: Group
) -> tuple[dict[str, float | None], dict[str, Sample]] | None:
    """Return figures named `valid_*`, the same on all ranks, and a few of this rank's samples.

    If any rank is asked to stop meanwhile, all return None, so that the run can save at once.
    """
    task = stepper.task.eval()
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    samples: dict[str, str] = {}
    previews: dict[str, Picture | Sound] = {}
    utterances = 0
    while not group.stop_requested:
        with group.watch("validating"):
            batch = next(batches, None)
            if batch is None:
                break
            for message in batch.unreadable:
                logger.warning("%s Skipped in validation.", message)
            batch = batch.to(group.device)
            with stepper.precision.autocast(group.device):
                result = task.evaluate(batch)
            if group.is_leader and batch.ids and not utterances:
                previews = task.preview(batch)
        sums.update(result.sums)
        counts.update(result.counts)
        utterances += len(batch.ids)
        samples = dict(sorted((samples | result.samples).items())[:SAMPLES_SHOWN])
    task.train()

    if group.sum([group.stop_requested])[0]:
        return None
    shares = group.gather((sums, counts, utterances))
    names = dict.fromkeys(name for rank_sums, _, _ in shares for name in rank_sums)
    figures = {
        name: sum(s[name] for s, _, _ in shares) / max(1, sum(c[name] for _, c, _ in shares))
        for name in names
    }
    utterances = sum(count for _, _, count in shares)
    loss = weighted_loss(figures, task.loss_weights) if utterances else math.nan
    named = {"loss": loss}
    for name, value in figures.items():
        if name not in task.loss_weights:
            named[name] = value
        elif len(task.loss_weights) > 1:
            named[f"{name}_loss"] = value
    named["utterances"] = utterances
    finite = {f"valid_{k}": v if math.isfinite(v) else None for k, v in named.items()}
    return finite, {**samples, **previews}
