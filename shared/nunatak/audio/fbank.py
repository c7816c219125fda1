"""Log-mel filterbanks with lhotse's defaults, which are also sherpa-onnx's."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from nunatak.audio.features import Features

if TYPE_CHECKING:
    from lhotse import Fbank
    from torch import Tensor

SILENCE = float(np.log(np.finfo(np.float32).eps))  # Every bin of digital silence has this value.


@dataclass(frozen=True)
class FeatureConfig(Features):
    """Kaldi's filterbanks. A subclass may have another frame rate and other filters."""

    kind: ClassVar[str] = "kaldi-fbank"

    num_mel_bins: int = 80

    @property
    def width(self) -> int:
        return self.num_mel_bins

    def extract(self, samples: np.ndarray) -> np.ndarray:
        frames = self.num_frames(len(samples))
        missing = self.sample_rate // 40 - len(samples)  # lhotse needs one whole 25 ms window.
        if missing > 0:
            samples = np.pad(samples, (0, missing))
        return _extractor(self).extract(samples, self.sample_rate)[:frames]

    def extract_batch(self, samples: "Tensor", counts: "Tensor") -> "Tensor":
        from nunatak.audio.batched_fbank import fbank  # This imports torch.

        return fbank(samples, counts, self.sample_rate, self.num_mel_bins)

    def bin_frequencies(self) -> np.ndarray:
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
