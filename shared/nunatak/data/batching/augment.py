"""Augmentation of log-mel features. A data module's `transforms` lists what is applied."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nunatak.data.batching.config import AugmentConfig
from nunatak.data.cuts import load_features
from nunatak.data.index import CutIndex

MAX_TIME_MASK_FRAMES = 100
MAX_TIME_MASKS = 10
LHOTSE_PROBABILITY = 0.9  # that lhotse's SpecAugment is applied to a cut


class Transform:
    """One augmentation, which runs either in a loader worker or on the GPU.

    `draw` makes the random choices for one cut, and `apply` carries them out on a whole batch.
    The choices depend only on the seed, the epoch and the cut, which keeps a resumed run exact.
    """

    views = 1  # With 2, the transform is drawn and applied twice, which gives CR-CTC its views.

    def draw(self, frames: int, bins: int, rng: np.random.Generator) -> dict[str, Any]:
        """Return one cut's choices as named numbers or arrays, using no randomness but `rng`."""
        return {}

    def apply(self, features: Tensor, lengths: Tensor, drawn: dict[str, Tensor]) -> Tensor:
        """Return new features (rows, frames, bins), in which each row keeps its length.

        `drawn` has the cuts' choices stacked row by row, with arrays padded by zeros. The padding
        of `features` is zero on the way in, and is set to zero again afterwards.
        """
        return features


@dataclass(frozen=True)
class SpeedPerturb(Transform):
    """Speed perturbation by one of `speeds` (multiples of 0.01), drawn per cut and epoch.

    It changes a cut's length, so the batch plan draws the speed, and it is always applied first.
    Audio is resampled. Stored features are stretched in time and shifted in frequency instead.
    """

    speeds: tuple[float, ...] = (0.9, 1.0, 1.1)


@dataclass(frozen=True)
class MixNoise(Transform):
    """Additive noise: a segment of a random noise cut, at an SNR within `snr_db`."""

    noise: CutIndex
    probability: float = 0.5
    snr_db: tuple[float, float] = (10, 20)

    def draw(self, frames: int, bins: int, rng: np.random.Generator) -> dict[str, Any]:
        if rng.random() >= self.probability:
            return {"noise": np.zeros((frames, bins), np.float32), "gain": 0.0}
        row = int(rng.integers(len(self.noise)))
        noise = load_features(self.noise[row], self.noise.folder_of(row))
        noise = noise.take(rng.integers(len(noise)) + np.arange(frames), axis=0, mode="wrap")
        return {"noise": noise, "gain": 10 ** (-rng.uniform(*self.snr_db) / 10)}

    def apply(self, features: Tensor, lengths: Tensor, drawn: dict[str, Tensor]) -> Tensor:
        is_real = real_frames(features, lengths)
        speech, noise = features.exp() * is_real, drawn["noise"].exp() * is_real
        gain = drawn["gain"] * speech.sum(dim=1).sum(dim=1) / noise.sum(dim=1).sum(dim=1)
        mixed = (speech + gain[:, None, None] * noise).log()
        return torch.where(gain[:, None, None] > 0, mixed, features)


