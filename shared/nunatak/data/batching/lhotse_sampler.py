"""Epochs batched by lhotse's DynamicBucketingSampler instead of the plan's fixed shapes.

Every rank runs the same single-rank sampler over a lazy CutSet, and its batches are dealt like a
plan's. That avoids lhotse's behaviour on several ranks (lost cuts, `_dup` copies), and its
saved state, which runs ahead of training. The price is a pass over all cuts at the start of each
epoch and of each resume, and shapes that vary.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler

from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.data.batching.plan import Planner, Shape


@dataclass
class _LazyCuts:
    """The manifests' cuts in their order, as far as the sampler reads them: id and duration."""

    rows: np.ndarray
    lengths: np.ndarray

    def __iter__(self) -> Iterator[MonoCut]:
        for row in self.rows.tolist():
            yield MonoCut(str(row), 0, int(self.lengths[row]) / FRAMES_PER_SECOND, channel=0)


class DynamicBucketingPlanner(Planner):
    """A planner that lets lhotse group and order the cuts."""

    def batches(
        self, items: np.ndarray, lengths: np.ndarray, rng: np.random.Generator
    ) -> list[tuple[Shape, np.ndarray]]:
        settings = self.settings
        edges = [(shape.length + 0.5) / FRAMES_PER_SECOND for shape in self.shapes]
        batches = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it warns of each cut that fills a batch alone
            sampler = DynamicBucketingSampler(
                CutSet(_LazyCuts(items, lengths)),
                max_duration=None if settings.max_rows else settings.max_size / FRAMES_PER_SECOND,
                max_cuts=settings.max_rows,
                duration_bins=edges,
                shuffle=settings.shuffle,
                drop_last=False,  # with it, a small corpus gives no batch at all
                world_size=1,
                rank=0,
                seed=int(rng.integers(2**31)),
            )
            for batch in sampler:
                rows = np.array([int(cut.id) for cut in batch])
                # Its last cut can take a batch over the limit, which the memory check relies on.
                most = settings.max_size // int(lengths[rows].max())
                for piece in np.array_split(rows, -(-len(rows) // most)):
                    batches.append((Shape(len(piece), int(lengths[piece].max())), piece))
        return batches
