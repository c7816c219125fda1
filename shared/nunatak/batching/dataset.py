"""From a planned batch to tensors: read, augment, tokenize and pad."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from nunatak.audio.fbank import FeatureConfig, compute_features
from nunatak.audio.io import resample
from nunatak.batching import augment
from nunatak.batching.batch import Batch, Example, collate
from nunatak.batching.plan import BatchRequest, frames_at_speed
from nunatak.batching.reader import CutReader
from nunatak.data.cuts import Cut, cut_text, load_features
from nunatak.data.index import CutIndex
from nunatak.errors import UserError
from nunatak.text.tokenizer import Tokenizer

_STATISTICS_CUTS = 200


def view_configs(
    config: augment.AugmentConfig, mask_ratio: float
) -> tuple[augment.AugmentConfig, augment.AugmentConfig]:
    """Two views get one time warp, so that their frames line up, and then masks of their own."""
    warp_only = replace(config, spec_aug_freq_masks=0, spec_aug_time_share=0.0)
    time_share = min(1.0, mask_ratio * config.spec_aug_time_share)
    return warp_only, replace(config, spec_aug_time_warp_factor=0, spec_aug_time_share=time_share)


def two_views(
    features: np.ndarray, config: augment.AugmentConfig, mask_ratio: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    warp_only, masks_only = view_configs(config, mask_ratio)
    warped = augment.spec_augment(features, warp_only, rng)
    first, second = (augment.spec_augment(warped, masks_only, rng) for _ in range(2))
    return first, second


@dataclass
class SpeechDataset(torch.utils.data.Dataset[Batch]):
    """A batch depends on its request alone, so the number of workers changes nothing."""

    index: CutIndex
    features: FeatureConfig
    tokenizer: Tokenizer | None = None
    on_the_fly: bool = False
    augmentation: augment.AugmentConfig | None = None
    noise: CutIndex | None = None
    seed: int = 0
    inter_tokenizers: Sequence[Tokenizer] = ()
    # If set, each cut gets two views for CR-CTC, with so many times the usual time masking.
    two_view_mask_ratio: float | None = None
    memory_bytes: float = 0  # the cuts stay in memory once read, if all of them fit in this

    def __post_init__(self) -> None:
        self._reader = CutReader(self.index, self.features, self.on_the_fly, self.memory_bytes)

    def __getitem__(self, request: BatchRequest) -> Batch:
        examples, unreadable = [], []
        for row, speed in zip(request.cuts.tolist(), request.speeds.tolist(), strict=True):
            try:
                examples.append(self._example(row, speed, request.epoch))
            except UserError as error:
                unreadable.append(str(error))
        return collate(examples, request.shape, self.features.width, unreadable)

    def _example(self, row: int, speed: float, epoch: int) -> Example:
        cut = self.index[row]
        frames = int(frames_at_speed(self.index.frames[row], speed))
        features = augment.stretch(self._features(row, cut, speed, frames), frames)
        second_view = None
        if self.augmentation and epoch:
            rng = self._generator(row, epoch)
            if (noise := self._draw_noise(rng)) is not None:
                features = augment.mix_noise(features, noise, rng)
            if self.two_view_mask_ratio is not None:
                features, second_view = two_views(
                    features, self.augmentation, self.two_view_mask_ratio, rng
                )
            elif self.augmentation.enable_spec_aug:
                features = augment.spec_augment(features, self.augmentation, rng)
        return self._with_text(cut, speed, features, second_view)

    def _generator(self, row: int, epoch: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, epoch, 1, row])

    def _draw_noise(self, rng: np.random.Generator) -> np.ndarray | None:
        if self.noise and rng.random() < augment.NOISE_PROBABILITY:
            return load_features(self.noise[int(rng.integers(len(self.noise)))], self.noise.folder)
        return None

    def _with_text(
        self, cut: Cut, speed: float, features: np.ndarray, second_view: np.ndarray | None = None
    ) -> Example:
        text = cut_text(cut)
        tokens = self.tokenizer.encode(text) if self.tokenizer else []
        inter_tokens = [tokenizer.encode(text) for tokenizer in self.inter_tokenizers]
        seconds = cut["duration"] / speed
        return Example(cut["id"], text, seconds, features, tokens, second_view, inter_tokens)

    def _features(self, row: int, cut: Cut, speed: float, frames: int | None = None) -> np.ndarray:
        if self.on_the_fly:
            samples = self._reader.read(row, cut)
            return compute_features(
                resample(samples, round(100 * speed), 100), self.features, frames
            )
        features = self._reader.read(row, cut)
        if speed == 1:
            return features
        return augment.shift_pitch(features, speed, self._bin_frequencies)

    @functools.cached_property
    def _bin_frequencies(self) -> np.ndarray:
        return self.features.bin_frequencies()

    def sample_frames(self) -> torch.Tensor:
        """(frames, bins) from cuts spread over the corpus, for feature statistics."""
        matrices, error = [], None
        for row in np.unique(np.linspace(0, len(self.index) - 1, _STATISTICS_CUTS).astype(int)):
            try:
                matrices.append(self._features(row, self.index[row], 1.0))
            except UserError as unreadable:  # training names it when it gets there
                error = unreadable
        if error and not matrices:
            raise error
        return torch.from_numpy(np.concatenate(matrices))