@dataclass(frozen=True)
class SpecAugment(Transform):
    """A time warp, frequency masks and time masks (Park et al., 2019).

    The time masks grow with the utterance, and hold each bin's mean over it. In lhotse's style they
    hold the mean of all bins, shorter cuts are warped too, and a short cut has only one time mask.
    """

    config: AugmentConfig
    views: int = 1

    def in_two_views(self, time_mask_ratio: float) -> list[Transform]:
        """CR-CTC's form: one time warp, so that the views' frames line up, then masks for each."""
        warp = replace(self.config, spec_aug_freq_masks=0, spec_aug_time_share=0.0)
        time_share = min(1.0, time_mask_ratio * self.config.spec_aug_time_share)
        masks = replace(self.config, spec_aug_time_warp_factor=0, spec_aug_time_share=time_share)
        return [replace(self, config=warp), replace(self, config=masks, views=2)]

    def draw(self, frames: int, bins: int, rng: np.random.Generator) -> dict[str, Any]:
        def mask(size: int, count: int, widest: int) -> np.ndarray:
            is_masked = np.zeros(size, bool)
            for _ in range(count):
                width = rng.integers(widest + 1)
                is_masked[rng.integers(size - width + 1) :][:width] = True
            return is_masked

        config = self.config
        times, warp = np.arange(frames, dtype=float), config.spec_aug_time_warp_factor
        margin, fewest_masks = 2 * warp, 2  # Neither side more than doubles its speed.
        if config.spec_aug_style == "lhotse":
            margin, fewest_masks = warp + 1, 1
            if rng.random() > LHOTSE_PROBABILITY:
                return {"times": times, "in_time": mask(frames, 0, 0), "in_bins": mask(bins, 0, 0)}
        if warp >= 1 and frames > 2 * margin:
            centre = int(rng.integers(margin, frames - margin))
            moved = centre + int(rng.integers(-warp, warp + 1))
            times = np.interp(times, [0, moved, frames - 1], [0, centre, frames - 1])
        in_bins = mask(bins, config.spec_aug_freq_masks, min(config.spec_aug_freq_width, bins))
        budget = int(config.spec_aug_time_share * frames)
        count = min(MAX_TIME_MASKS, max(fewest_masks, -(-budget // MAX_TIME_MASK_FRAMES)))
        in_time = mask(frames, count, min(budget // count, MAX_TIME_MASK_FRAMES))
        return {"times": times, "in_time": in_time, "in_bins": in_bins}

    def apply(self, features: Tensor, lengths: Tensor, drawn: dict[str, Tensor]) -> Tensor:
        if self.config.spec_aug_time_warp_factor >= 1:
            features = frames_at(features, drawn["times"], lengths) * real_frames(features, lengths)
        means = features.sum(dim=1, keepdim=True) / lengths[:, None, None]
        if self.config.spec_aug_style == "lhotse":
            means = means.mean(dim=2, keepdim=True)
        features = torch.where(drawn["in_bins"][:, None], means.mean(dim=2, keepdim=True), features)
        return torch.where(drawn["in_time"][:, :, None], means, features)


def real_frames(features: Tensor, lengths: Tensor) -> Tensor:
    """A (rows, frames, 1) mask that is false on padding."""
    return (torch.arange(features.size(1), device=features.device) < lengths[:, None])[:, :, None]


def frames_at(features: Tensor, times: Tensor, lengths: Tensor) -> Tensor:
    """Interpolate each row's real frames at the fractional `times`, which are (rows, frames)."""
    rows, frames, bins = features.shape
    last = lengths[:, None] - 1
    times = times.clamp(min=0).minimum(last)
    low, starts = times.long(), frames * torch.arange(rows, device=features.device)[:, None]
    below, above = (
        features.reshape(-1, bins).index_select(0, (starts + places).flatten()).view(rows, -1, bins)
        for places in (low, (low + 1).minimum(last))
    )
    return above.sub_(below).mul_((times - low).float()[:, :, None]).add_(below)


def pitch_sources(speeds: Sequence[float], bin_frequencies: np.ndarray) -> np.ndarray:
    """For each speed factor, the fractional source bin of each output bin."""
    wanted = bin_frequencies / np.array(speeds)[:, None]
    return np.interp(wanted, bin_frequencies, range(len(bin_frequencies))).astype(np.float32)


def shift_pitch(features: Tensor, sources: Tensor) -> Tensor:
    """Interpolate each row's bins at its `pitch_sources`, as a product with a banded matrix."""
    bins = torch.arange(features.size(2), device=features.device)
    return features @ (1 - (sources[:, None, :] - bins[:, None]).abs()).clamp(min=0)
