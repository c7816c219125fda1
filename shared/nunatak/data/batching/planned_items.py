"""Training data of any kind, batched by the plan, dealt to the ranks and resumed exactly."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nunatak.config import flag
from nunatak.data.batching.loader import BatchLoader, Items
from nunatak.data.batching.plan import (
    FILLER_BATCH,
    Plan,
    Planner,
    PlanSettings,
    Shape,
    sorted_batches,
)
from nunatak.data.batching.train_data import BaseBatch, StepBatches, Units
from nunatak.data.run import Run
from nunatak.errors import UserError

logger = logging.getLogger(__name__)


class PlannedItems:
    """The `TrainData` for items of known lengths, bucketed by length into a few fixed shapes.

    The position counts the batches that were yielded, and never those that were prefetched.
    `other_valid` has further validation sets by name, which are logged and select nothing.
    """

    def __init__(
        self,
        train: Items,
        valid: Items | None,
        settings: PlanSettings,
        units: Units,
        run: Run,
        *,
        num_workers: int = 0,
        other_valid: Mapping[str, Items] | None = None,
    ) -> None:
        self._train, self.units, self._group = train, units, run.group
        self.is_auto = run.settings.is_auto(units.limit_option) and not settings.max_rows
        self.has_fixed_shapes = settings.sampler == "plan"
        self._adopt(settings)
        self._valid = {"": valid, **(other_valid or {})} if valid else {}
        self.valid_names: Sequence[str] = list(self._valid)
        fingerprints = [items.fingerprint for items in self._valid.values()]
        run.group.check_agreement({"the validation data": fingerprints})
        if not self.is_auto:  # Otherwise the limit is not known yet.
            self._check_left_out()
        self._train_loader = BatchLoader(train, num_workers, run.group.device)
        self._valid_loaders = {
            name: BatchLoader(items, min(num_workers, 2), run.group.device)
            for name, items in self._valid.items()
        }
        self._epoch, self._position = 1, 0
        # If the settings changed within this epoch: each earlier one, and its batches done.
        self._earlier: list[tuple[PlanSettings, int]] = []

    def _make_planner(self, settings: PlanSettings) -> Planner:
        lengths = self._train.lengths
        return Planner(lengths, np.zeros_like(lengths), settings)

    def _skipped(self, seed: int, epoch: int) -> np.ndarray:
        """A mask of the items that this epoch does not use."""
        return np.zeros(len(self._train.lengths), bool)

    def _check_left_out(self) -> None:
        """Raise if the plan drops more items than is acceptable: here, any."""
        if too_long := self._planner.too_long.sum():
            units = self.units
            raise UserError(
                f"{too_long} training {units.items} are too long for {flag(units.limit_option)} "
                f"{self.batch_size:g}. Split them, or raise it to "
                f"{np.ceil(self._train.lengths.max() / units.length_per_unit):.0f}."
            )

    def _adopt(self, settings: PlanSettings) -> None:
        self._planner = self._make_planner(settings)
        used = self._planner.usable & ~self._skipped(settings.seed, epoch=1)
        self.num_items, self.total_length = int(used.sum()), int(self._train.lengths[used].sum())
        self.shapes: Sequence[Shape] = self._planner.shapes
        self.max_size = settings.max_size
        self.batch_size = settings.max_rows or settings.max_size / self.units.length_per_unit
        if not self.num_items:
            self._check_left_out()
            raise UserError(
                f"an epoch would have no {self.units.items}. Check the data and its weights."
            )

    def set_max_size(self, size: int) -> None:
        position = self.state_dict()
        self._adopt(replace(self._planner.settings, max_size=size))
        self.load_state_dict(position)

    def overlap_copies(self) -> None:
        self._train_loader.overlap_copies()

    def identity(self) -> dict[str, Any]:
        return {"the training data": self._train.fingerprint}

    def summary(self) -> str:
        units = self.units
        size = self.total_length / units.length_per_unit
        return f"{self.num_items} {units.items}, {size:.0f} {units.unit}"

    def report(self, exp_dir: Path) -> None:
        logger.info("%s, %d batch shapes.", self.summary(), len(self.shapes))

    def state_dict(self) -> dict[str, Any]:
        stretches = [*self._earlier, (self._planner.settings, self._position)]
        return {"epoch": self._epoch, "trained": [[s.state(), count] for s, count in stretches]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._position = state["epoch"], 0
        self._earlier = [(PlanSettings.from_state(**s), n) for s, n in state["trained"] if n]
        if self._earlier and self._earlier[-1][0] == self._planner.settings:
            self._position = self._earlier.pop()[1]

    def _plan(self) -> tuple[Plan, float]:
        """The plan for the rest of the epoch, and the fraction done under earlier settings."""
        done = np.zeros(len(self._train.lengths), bool)
        for settings, count in self._earlier:
            skipped = self._skipped(settings.seed, self._epoch)
            plan = self._make_planner(settings).plan(self._epoch, done | skipped)
            for position in range(count):
                done[plan[position].items] = True
        skipped = self._skipped(self._planner.settings.seed, self._epoch)
        share = done[self._planner.usable].sum() / self.num_items
        return self._planner.plan(self._epoch, done | skipped), min(1.0, float(share))

    def steps(self, batches_per_rank: int) -> Iterator[StepBatches]:
        self._check_left_out()
        group = self._group
        per_step = group.world_size * batches_per_rank
        while True:
            plan, share_before = self._plan()
            if not len(plan):  # New settings leave nothing usable in the rest of this epoch.
                self._next_epoch()
                continue
            requests = plan.deal(self._position, group.rank, group.world_size, batches_per_rank)
            loaded = self._train_loader.load(requests)
            epoch_steps = -(-len(plan) // per_step)
            for steps_left in reversed(range(len(requests) // batches_per_rank)):
                batches = list(islice(loaded, batches_per_rank))
                epoch, start = self._epoch, self._position
                positions = range(start + group.rank, start + per_step, group.world_size)
                seeds: list[tuple[int, ...]] = [(epoch, position) for position in positions]
                share = share_before + (1 - share_before) * start / len(plan)
                self._position += per_step
                if not steps_left:
                    self._next_epoch()
                yield StepBatches(
                    batches=batches,
                    seeds=seeds,
                    epoch=epoch,
                    epoch_share=share,
                    steps_left=steps_left,
                    epoch_steps=epoch_steps,
                )

    def _next_epoch(self) -> None:
        self._epoch, self._position, self._earlier = self._epoch + 1, 0, []

    def valid_batches(self, name: str) -> Iterator[Any]:
        limits, group = self._planner.settings, self._group
        requests = sorted_batches(self._valid[name].lengths, limits.max_size, limits.max_rows)
        return self._valid_loaders[name].load(requests[group.rank :: group.world_size])

    def dummy_batch(self, shape: Shape) -> BaseBatch:
        return self._train[FILLER_BATCH._replace(shape=shape)]

    def largest_shapes(self) -> list[Shape]:
        """The longest, for attention, and the one with the most positions."""
        return list(dict.fromkeys([self.shapes[-1], max(self.shapes, key=lambda s: s.size)]))
