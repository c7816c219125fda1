"""Batches of sentences, in an order that is computed and never stored.

`PlannedItems` keeps arrays as long as the corpus. Here a position is one count for each bucket.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nunatak.data.batching.loader import BatchLoader
from nunatak.data.batching.plan import FILLER_BATCH, BatchRequest, Shape
from nunatak.data.batching.train_data import BaseBatch, StepBatches, Units
from nunatak.data.run import Run
from nunatak.tasks.lm.config import LmDataConfig
from nunatak.tasks.lm.token_files import TokenFiles

logger = logging.getLogger(__name__)


def _shapes(text: TokenFiles, max_size: int) -> list[Shape]:
    """One for each bucket. Its batches are equally full, so that the last is no mere remainder."""
    shapes = []
    for width, rows in text.rows.items():
        batches = math.ceil(rows / max(1, max_size // width))
        shapes.append(Shape(math.ceil(rows / batches), width))
    return shapes


def _request(shape: Shape, start: int, count: int) -> BatchRequest:
    rows = np.arange(start, min(start + shape.rows, count))
    return FILLER_BATCH._replace(shape=shape, items=rows)


def _shuffle(count: int, *seed: int) -> tuple[int, int]:
    """A random stride and offset, with which `(stride * i + offset) % count` is a permutation."""
    rng = np.random.default_rng(seed)
    stride, offset = rng.integers(count, size=2).tolist()
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride, offset


class LmData:
    """The `TrainData` of an LM. A run resumes exactly, with any world size and batch size."""

    units = Units(items="sentences", unit="tokens", limit_option="max_tokens")
    has_fixed_shapes = True

    def __init__(self, train: TokenFiles, valid: TokenFiles, run: Run) -> None:
        self._train, self._valid, self._group, self._seed = train, valid, run.group, run.seed
        self.num_items, self.total_length = sum(train.rows.values()), train.tally["tokens"]
        self.is_auto = run.settings.is_auto(self.units.limit_option)
        self.valid_names: Sequence[str] = [""] if valid.rows else []
        run.group.check_agreement({"the validation data": valid.fingerprint})
        self._loader = BatchLoader(train, 0, run.group.device)
        self._valid_loader = BatchLoader(valid, 0, run.group.device)
        self._counts = np.array(list(train.rows.values()))
        self._epoch, self._done = 1, np.zeros_like(self._counts)  # sentences, in each bucket
        self.set_max_size(run[LmDataConfig].max_tokens)

    def set_max_size(self, size: int) -> None:
        self.max_size, self.batch_size = size, float(size)
        self.shapes: Sequence[Shape] = _shapes(self._train, size)
        self._rows = np.array([shape.rows for shape in self.shapes])

    def steps(self, batches_per_rank: int) -> Iterator[StepBatches]:
        group = self._group
        per_step = group.world_size * batches_per_rank

        def steps_for(sentences: np.ndarray) -> int:
            return math.ceil(np.ceil(sentences / self._rows).sum() / per_step)

        while True:
            epoch, share = self._epoch, float(self._done.sum() / self.num_items)
            dealt = [self._next_batch() for _ in range(per_step)][group.rank :: group.world_size]
            steps_left = steps_for(self._counts - self._done)
            if not steps_left:
                self._epoch, self._done = epoch + 1, np.zeros_like(self._done)
            yield StepBatches(
                batches=list(self._loader.load([request for request, _ in dealt])),
                seeds=[(epoch, position) for _, position in dealt],
                epoch=epoch,
                epoch_share=share,
                steps_left=steps_left,
                epoch_steps=steps_for(self._counts),
            )

    def _next_batch(self) -> tuple[BatchRequest, int]:
        """A batch of the bucket that is furthest behind, and the sentences done before it."""
        position, is_open = int(self._done.sum()), self._done < self._counts
        if not is_open.any():
            return FILLER_BATCH, position
        progress = (self._done + self._rows / 2) / self._counts
        bucket = int(np.where(is_open, progress, np.inf).argmin())
        count = int(self._counts[bucket])
        request = _request(self.shapes[bucket], self._done[bucket], count)
        self._done[bucket] += len(request.items)
        stride, offset = _shuffle(count, self._seed, self._epoch, bucket)
        return request._replace(items=(stride * request.items + offset) % count), position

    def valid_batches(self, name: str) -> Iterator[BaseBatch]:
        counts, group = self._valid.rows, self._group
        requests = [
            _request(shape, start, counts[shape.length])
            for shape in sorted(_shapes(self._valid, self.max_size), key=lambda shape: -shape.size)
            for start in range(0, counts[shape.length], shape.rows)
        ]
        return self._valid_loader.load(requests[group.rank :: group.world_size])

    def dummy_batch(self, shape: Shape) -> BaseBatch:
        return self._train[FILLER_BATCH._replace(shape=shape)]

    def largest_shapes(self) -> list[Shape]:
        return list(dict.fromkeys([self.shapes[-1], max(self.shapes, key=lambda s: s.size)]))

    def overlap_copies(self) -> None:
        self._loader.overlap_copies()

    def identity(self) -> dict[str, Any]:
        return {"the training text": self._train.fingerprint}

    def summary(self) -> str:
        return f"{self.num_items:,} sentences, {self.total_length:,} tokens"

    def report(self, exp_dir: Path) -> None:
        tally = self._train.tally
        logger.info(
            f"{self.summary()}. Left out of {tally['lines']:,} lines: {tally['held_out']:,} "
            f"as dev or test sentences, and {tally['unknown']:,} for characters that the tokens "
            f"lack. Split for length: {tally['split']:,}."
        )
        if not self.valid_names:
            logger.warning("There is no dev text, so there will be no perplexity or best model.")

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "done": self._done.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._done = state["epoch"], np.array(state["done"])
