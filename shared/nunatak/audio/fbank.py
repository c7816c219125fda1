"""Log-mel filterbanks with lhotse's defaults, which are also sherpa-onnx's."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

if TYPE_CHECKING:
    from lhotse import Fbank

FRAMES_PER_SECOND = 100
SILENCE = float(np.log(np.finfo(np.float32).eps))  # Every bin of digital silence has this value.


@dataclass(frozen=True)
class FeatureConfig:
    """Features for recognition. A subclass may have another frame rate and other filters."""

    kind: ClassVar[str] = "kaldi-fbank"  # Manifests know the features by this name.
    is_stored: ClassVar[bool] = True  # This is false for a kind that stage 1 never computes.

    sample_rate: int = 16000
    num_mel_bins: int = 80  # This is 0 for a model that takes the samples themselves.

    @property
    def takes_samples(self) -> bool:
        return self.num_mel_bins == 0

    @property
    def width(self) -> int:
        """The number of values in a frame."""
        return self.num_mel_bins or 2 * self.sample_rate // FRAMES_PER_SECOND

    @property
    def frames_per_second(self) -> float:
        return FRAMES_PER_SECOND

    def extract(self, samples: np.ndarray) -> np.ndarray:
        """Compute the features (frames, bins) of one utterance."""
        return compute_fbank(samples, self)

    def num_frames(self, samples: int) -> int:
        shift = self.sample_rate // FRAMES_PER_SECOND
        return max(1, (samples + shift // 2) // shift)

    def bin_frequencies(self) -> np.ndarray:
        """Return the centre of each bin, in Hz."""
        config = _extractor(self).config
        low, high = np.log1p(
            [config.low_freq / 700, (self.sample_rate / 2 + config.high_freq) / 700]
        )
        mels = np.linspace(low, high, self.num_mel_bins + 2)[1:-1]
        return 700 * np.expm1(mels)


@functools.cache
def _extractor(config: FeatureConfig) -> "Fbank":
    from lhotse import Fbank, FbankConfig  # This imports torch, which takes seconds.

    return Fbank(FbankConfig(sampling_rate=config.sample_rate, num_filters=config.num_mel_bins))


def compute_fbank(samples: np.ndarray, config: FeatureConfig) -> np.ndarray:
    """Compute the filterbanks (frames, bins) of one utterance. Even the shortest gets a frame."""
    frames = config.num_frames(len(samples))
    missing = config.sample_rate // 40 - len(samples)  # lhotse needs one whole 25 ms window.
    if missing > 0:
        samples = np.pad(samples, (0, missing))
    return _extractor(config).extract(samples, config.sample_rate)[:frames]


def compute_features(
    samples: np.ndarray, config: FeatureConfig, frames: int | None = None
) -> np.ndarray:
    """Return (frames, width): filterbanks, or the samples in a form that batches as they do.

    In that form the samples fill the first half of each row, the last row holds all that are left,
    and the last column has each row's count. `frames` trims or pads them to that many rows.
    """
    if not config.takes_samples:
        return config.extract(samples)
    shift, frames = config.width // 2, frames or config.num_frames(len(samples))
    rows, split = np.zeros((frames, config.width), np.float32), (frames - 1) * shift
    count = min(max(len(samples) - split, shift // 2), shift + shift // 2 - 1)
    samples = np.pad(samples, (0, max(0, split + count - len(samples))))
    rows[:-1, :shift], rows[:-1, -1] = samples[:split].reshape(-1, shift), shift
    rows[-1, :count], rows[-1, -1] = samples[split : split + count], count
    return rows
