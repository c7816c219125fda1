"""Log-mel filterbanks with lhotse's defaults, which are also sherpa-onnx's."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from lhotse import Fbank

FRAMES_PER_SECOND = 100


@dataclass(frozen=True)
class FeatureConfig:
    sample_rate: int = 16000
    num_mel_bins: int = 80

    def num_frames(self, samples: int) -> int:
        shift = self.sample_rate // FRAMES_PER_SECOND
        return max(1, (samples + shift // 2) // shift)

    def bin_frequencies(self) -> np.ndarray:
        """The centre of each bin, in Hz."""
        config = _extractor(self).config
        edges = np.array([config.low_freq, self.sample_rate / 2 + config.high_freq])
        mels = np.linspace(*np.log1p(edges / 700), self.num_mel_bins + 2)[1:-1]
        return 700 * np.expm1(mels)


@functools.cache
def _extractor(config: FeatureConfig) -> "Fbank":
    from lhotse import Fbank, FbankConfig  # brings torch, which takes seconds

    return Fbank(FbankConfig(sampling_rate=config.sample_rate, num_filters=config.num_mel_bins))


def compute_fbank(samples: np.ndarray, config: FeatureConfig) -> np.ndarray:
    """(frames, bins) of one utterance, and at least one frame however short it is."""
    frames = config.num_frames(len(samples))
    missing = config.sample_rate // 40 - len(samples)  # lhotse needs one whole 25 ms window
    if missing > 0:
        samples = np.pad(samples, (0, missing))
    return _extractor(config).extract(samples, config.sample_rate)[:frames]
