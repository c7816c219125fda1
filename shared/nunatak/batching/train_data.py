"""Training data as the loop sees it: steps, validation batches, and a position to save."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from nunatak.batching.batch import Batch, Example, collate
from nunatak.batching.dataset import SpeechDataset
from nunatak.batching.lhotse_sampler import DynamicBucketingPlanner
from nunatak.batching.loader import BatchLoader
from nunatak.batching.plan import (
    Plan,
    Planner,
    PlanSettings,
    Shape,
    frames_at_speed,
    sorted_batches,
)
from nunatak.config import option
from nunatak.errors import UserError
from nunatak.files import try_writing, write_text
from nunatak.ranks.group import Group

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoaderConfig:
    """Loading."""

    max_duration: float = option(
        200.0,
        "Seconds of audio in a batch, padding included, per rank. With auto, training takes what "
        "the GPU holds, and decoding the default",
        at_least=0.01,
        takes_auto=True,
        replaces="batch_size",
    )
    on_the_fly_feats: bool = option(False, "Compute features from the audio, not from stage 1")
    input_strategy: Literal["PrecomputedFeatures", "OnTheFlyFeatures"] | None = option(
        None, "icefall's other spelling of --on-the-fly-feats"
    )
    num_workers: int = option(2, "Loader processes per rank", at_least=0, scope="host")

    @property
    def computes_features(self) -> bool:
        return self.on_the_fly_feats or self.input_strategy == "OnTheFlyFeatures"


@dataclass(frozen=True)
class FeedConfig:
    """Feeding the device."""

    memory_gb: float = option(
        1.0, "A training set up to this size stays in each rank's memory", at_least=0, scope="host"
    )
    device_features: bool = option(
        False, "Compute features and augmentation in batches on the device", scope="run"
    )
    overlap_copies: bool = option(False, "Copy a batch to the GPU while it computes", scope="host")


class StepBatches(NamedTuple):
    batches: list[Batch]  # this rank's, one per accumulated micro-batch
    seeds: list[tuple[int, ...]]  # names each batch, whatever the world size
    epoch: int
    epoch_share: float  # of the epoch, done before this step
    steps_left: int  # in the epoch, after this one
    epoch_steps: int  # of a whole epoch


def _planner(frames: np.ndarray, min_frames: np.ndarray, settings: PlanSettings) -> Planner:
    kind = DynamicBucketingPlanner if settings.sampler == "dynamic-bucketing" else Planner
    return kind(frames, min_frames, settings)


class PlannedData:
    """Deals the plan to the ranks. The position counts batches handed out, never prefetched."""

    def __init__(
        self,
        train: SpeechDataset,
        valid: SpeechDataset | None,
        min_frames: np.ndarray,
        token_counts: np.ndarray,
        settings: PlanSettings,
        num_workers: int,
        group: Group,
        overlaps: bool = False,
    ) -> None:
        self._train, self._valid, self._group = train, valid, group
        self._min_frames, self._token_counts = min_frames, token_counts
        self.frames_per_second = train.features.frames_per_second
        self.planner = _planner(train.index.frames, min_frames, settings)
        if not self.num_cuts:
            raise UserError(
                f"{train.index.folder}: no training cut is left. {self._left_out_summary()}; "
                f"the first is {train.index[0]['id']}. Raise --max-duration for long cuts. For "
                "short ones, check the transcripts, or use a larger vocabulary."
            )
        if overlaps and group.device.type != "cuda":
            logger.warning("Training without --overlap-copies: the device is no GPU.")
            overlaps = False
        self._train_loader = BatchLoader(train, num_workers, group.device, overlaps)
        self._valid_loader = (
            BatchLoader(valid, min(num_workers, 2), group.device) if valid else None
        )
        self.epoch = 1
        self._position = 0
        # If the settings changed within this epoch: each earlier setting and its batches trained.
        self._earlier: list[tuple[PlanSettings, int]] = []

    @property
    def batch_size(self) -> float:
        """A batch's limit: cuts if it is by count, and else seconds."""
        settings = self.planner.settings
        return settings.max_rows or settings.max_frames / self.frames_per_second

    @property
    def can_validate(self) -> bool:
        return self._valid is not None

    @property
    def num_cuts(self) -> int:
        return int(np.count_nonzero(self.planner.usable))

    @property
    def num_frames(self) -> int:
        return int(self._train.index.frames[self.planner.usable].sum())

    def frames_in(self, seconds: float) -> int:
        return round(seconds * self.frames_per_second)

    def set_max_frames(self, frames: int) -> None:
        """Before the first step, and before `load_state_dict`."""
        settings = replace(self.planner.settings, max_frames=frames)
        self.planner = _planner(self._train.index.frames, self._min_frames, settings)
        if not self.num_cuts:
            raise UserError("no training cut fits into memory. Use a smaller model.")

    def _left_out_summary(self) -> str:
        planner = self.planner
        limit = planner.settings.max_frames / self.frames_per_second
        return (
            f"{planner.too_short.sum()} too short for the transcript, "
            f"{planner.too_long.sum()} too long for --max-duration {round(limit, 2):g}"
        )

    def report(self, exp_dir: Path) -> None:
        """Log what will be trained on, and list what will not."""
        if not self._group.is_leader:
            return
        planner, index = self.planner, self._train.index
        hours = self.num_frames / self.frames_per_second / 3600
        logger.info(
            "%d cuts, %.2f hours, %d batch shapes.", self.num_cuts, hours, len(planner.shapes)
        )
        lines = []
        for row in np.flatnonzero(~planner.usable).tolist():
            needed = self._min_frames[row] / self.frames_per_second
            cause = f"too short\tneeds {needed:g} s" if planner.too_short[row] else "too long"
            seconds = index.frames[row] / self.frames_per_second
            lines.append(f"{index[row]['id']}\t{seconds:g} s\t{cause}\n")
        listing = exp_dir / "left-out.tsv"
        with try_writing(listing):
            write_text(listing, "".join(lines)) if lines else listing.unlink(missing_ok=True)
        if lines:
            names = " ".join(line.split("\t")[0] for line in lines[:3])
            logger.warning(
                "Left out of training: %s (%s%s). They are listed in %s",
                *(self._left_out_summary(), names, " ..." * (len(lines) > 3), listing),
            )

    def state_dict(self) -> dict[str, Any]:
        stretches = [*self._earlier, (self.planner.settings, self._position)]
        return {"epoch": self.epoch, "trained": [[asdict(s), count] for s, count in stretches]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._position = state["epoch"], 0
        self._earlier = [(PlanSettings(**s), count) for s, count in state["trained"] if count]
        if self._earlier and self._earlier[-1][0] == self.planner.settings:
            self._position = self._earlier.pop()[1]

    def _plan(self) -> tuple[Plan, float]:
        """The plan for what earlier settings left of the epoch, and the share that they did."""
        frames = self._train.index.frames
        done = np.zeros(len(frames), bool)
        for settings, count in self._earlier:
            plan = _planner(frames, self._min_frames, settings).plan(self.epoch, done)
            for position in range(count):
                done[plan[position].cuts] = True
        return self.planner.plan(self.epoch, done), float(done[self.planner.usable].mean())

    def steps(self, batches_per_rank: int) -> Iterator[StepBatches]:
        """Steps without end. Train each one before saving the position."""
        group = self._group
        per_step = group.world_size * batches_per_rank
        while True:
            plan, share_before = self._plan()
            if not len(plan):  # new settings leave nothing usable in the rest of this epoch
                self._next_epoch()
                continue
            requests = plan.deal(self._position, group.rank, group.world_size, batches_per_rank)
            loaded = self._train_loader.load(requests)
            epoch_steps = -(-len(plan) // per_step)
            for steps_left in reversed(range(len(requests) // batches_per_rank)):
                batches = list(islice(loaded, batches_per_rank))
                epoch, start = self.epoch, self._position
                positions = range(start + group.rank, start + per_step, group.world_size)
                seeds: list[tuple[int, ...]] = [(epoch, position) for position in positions]
                share = share_before + (1 - share_before) * start / len(plan)
                self._position += per_step
                if not steps_left:
                    self._next_epoch()
                yield StepBatches(batches, seeds, epoch, share, steps_left, epoch_steps)

    def _next_epoch(self) -> None:
        self.epoch, self._position, self._earlier = self.epoch + 1, 0, []

    def valid_batches(self) -> Iterator[Batch] | None:
        """This rank's share of the validation set, perhaps empty; None if there is no set."""
        if self._valid is None or self._valid_loader is None:
            return None
        limits = self.planner.settings
        requests = sorted_batches(self._valid.index.frames, limits.max_frames, limits.max_rows)
        return self._valid_loader.load(requests[self._group.rank :: self._group.world_size])

    def largest_shapes(self) -> list[Shape]:
        """Those that need the most memory: the longest cuts, and the most frames."""
        shapes = self.planner.shapes
        return list(dict.fromkeys([shapes[-1], max(shapes, key=lambda s: s.rows * s.frames)]))

    def dummy_batch(self, shape: Shape) -> Batch:
        """A batch of weight zero that needs the memory of the worst real one of this shape."""
        fastest = frames_at_speed(self._train.index.frames, max(self.planner.settings.speeds))
        fitting = self.planner.usable & (fastest <= shape.frames)
        tokens = [2] * int(self._token_counts[fitting].max(initial=0))
        bins = self._train.features.width
        example = Example("", "", 0.0, np.zeros((shape.frames, bins), np.float32), tokens)
        batch = collate([example] * shape.rows, shape, bins)
        return replace(batch, ids=[], texts=[], weights=batch.weights * 0)
