"""From a planned batch to tensors: read each cut, tokenize it, draw its augmentation and pad."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nunatak.audio.features import FRAMES_PER_SECOND, Features
from nunatak.audio.io import resample
from nunatak.data.batching.augment import Transform, pitch_sources
from nunatak.data.batching.batch import Batch, Example, collate
from nunatak.data.batching.loader import Items
from nunatak.data.batching.plan import BatchRequest, Shape, frames_at_speed
from nunatak.data.batching.raw_batch import RawBatch
from nunatak.data.batching.reader import CutReader
from nunatak.data.cuts import KALDI_FBANKS, cut_text, load_channels
from nunatak.data.index import CutIndex
from nunatak.errors import UserError
from nunatak.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_STATISTICS_CUTS = 200


def _stack(values: Sequence[Any], length: int = 0) -> Tensor:
    """Stack numbers, or arrays that zeros pad to the longest of them and to at least `length`."""
    if np.ndim(values[0]) == 0:
        stacked = torch.from_numpy(np.array(values))
        return stacked.float() if stacked.is_floating_point() else stacked
    first = np.asarray(values[0])
    padded = np.zeros((len(values), max(length, *map(len, values)), *first.shape[1:]), first.dtype)
    for row, array in enumerate(values):
        padded[row, : len(array)] = array
    return torch.from_numpy(padded)


@dataclass
class SpeechDataset(Items):
    """Loads the batch that a request describes.

    The batch depends on its request alone, so the number of workers changes nothing.
    """

    index: CutIndex
    features: Features
    tokenizers: Sequence[Tokenizer] = ()
    transforms: Sequence[Transform] = ()
    seed: int = 0
    on_the_fly: bool = False  # also set if the stored features do not match the model's
    on_device: bool = False  # whether to return a RawBatch, for `finish` to complete on the device
    memory_bytes: float = 0  # cache the cuts in memory, if all of them fit in this
    languages: Mapping[Path, str] = field(default_factory=dict)  # by the manifests' folder

    def __post_init__(self) -> None:
        self.lengths, self.fingerprint = self.index.frames, self.index.fingerprint
        if not self.on_the_fly and self.index.stores_other_than(self.features):
            self.on_the_fly = True
            self._check_audio()
        if not self.features.is_spectrogram and (self.on_device or self.transforms):
            cause = (
                "--device-features true" if self.on_device else type(self.transforms[0]).__name__
            )
            raise UserError(
                f"{cause} needs filterbanks, and this model takes samples. Leave it out."
            )
        self._reader = CutReader(self.index, self.features, self.on_the_fly, self.memory_bytes)

    def _check_audio(self) -> None:
        """Stored features of another kind must be recomputed, so check that the audio exists."""
        cut, folder = self.index[0], self.index.folder_of(0)
        if (kind := cut.get("features", {}).get("type")) in (None, *KALDI_FBANKS):
            return
        cause = f"{folder} holds {kind} features, which are not this model's"
        try:
            load_channels(cut, folder)
        except UserError as error:
            raise UserError(f"{cause}, and they cannot be computed anew: {error}") from None
        logger.info(f"{cause}, so features are computed from the audio.")

    def __getitem__(self, request: BatchRequest) -> Batch | RawBatch:
        examples, speeds, lengths, drawn, unreadable = [], [], [], [], []
        for row, speed in zip(request.items.tolist(), request.speeds.tolist(), strict=True):
            frames = int(frames_at_speed(self.index.frames[row], speed))
            try:
                example = self._read(row, speed, frames, as_samples=self.on_device)
                drawn.append(self._draw(row, frames, request.epoch))
            except UserError as error:
                unreadable.append(str(error))
                continue
            examples.append(example)
            speeds.append(speed)
            lengths.append(frames)
        is_whole = all(
            example.features.shape[:-1] in ((n,), (n - self.features.rounds_down,))
            for example, n in zip(examples, lengths, strict=True)
        )
        if not examples or (is_whole and not self.transforms and set(speeds) == {1}):
            return replace(self.collate(examples, request.shape), unreadable=unreadable)

        raw = self._raw_batch(examples, speeds, lengths, request.shape)
        choices = [
            [
                {name: _stack([cut[name] for cut in view]) for name in view[0]}
                for view in zip(*cuts, strict=True)
            ]
            for cuts in zip(*drawn, strict=True)
        ]
        raw = replace(raw, batch=replace(raw.batch, unreadable=unreadable), drawn=choices)
        return raw if self.on_device else raw.finish(self.transforms)

    def finish(self, batch: Batch | RawBatch, device: torch.device) -> Batch:
        return batch.to(device).finish(self.transforms) if isinstance(batch, RawBatch) else batch

    def collate(self, examples: Sequence[Example], shape: Shape) -> Batch:
        """A batch with no augmentation, but with the same tensor fields as an augmented one."""
        batch = collate(examples, shape, self.features.width, len(self.tokenizers[1:]))
        has_two_views = any(transform.views > 1 for transform in self.transforms)
        return replace(batch, second_view=batch.features if has_two_views else None)

    def _read(self, row: int, speed: float, frames: int, *, as_samples: bool) -> Example:
        cut = self.index[row]
        source, text = self._reader.read(row, cut), cut_text(cut)
        if self.on_the_fly and not as_samples:
            source = self.features.extract_planned(
                resample(source, round(100 * speed), 100), frames
            )
        language = self.languages.get(self.index.folder_of(row))
        tokens = [
            tokenizer.in_language(language).encode(
                self.index.written_text(row, cut) if tokenizer.is_written else text
            )
            for tokenizer in self.tokenizers
        ] or [[]]
        return Example(
            features=source,
            id=cut["id"],
            text=text,
            seconds=cut["duration"] / speed,
            tokens=tokens[0],
            inter_tokens=tokens[1:],
        )

    def _draw(self, row: int, frames: int, epoch: int) -> list[list[dict[str, Any]]]:
        """One cut's random choices, for each transform and each of its views."""
        rng, bins = np.random.default_rng([self.seed, epoch, 1, row]), self.features.width
        return [
            [each.draw(frames, bins, rng) for _ in range(each.views)] for each in self.transforms
        ]

    def _raw_batch(
        self, examples: list[Example], speeds: list[float], lengths: list[int], shape: Shape
    ) -> RawBatch:
        sources = [example.features for example in examples]
        percents, samples = [round(100 * speed) for speed in speeds], 0
        if sources[0].ndim == 1:  # A size that follows from the shape lets the FFT reuse its plans.
            shift = self.features.sample_rate // FRAMES_PER_SECOND
            samples = math.ceil((shape.length + 2) * max(speeds)) * shift
        inputs = {
            "source": _stack(sources, samples),
            "source_lengths": _stack([len(source) for source in sources]),
            "lengths": _stack(lengths),
            "speeds": _stack(percents),
        }
        if not self.on_the_fly and set(percents) != {100}:
            inputs["pitch_sources"] = torch.from_numpy(
                pitch_sources(speeds, self.features.bin_frequencies())
            )
        empty = [
            replace(e, features=np.zeros((n, 0))) for e, n in zip(examples, lengths, strict=True)
        ]
        batch = collate(empty, shape, 0, len(self.tokenizers[1:]))
        return RawBatch(
            batch=batch,
            features=self.features,
            speeds=tuple(set(percents)),
            inputs=inputs,
            drawn=[],
        )

    def sample_frames(self) -> Tensor:
        """Frames (frames, bins) from cuts all over the corpus, for the CMVN statistics."""
        matrices, error = [], None
        for row in np.unique(np.linspace(0, len(self.index) - 1, _STATISTICS_CUTS).astype(int)):
            try:
                matrices.append(
                    self._read(row, 1.0, self.index.frames[row], as_samples=False).features
                )
            except UserError as unreadable:  # Training reports the cut when it loads it.
                error = unreadable
        if error and not matrices:
            raise error
        return torch.from_numpy(np.concatenate(matrices))
