"""Training data from prepared cuts, batched by the plan and dealt to the ranks."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from nunatak.audio.fbank import FeatureConfig
from nunatak.data.batching.augment import SpeedPerturb, Transform
from nunatak.data.batching.batch import Batch, Example
from nunatak.data.batching.config import (
    BatchingConfig,
    DeviceFeaturesConfig,
    FeedConfig,
    LoaderConfig,
    OnTheFlyConfig,
)
from nunatak.data.batching.dataset import SpeechDataset
from nunatak.data.batching.lhotse_sampler import DynamicBucketingPlanner
from nunatak.data.batching.loader import BatchLoader
from nunatak.data.batching.plan import (
    Plan,
    Planner,
    PlanSettings,
    Shape,
    frames_at_speed,
    sorted_batches,
)
from nunatak.data.batching.sources import MAX_WEIGHT, HeldOutFilter, Source, check_left_out
from nunatak.data.batching.train_data import StepBatches
from nunatak.data.index import CutIndex, TokenCounts
from nunatak.data.run import Run
from nunatak.data.workdir import MIX_RECORD
from nunatak.errors import UserError
from nunatak.files import digest, json_line, try_writing, write_text
from nunatak.files.ownership import refuse_foreign, remove_own
from nunatak.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_NO_FRAME_LIMIT = 2**31 - 1


class BatchNeeds(Protocol):
    """What a task tells its data about the batches that it needs. Every `Task` has these."""

    tokenizers: list[Tokenizer]

    @property
    def features(self) -> FeatureConfig: ...

    def min_frames(self, counts: TokenCounts) -> np.ndarray: ...


def _planner(frames: np.ndarray, min_frames: np.ndarray, settings: PlanSettings) -> Planner:
    kind = DynamicBucketingPlanner if settings.sampler == "dynamic-bucketing" else Planner
    return kind(frames, min_frames, settings)


def _replace_listing(path: Path, lines: Sequence[str]) -> None:
    with try_writing(path):
        if lines:
            write_text(path, "".join(lines))
        else:
            remove_own(path)


class PlannedData:
    """The `TrainData` of every shipped recipe: weighted sources, augmented by `transforms`.

    Its position counts the batches that were handed out, and never those that were loaded ahead.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        valid_cuts: CutIndex | None,
        transforms: Sequence[Transform],
        task: BatchNeeds,
        run: Run,
    ) -> None:
        if not sources or not all(len(s.cuts) and 0 < s.weight <= MAX_WEIGHT for s in sources):
            raise UserError(
                "every source of training data needs a cut, and a weight above 0 and at most "
                f"{MAX_WEIGHT}. Check the recipe's sources, and its filter on the cuts."
            )
        if any(source.name for source in sources) and run.group.is_leader:
            refuse_foreign([run.folders.exp / MIX_RECORD], "Move it, or give another --exp-dir.")
        held_out = HeldOutFilter(run, [valid_cuts, *(source.valid_cuts for source in sources)])
        self._sources = sources = list(map(held_out.source, sources))
        transforms, self._leaks = list(map(held_out.transform, transforms)), held_out.leaks
        # The index has a row for each use of a cut. A source's last copy may be used in part.
        self._copies = [
            (s.cuts, min(1.0, s.weight - n)) for s in sources for n in range(math.ceil(s.weight))
        ]
        cuts = CutIndex.join([cuts for cuts, _ in self._copies])
        loader, feed, batching = run[LoaderConfig], run[FeedConfig], run[BatchingConfig]
        perturbations = [each for each in transforms if isinstance(each, SpeedPerturb)]
        self._train = SpeechDataset(
            index=cuts,
            features=task.features,
            tokenizers=task.tokenizers,
            transforms=[each for each in transforms if not isinstance(each, SpeedPerturb)],
            seed=run.seed,
            on_the_fly=run[OnTheFlyConfig].computes_features,
            on_device=run[DeviceFeaturesConfig].device_features,
            memory_bytes=feed.memory_gb * 1e9,
        )
        self._group, self.frames_per_second = run.group, task.features.frames_per_second
        self._counts = [cuts.token_counts(tokenizer) for tokenizer in task.tokenizers]
        self._min_frames, *self._inner_min_frames = map(task.min_frames, self._counts)
        max_frames = round(loader.max_duration * self.frames_per_second)
        self._adopt(
            PlanSettings(
                max_frames=_NO_FRAME_LIMIT if batching.batch_size else max_frames,
                num_buckets=batching.num_buckets if batching.bucketing_sampler else 1,
                speeds=tuple(perturbations[0].speeds) if perturbations else (1.0,),
                seed=run.seed,
                shuffle=batching.shuffle,
                max_rows=batching.batch_size,
                sampler=batching.sampler,
            )
        )
        # A rank with other tokens may leave out other cuts, and must be named for the cause.
        run.group.check_agreement({"the tokenizer": digest([t.state() for t in task.tokenizers])})
        self._most_left_out = batching.max_left_out_share
        if not run.settings.is_auto("max_duration"):  # Otherwise the limit is not known yet.
            self._check_left_out(self._most_left_out)
        device = run.group.device
        self._train_loader = BatchLoader(self._train, loader.num_workers, device)
        valid_sets = [("", valid_cuts), *((s.name, s.valid_cuts) for s in sources if s.name)]
        valid_sets = [(name, cuts) for name, cuts in valid_sets if cuts]
        self.can_validate, self._valid_sets = bool(valid_cuts), []
        for name, index in valid_sets:
            assert index is not None
            valid = replace(
                self._train,
                index=index,
                transforms=(),
                on_the_fly=run[OnTheFlyConfig].computes_features,
                memory_bytes=0,
            )
            valid_loader = BatchLoader(valid, min(loader.num_workers, 2), device)
            self._valid_sets.append((name, index, valid_loader))
        if self._valid_sets and not valid_cuts:
            logger.warning("The run's own corpus has no dev part, so no dev set is validated.")
        fingerprints = [index.fingerprint for _, index, _ in self._valid_sets]
        run.group.check_agreement({"the validation data": fingerprints})
        self._epoch, self._position = 1, 0
        # If the settings changed within this epoch, this has each earlier one and its batches done.
        self._earlier: list[tuple[PlanSettings, int]] = []

    def _adopt(self, settings: PlanSettings) -> None:
        cuts = self._train.index
        self._planner = _planner(cuts.frames, self._min_frames, settings)
        used = self._planner.usable & ~self._resting(settings.seed, epoch=1)
        self.num_cuts, self.num_frames = int(used.sum()), int(cuts.frames[used].sum())
        self.shapes: Sequence[Shape] = self._planner.shapes
        self.max_frames = settings.max_frames
        self.batch_size = settings.max_rows or settings.max_frames / self.frames_per_second
        if not self.num_cuts:
            self._check_left_out(0)
            raise UserError(f"{cuts}: the sources' weights leave no cut for an epoch. Raise them.")

    def _check_left_out(self, most: float) -> None:
        first = 0
        for source in self._sources:
            rows = slice(first, first + len(source.cuts))
            check_left_out(source, rows, self._planner, self.frames_per_second, most)
            first += len(source.cuts) * math.ceil(source.weight)

    def _resting(self, seed: int, epoch: int) -> np.ndarray:
        """Marks the rows that sit this epoch out, because their source's weight is a fraction.

        Cuts are drawn until they hold that fraction of the source's audio, as nearly as they can.
        """
        rng, marks = np.random.default_rng([seed, epoch, 2]), []
        for cuts, share in self._copies:
            marks.append(np.zeros(len(cuts), bool))
            if share < 1:
                order = rng.permutation(len(cuts))
                held = np.pad(cuts.frames[order], (1, 0)).cumsum(dtype=np.int64)
                marks[-1][order[abs(held - share * held[-1]).argmin() :]] = True
        return np.concatenate(marks)

    def set_max_frames(self, frames: int) -> None:
        position = self.state_dict()
        self._adopt(replace(self._planner.settings, max_frames=frames))
        self.load_state_dict(position)

    def overlap_copies(self) -> None:
        self._train_loader.overlap_copies()

    def identity(self) -> dict[str, Any]:
        cuts = self._train.index
        shares = [round(share, 9) for _, share in self._copies]
        facts = {"the training data": cuts.fingerprint, "the sources' weights": shares}
        return facts | cuts.audio_fingerprints

    def sample_frames(self) -> Tensor:
        """Frames (frames, bins) from all over the training set, for the statistics of features."""
        return self._train.sample_frames()

    def _left_out_summary(self) -> str:
        planner = self._planner
        limit = planner.settings.max_frames / self.frames_per_second
        return (
            f"{planner.too_short.sum()} too short for the transcript, "
            f"{planner.too_long.sum()} too long for --max-duration {round(limit, 2):g}"
        )

    def report(self, exp_dir: Path) -> None:
        planner, index = self._planner, self._train.index
        hours = self.num_frames / self.frames_per_second / 3600
        logger.info(
            "%d cuts, %.2f hours, %d batch shapes.", self.num_cuts, hours, len(planner.shapes)
        )
        self._report_shares(exp_dir / MIX_RECORD)
        for level, needed in enumerate(self._inner_min_frames, 1):
            if too_short := np.count_nonzero(index.frames < needed):
                logger.info(
                    f"{too_short} cuts are too short for inner vocabulary {level}, and skip its "
                    "loss."
                )
        lines = []
        for row in np.flatnonzero(~planner.usable).tolist():
            needed = self._min_frames[row] / self.frames_per_second
            cause = f"too short\tneeds {needed:g} s" if planner.too_short[row] else "too long"
            seconds = index.frames[row] / self.frames_per_second
            lines.append(f"{index[row]['id']}\t{seconds:g} s\t{cause}\n")
        listing = exp_dir / "left-out.tsv"
        leaks = [f"{name}\t\theld out\t{other}\n" for name, other in self._leaks.items()]
        _replace_listing(listing, [*lines, *leaks])
        if leaks:
            logger.warning(
                f"Left out of training: {len(leaks)} cuts whose audio is in dev or test too. They "
                f"are listed in {listing}"
            )
        if lines:
            names = " ".join(line.split("\t")[0] for line in lines[:3])
            more = " ..." if len(lines) > 3 else ""
            summary = f"{self._left_out_summary()} ({names}{more})"
            logger.warning(f"Left out of training: {summary}. They are listed in {listing}")
            if planner.too_long.any():
                logger.info("nunatak align cuts long recordings by their text.")

    def _report_shares(self, path: Path) -> None:
        """Log each source's true share of the first epoch, and record the dev sets for decoding."""
        planner, records = self._planner, []
        used = self._train.index.frames * (
            planner.usable & ~self._resting(planner.settings.seed, 1)
        )
        ends = np.cumsum([len(s.cuts) * math.ceil(s.weight) for s in self._sources])
        for source, own in zip(self._sources, np.split(used, ends[:-1]), strict=True):
            share = float(own.sum() / self.num_frames)
            if len(self._sources) > 1:
                logger.info(
                    f"{source.name or source.cuts} has {share:.1%} of an epoch's audio, in "
                    f"{source.weight:.3g} passes over it."
                )
            if source.name:
                dev = source.valid_cuts.manifests if source.valid_cuts else []
                records.append({"name": source.name, "share": share, "dev": [*map(str, dev)]})
        _replace_listing(path, list(map(json_line, records)))

    def state_dict(self) -> dict[str, Any]:
        stretches = [*self._earlier, (self._planner.settings, self._position)]
        return {"epoch": self._epoch, "trained": [[asdict(s), count] for s, count in stretches]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._position = state["epoch"], 0
        self._earlier = [(PlanSettings(**s), count) for s, count in state["trained"] if count]
        if self._earlier and self._earlier[-1][0] == self._planner.settings:
            self._position = self._earlier.pop()[1]

    def _plan(self) -> tuple[Plan, float]:
        """The plan for what earlier settings left of the epoch, and the share that they did."""
        frames = self._train.index.frames
        done = np.zeros(len(frames), bool)
        for settings, count in self._earlier:
            resting = self._resting(settings.seed, self._epoch)
            plan = _planner(frames, self._min_frames, settings).plan(self._epoch, done | resting)
            for position in range(count):
                done[plan[position].cuts] = True
        resting = self._resting(self._planner.settings.seed, self._epoch)
        share = done[self._planner.usable].sum() / self.num_cuts
        return self._planner.plan(self._epoch, done | resting), min(1.0, float(share))

    def steps(self, batches_per_rank: int) -> Iterator[StepBatches]:
        self._check_left_out(self._most_left_out)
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

    def valid_batches(self) -> Iterator[Batch]:
        assert self.can_validate
        return self._batches_of(*self._valid_sets[0][1:])

    def other_valid_sets(self) -> dict[str, Callable[[], Iterator[Batch]]]:
        return {
            name: functools.partial(self._batches_of, cuts, loader)
            for name, cuts, loader in self._valid_sets
            if name
        }

    def _batches_of(self, cuts: CutIndex, loader: BatchLoader) -> Iterator[Batch]:
        limits = self._planner.settings
        requests = sorted_batches(cuts.frames, limits.max_frames, limits.max_rows)
        return loader.load(requests[self._group.rank :: self._group.world_size])

    def dummy_batch(self, shape: Shape) -> Batch:
        fastest = frames_at_speed(self._train.index.frames, max(self._planner.settings.speeds))
        fitting = self._planner.usable & (fastest <= shape.frames)
        tokens = [[2] * int(counts.tokens[fitting].max(initial=0)) for counts in self._counts]
        silence = np.zeros((shape.frames, self._train.features.width), np.float32)
        example = Example(features=silence, tokens=tokens[0], inter_tokens=tokens[1:])
        batch = self._train.collate([example] * shape.rows, shape)
        return replace(batch, ids=[], texts=[], weights=batch.weights * 0)
