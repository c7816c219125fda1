"""Augmentation of one utterance's log-mel features, (frames, bins), from its own generator."""

from dataclasses import dataclass

import numpy as np

from nunatak.config import option

NOISE_PROBABILITY = 0.5
NOISE_SNR_DB = (10, 20)
MAX_TIME_MASK_FRAMES = 100
MAX_TIME_MASKS = 10


@dataclass(frozen=True)
class AugmentConfig:
    """Augmentation."""

    speed_perturb: bool = option(True, "Play each cut at 0.9, 1.0 or 1.1 times its speed")
    enable_musan: bool | None = option(None, "Mix in noise (default: if stage 1 prepared it)")
    enable_spec_aug: bool = option(True, "Apply SpecAugment")
    spec_aug_time_warp_factor: int = option(80, "Largest time warp in frames; under 1 is none")
    spec_aug_freq_masks: int = option(2, "Frequency masks", at_least=0)
    spec_aug_freq_width: int = option(27, "Largest frequency mask, in bins", at_least=0)
    spec_aug_time_share: float = option(
        0.15, "Largest share of the frames under time masks", at_least=0, at_most=1
    )


def _sample(features: np.ndarray, positions: np.ndarray, axis: int) -> np.ndarray:
    """Linear interpolation along one axis."""
    positions = positions.clip(0, features.shape[axis] - 1)
    low = positions.astype(int)
    high = np.minimum(low + 1, features.shape[axis] - 1)
    weight = np.expand_dims((positions - low).astype(np.float32), 1 - axis)
    below = features.take(low, axis)
    return below + (features.take(high, axis) - below) * weight


def stretch(features: np.ndarray, frames: int) -> np.ndarray:
    """The same sound over `frames` frames."""
    if frames == len(features):
        return features
    return _sample(features, (np.arange(frames) + 0.5) * len(features) / frames - 0.5, 0)


def shift_pitch(features: np.ndarray, speed: float, bin_frequencies: np.ndarray) -> np.ndarray:
    """With `stretch`, what resampling the audio does: each frequency is multiplied by `speed`."""
    sources = np.interp(bin_frequencies / speed, bin_frequencies, range(len(bin_frequencies)))
    return _sample(features, sources, 1)


def mix_noise(features: np.ndarray, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noise = noise.take(rng.integers(len(noise)) + np.arange(len(features)), axis=0, mode="wrap")
    speech_power, noise_power = np.exp(features), np.exp(noise)
    gain = speech_power.sum() / noise_power.sum() * 10 ** (-rng.uniform(*NOISE_SNR_DB) / 10)
    return np.log(speech_power + np.float32(gain) * noise_power)


def draw_spec_augment(
    frames: int, bins: int, config: AugmentConfig, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The random choices: each frame's time in the input, the masked frames, the masked bins."""

    def mask(size: int, count: int, widest: int) -> np.ndarray:
        is_masked = np.zeros(size, bool)
        for _ in range(count):
            width = rng.integers(widest + 1)
            is_masked[rng.integers(size - width + 1) :][:width] = True
        return is_masked

    times, warp = np.arange(frames, dtype=float), config.spec_aug_time_warp_factor
    if warp >= 1 and frames > 4 * warp:  # at most doubles the speed of either side
        centre = int(rng.integers(2 * warp, frames - 2 * warp))
        moved = centre + int(rng.integers(-warp, warp + 1))
        times = np.interp(times, [0, moved, frames - 1], [0, centre, frames - 1])
    in_bins = mask(bins, config.spec_aug_freq_masks, min(config.spec_aug_freq_width, bins))
    budget = int(config.spec_aug_time_share * frames)
    count = min(MAX_TIME_MASKS, max(2, -(-budget // MAX_TIME_MASK_FRAMES)))
    return times, mask(frames, count, min(budget // count, MAX_TIME_MASK_FRAMES)), in_bins


def spec_augment(
    features: np.ndarray, config: AugmentConfig, rng: np.random.Generator
) -> np.ndarray:
    """Park et al. (2019), with time masks that grow with the utterance."""
    frames, bins = features.shape
    times, in_time, in_bins = draw_spec_augment(frames, bins, config, rng)
    is_warped = (times != np.arange(frames)).any()
    features = _sample(features, times, 0) if is_warped else features.copy()
    fill = features.mean(axis=0)
    features[:, in_bins] = fill.mean()
    features[in_time] = fill
    return features
