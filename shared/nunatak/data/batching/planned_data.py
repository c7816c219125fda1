"""Training data from prepared cuts: their sources, augmentation and what is left out."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from nunatak.audio.features import Features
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
from nunatak.data.batching.plan import (
    Planner,
    PlanSettings,
    Shape,
    frames_at_speed,
)
from nunatak.data.batching.planned_items import PlannedItems
from nunatak.data.batching.sources import (
    MAX_WEIGHT,
    HeldOutFilter,
    ModelLimits,
    Source,
    check_left_out,
)
from nunatak.data.batching.train_data import Units
from nunatak.data.index import CutIndex
from nunatak.data.run import Run
from nunatak.data.workdir import MIX_RECORD
from nunatak.errors import UserError
from nunatak.files import digest, json_line, try_writing, write_text
from nunatak.files.ownership import refuse_foreign, remove_own
from nunatak.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_NO_FRAME_LIMIT = 2**31 - 1
_UNITS = Units(
    items="cuts",
    unit="s",
    limit_option="max_duration",
    max_auto_limit=4000,  # At twice this, subsampling outgrows the 32-bit indices of fast kernels.
    throughput="audio_s",
    valid_count="utterances",
)


class BatchNeeds(Protocol):
    """What `PlannedData` reads from its task.

    The task may also define `min_frames(counts)`: the fewest frames that can hold each cut's
    tokens, given their `TokenCounts`. The default is one frame per token. And it may set
    `max_frames` and `max_tokens`, the most that its model takes of one cut.
    """

    tokenizers: list[Tokenizer]  # The first makes `batch.tokens`, the others `batch.inter_tokens`.

    @property
    def features(self) -> Features: ...


def _replace_listing(path: Path, lines: Sequence[str]) -> None:
    with try_writing(path):
        if lines:
            write_text(path, "".join(lines))
        else:
            remove_own(path)


class PlannedData(PlannedItems):
    """Training data for ASR and TTS: weighted sources of cuts, augmented by `transforms`."""

    _train: SpeechDataset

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
        train = SpeechDataset(
            index=cuts,
            features=task.features,
            tokenizers=task.tokenizers,
            transforms=[each for each in transforms if not isinstance(each, SpeedPerturb)],
            seed=run.seed,
            on_the_fly=run[OnTheFlyConfig].on_the_fly_feats,
            on_device=run[DeviceFeaturesConfig].device_features,
            memory_bytes=feed.memory_gb * 1e9,
            languages={
                p.parent: s.language for s in sources if s.language for p in s.cuts.manifests
            },
        )
        self.frames_per_second = task.features.frames_per_second
        self._counts = [cuts.token_counts(tokenizer) for tokenizer in task.tokenizers]
        min_frames = getattr(task, "min_frames", lambda counts: counts.tokens)
        self._min_frames, *self._inner_min_frames = map(min_frames, self._counts)
        self._limits = ModelLimits(
            *(getattr(task, f"max_{name}", None) for name in ModelLimits._fields)
        )
        self._max_frames = self._limits.max_lengths(cuts, task.tokenizers[0])
        self._most_left_out = batching.max_left_out_share
        # Other tokens may drop other cuts, so compare the tokenizers before the plan can fail.
        run.group.check_agreement({"the tokenizer": digest([t.state() for t in task.tokenizers])})

        def plain(index: CutIndex) -> SpeechDataset:
            on_the_fly, index = (
                run[OnTheFlyConfig].on_the_fly_feats,
                self._within_limits(index, task),
            )
            return replace(train, index=index, transforms=(), on_the_fly=on_the_fly, memory_bytes=0)

        other_valid = {s.name: plain(s.valid_cuts) for s in sources if s.name and s.valid_cuts}
        if other_valid and not valid_cuts:
            logger.warning("The run's own corpus has no dev part, so no dev set is validated.")
        max_frames = round(loader.max_duration * self.frames_per_second)
        settings = PlanSettings(
            max_size=_NO_FRAME_LIMIT if batching.batch_size else max_frames,
            num_buckets=batching.num_buckets,
            speeds=tuple(perturbations[0].speeds) if perturbations else (1.0,),
            seed=run.seed,
            shuffle=batching.shuffle,
            max_rows=batching.batch_size,
            sampler=batching.sampler,
        )
        super().__init__(
            train,
            plain(valid_cuts) if valid_cuts else None,
            settings,
            replace(_UNITS, length_per_unit=self.frames_per_second),
            run,
            num_workers=loader.num_workers,
            other_valid=other_valid,
        )

    def _within_limits(self, cuts: CutIndex, task: BatchNeeds) -> CutIndex:
        """The cuts of a validation set that have a loss."""
        fits = cuts.frames <= self._limits.max_lengths(cuts, task.tokenizers[0])
        if not fits.all():
            over = f"{np.count_nonzero(~fits)} of {len(cuts)}"
            cause = f"{cuts.manifests[0]}: {over} cuts are over {self._limits}"
            if not fits.any():
                raise UserError(
                    f"{cause}, so nothing can be validated. Cut them with nunatak align."
                )
            logger.warning("%s. Validation leaves them out, and decoding does not.", cause)
        return cuts.select(np.flatnonzero(fits))

    def _make_planner(self, settings: PlanSettings) -> Planner:
        kind = DynamicBucketingPlanner if settings.sampler == "dynamic-bucketing" else Planner
        return kind(self._train.lengths, self._min_frames, settings, self._max_frames)

    def _check_left_out(self) -> None:
        first, most = 0, self._most_left_out if self.num_items else 0
        for source in self._sources:
            rows = slice(first, first + len(source.cuts))
            check_left_out(source, rows, self._planner, self.frames_per_second, most, self._limits)
            first += len(source.cuts) * math.ceil(source.weight)

    def _skipped(self, seed: int, epoch: int) -> np.ndarray:
        """A mask of the rows that this epoch skips, because their source's weight is fractional.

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

    def identity(self) -> dict[str, Any]:
        cuts = self._train.index
        shares = [round(share, 9) for _, share in self._copies]
        facts = {"the training data": cuts.fingerprint, "the sources' weights": shares}
        return facts | cuts.audio_fingerprints

    def sample_frames(self) -> Tensor:
        """A sample (frames, bins) of the training set, for the CMVN statistics."""
        return self._train.sample_frames()

    @property
    def hours(self) -> float:
        return self.total_length / self.frames_per_second / 3600

    def summary(self) -> str:
        return f"{self.num_items} cuts, {self.hours:.2f} h"

    def report(self, exp_dir: Path) -> None:
        planner, index = self._planner, self._train.index
        logger.info(
            f"{self.num_items} cuts, {self.hours:.2f} hours, {len(self.shapes)} batch shapes."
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
            cause += f"\tover {self._limits}" if planner.over_limit[row] else ""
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
            limit = f"--max-duration {round(self.max_size / self.frames_per_second, 2):g}"
            limit += f" or {self._limits}" if planner.over_limit.any() else ""
            logger.warning(
                f"Left out of training: {planner.too_short.sum()} too short for the transcript, "
                f"{planner.too_long.sum()} too long for {limit} ({names}{more}). "
                f"They are listed in {listing}"
            )
            if planner.too_long.any():
                logger.info("nunatak align cuts long recordings by their text.")

    def _report_shares(self, path: Path) -> None:
        """Log each source's share of the first epoch, and record the dev sets for decoding."""
        planner, records = self._planner, []
        used = self._train.index.frames * (
            planner.usable & ~self._skipped(planner.settings.seed, 1)
        )
        ends = np.cumsum([len(s.cuts) * math.ceil(s.weight) for s in self._sources])
        for source, own in zip(self._sources, np.split(used, ends[:-1]), strict=True):
            share = float(own.sum() / self.total_length)
            if len(self._sources) > 1:
                logger.info(
                    f"{source.name or source.cuts} has {share:.1%} of an epoch's audio, in "
                    f"{source.weight:.3g} passes over it."
                )
            if source.name:
                dev = source.valid_cuts.manifests if source.valid_cuts else []
                records.append({"name": source.name, "share": share, "dev": [*map(str, dev)]})
        _replace_listing(path, list(map(json_line, records)))

    def dummy_batch(self, shape: Shape) -> Batch:
        fastest = frames_at_speed(self._train.index.frames, max(self._planner.settings.speeds))
        fitting = self._planner.usable & (fastest <= shape.length)
        tokens = [[2] * int(counts.tokens[fitting].max(initial=0)) for counts in self._counts]
        silence = np.zeros((shape.length, self._train.features.width), np.float32)
        example = Example(features=silence, tokens=tokens[0], inter_tokens=tokens[1:])
        batch = self._train.collate([example] * shape.rows, shape)
        return replace(batch, ids=[], texts=[], weights=batch.weights * 0)

    def largest_shapes(self) -> list[Shape]:
        """Also the shape with the largest RNN-T lattice: frames times the longest transcript."""

        def nodes(shape: Shape) -> int:
            return shape.size * self.dummy_batch(Shape(1, shape.length)).tokens.size(1)

        return list(dict.fromkeys([*super().largest_shapes(), max(self.shapes, key=nodes)]))
