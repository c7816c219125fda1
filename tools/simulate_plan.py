#!/usr/bin/env python3
"""Shard one epoch's batches over many ranks, with no model, and print load balance and padding.

Cut durations are sampled from a manifest, with replacement, until they total --hours.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.config import option, parse_flags
from nunatak.data.batching.augment import SpeedPerturb
from nunatak.data.batching.plan import Plan, Planner, PlanSettings, frames_at_speed
from nunatak.data.cuts import cut_frames, read_manifest
from nunatak.errors import UserError, report_errors


@dataclass(frozen=True)
class Options:
    """Simulation."""

    cuts: Path | None = option(
        None, "Cut manifest to sample durations from, such as one in data/fbank/."
    )
    hours: float = option(960.0, "Size of the simulated corpus, in hours.", at_least=0.01)
    world_sizes: tuple[int, ...] = option((8, 64, 512), "World sizes to simulate.", at_least=1)
    max_duration: float = option(200.0, "Batch size, in seconds of audio.", at_least=1)
    num_buckets: int = option(16, "Number of duration buckets.", at_least=1)


def table_row(plan: Plan, frames: np.ndarray, world_size: int) -> str:
    shares = [plan.deal(0, rank, world_size, 1) for rank in range(world_size)]
    steps = sorted({len(share) for share in shares})
    batches = [batch for share in shares for batch in share]
    real = np.array([frames_at_speed(frames[b.items], b.speeds).sum() for b in batches])
    by_step = real.reshape(world_size, -1)
    excess = np.median(by_step.max(axis=0) / by_step.mean(axis=0)) - 1
    fillers = 1 - sum(len(b.items) for b in batches) / sum(b.shape.rows for b in batches)
    empty = np.mean([len(b.items) == 0 for b in batches])
    padding = 1 - real.sum() / sum(b.shape.rows * b.shape.length for b in batches)
    return (
        f"| {world_size} | {steps} | {excess:.1%} | {fillers:.2%} | {empty:.2%} | {padding:.1%} |"
    )


def main() -> None:
    options = parse_flags([Options], __doc__)[Options]
    if options.cuts is None:
        raise UserError("give a cut manifest with --cuts.")
    lengths = np.array([cut_frames(cut) for cut in read_manifest(options.cuts)], np.int32)
    count = round(options.hours * 3600 * FRAMES_PER_SECOND / lengths.mean())
    frames = np.random.default_rng(0).choice(lengths, count)
    limit = round(options.max_duration * FRAMES_PER_SECOND)
    planner = Planner(
        frames, np.ones_like(frames), PlanSettings(limit, options.num_buckets, SpeedPerturb.speeds)
    )
    plan = planner.plan(epoch=1)
    print(f"{count} cuts in {len(plan)} batches of {len(planner.shapes)} shapes\n")
    print(
        "| Ranks | Steps of each | Busiest rank over the mean, median step | Filler rows "
        "| Filler batches | Padding |\n|---|---|---|---|---|---|"
    )
    for world_size in options.world_sizes:
        print(table_row(plan, frames, world_size))


if __name__ == "__main__":
    with report_errors():
        main()
