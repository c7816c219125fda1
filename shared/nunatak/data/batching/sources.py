"""The sources of training data, and the two rules that hold for all of them.

No source may contain dev or test audio, and the batch plan may drop only a little of any source.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.data.batching.augment import MixNoise, Transform
from nunatak.data.batching.plan import Planner
from nunatak.data.held_out import held_out_parts, without_held_out
from nunatak.data.index import CutIndex
from nunatak.data.run import Run
from nunatak.errors import UserError
from nunatak.text.tokenizer import Tokenizer

MAX_WEIGHT = 1000


class Source(NamedTuple):
    """Training cuts, and how many times each of them is used in an epoch.

    A weight of 2.5 uses every cut twice, and a half of them, drawn anew in each epoch, a third
    time. Each use gets its own augmentation. A source with a `name` may bring its own dev cuts,
    which are reported under that name.
    """

    cuts: CutIndex
    weight: float = 1.0
    name: str = ""
    valid_cuts: CutIndex | None = None
    language: str | None = None  # a code, for a multilingual tokenizer (default: its first)


class ModelLimits(NamedTuple):
    """The most that a model takes of one cut. None is no limit."""

    frames: int | None
    tokens: int | None

    def max_lengths(self, cuts: CutIndex, tokenizer: Tokenizer) -> np.ndarray | float:
        """The frames that each cut may have: none, if its transcript is too long."""
        frames = self.frames or np.inf
        if self.tokens is None:
            return frames
        return np.where(cuts.token_counts(tokenizer).tokens > self.tokens, 0, frames)

    def __str__(self) -> str:
        seconds = [f"{self.frames / FRAMES_PER_SECOND:g} s"] if self.frames else []
        tokens = [f"{self.tokens} tokens"] if self.tokens else []
        return f"the model's limit of {' and '.join(seconds + tokens)}"


class HeldOutFilter:
    """Removes the audio of a run's dev and test parts, and of its sources' dev sets."""

    def __init__(self, run: Run, valid_sets: Sequence[CutIndex | None]) -> None:
        self.leaks: dict[str, str] = {}  # removed cut -> held-out cut with the same audio
        manifests, own = run.folders.cuts(run.data_module), []
        with suppress(UserError):  # A recipe may build its sources from manifests of its own.
            own = [*map(manifests.path, held_out_parts(run.data_module, manifests.parts()))]
        others = [path for cuts in valid_sets if cuts for path in cuts.manifests if path not in own]
        # Stage 1 has compared the run's own parts already, and that result holds only for `own`.
        self._groups: list[list[Path]] = [own, others]

    def _cuts(self, cuts: CutIndex) -> CutIndex:
        for manifests in self._groups:
            cuts, leaks = without_held_out(cuts, manifests)
            self.leaks |= leaks
            if not len(cuts):
                name, other = next(iter(leaks.items()))
                raise UserError(
                    f"{cuts}: all of this training audio is in dev or test too, as {name} is in "
                    f"{other}. Train on other audio, or hold out less."
                )
        return cuts

    def source(self, source: Source) -> Source:
        """Filter a source. A named one's weight grows, so that it keeps its share of the epoch."""
        cuts = self._cuts(source.cuts)
        growth = float(source.cuts.frames.sum() / cuts.frames.sum()) if source.name else 1
        return source._replace(cuts=cuts, weight=min(MAX_WEIGHT, source.weight * growth))

    def transform(self, transform: Transform) -> Transform:
        if not isinstance(transform, MixNoise):
            return transform
        noise = self._cuts(transform.noise)
        return transform if noise is transform.noise else replace(transform, noise=noise)


def check_left_out(
    source: Source,
    rows: slice,
    planner: Planner,
    frames_per_second: float,
    most: float,
    limits: ModelLimits,
) -> None:
    """Stop if the plan leaves out over the share `most` of a source, which has these `rows`."""
    frames, is_long, is_short = source.cuts.frames, planner.too_long[rows], planner.too_short[rows]
    is_lost = is_long | is_short
    share = frames[is_lost].sum() / frames.sum()
    if share <= most and is_lost.mean() <= max(most, 0.5):  # Short cuts hold little audio.
        return
    causes, is_over = [], planner.over_limit[rows]
    is_long = is_long & ~is_over
    if is_over.any():
        causes.append(
            f"{is_over.sum()} are over {limits}, such as "
            f"{source.cuts[int(is_over.argmax())]['id']}: cut them with nunatak align."
        )
    if is_long.any():
        limit, longest = (
            np.array([planner.settings.max_size, frames[is_long].max()]) / frames_per_second
        )
        causes.append(
            f"{is_long.sum()} are too long for --max-duration {round(limit, 2):g}, such as "
            f"{source.cuts[int(is_long.argmax())]['id']}: raise it to {np.ceil(longest):g}, or cut "
            "them with nunatak align."
        )
    if is_short.any():
        causes.append(
            f"{is_short.sum()} are too short for their transcripts, such as "
            f"{source.cuts[int(is_short.argmax())]['id']}: check those, or use a larger vocabulary."
        )
    if not is_lost.all():
        causes.append(f"To train without them, raise --max-left-out-share from {most:g}.")
    raise UserError(
        f"{source.cuts}: training would leave out {is_lost.sum()} of {len(frames)} cuts, with "
        f"{share:.1%} of the audio. {' '.join(causes)}"
    )
