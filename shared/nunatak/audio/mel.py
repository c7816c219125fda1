"""Log-mel spectrograms for synthesis, which Griffin-Lim can turn back into sound."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from nunatak.audio.fbank import FeatureConfig

WINDOW_SECONDS = 1024 / 22050  # the usual window at LJSpeech's rate
HIGHEST_FREQUENCY = 8000  # Hz
# Magnitude floor, near the quantisation noise of 16-bit audio, which the model need not learn.
FLOOR = 1e-3
_MOMENTUM = 0.99  # fast Griffin-Lim (Perraudin et al., 2013)
_UNMIXING_ROUNDS = 20


@dataclass(frozen=True)
class MelConfig(FeatureConfig):
    """The natural log of mel-filtered magnitudes. Frame t is centred on sample t * hop."""

    kind: ClassVar[str] = "log-mel-magnitude"

    sample_rate: int = 22050
    window: int = 1024  # in samples, like `hop`
    hop: int = 256

    @classmethod
    def for_rate(cls, sample_rate: int) -> "MelConfig":
        window = 2 ** round(math.log2(WINDOW_SECONDS * sample_rate))
        return cls(sample_rate, window=window, hop=window // 4)

    @property
    def frames_per_second(self) -> float:
        return self.sample_rate / self.hop

    def num_frames(self, samples: int) -> int:
        return samples // self.hop + 1

    def bin_frequencies(self) -> np.ndarray:
        return _filters(self)[1].flatten().numpy()

    def extract(self, samples: np.ndarray) -> np.ndarray:
        magnitudes = _stft(torch.from_numpy(samples), self).abs()
        return (_filters(self)[0] @ magnitudes).clamp(min=FLOOR).log().T.contiguous().numpy()


@functools.cache
def _filters(config: MelConfig) -> tuple[Tensor, Tensor]:
    """Return triangular filters (bins, frequencies) on HTK's mel scale, and their centres in Hz."""
    from lhotse.features.kaldi.layers import get_mel_banks

    top = min(HIGHEST_FREQUENCY, config.sample_rate / 2)
    filters, centres = get_mel_banks(config.num_mel_bins, config.window, config.sample_rate, 0, top)
    return torch.nn.functional.pad(filters, (0, 1)), centres  # lhotse lacks the Nyquist bin.


def _stft(samples: Tensor, config: MelConfig) -> Tensor:
    window = torch.hann_window(config.window, device=samples.device)
    return torch.stft(
        samples, config.window, config.hop, window=window, pad_mode="constant", return_complex=True
    )


def _magnitudes(mel: Tensor, config: MelConfig) -> Tensor:
    """Find non-negative magnitudes (frequencies, frames) that the filters map to `mel`."""
    filters = _filters(config)[0].to(mel.device)
    # Samples lie in [-1, 1], so a larger value can only come from a diverged model.
    target = mel.T.float().nan_to_num(math.log(FLOOR)).clamp(math.log(FLOOR), 8).exp()
    spread = (filters / filters.sum(dim=0).clamp(min=1e-8)).T
    magnitudes = spread @ target
    for _ in range(_UNMIXING_ROUNDS):
        magnitudes *= spread @ (target / (filters @ magnitudes).clamp(min=1e-8))
    return magnitudes


def griffin_lim(mel: Tensor, config: MelConfig, iterations: int = 32) -> np.ndarray:
    """Turn a spectrogram (frames, bins) into samples in [-1, 1], the same ones on every call."""
    magnitudes = _magnitudes(mel, config)
    window = torch.hann_window(config.window, device=mel.device)
    length = len(mel) * config.hop - 1  # One more sample would give one more frame.

    def invert(phases: Tensor) -> Tensor:
        spectrum = magnitudes * phases.sgn()
        return torch.istft(spectrum, config.window, config.hop, window=window, length=length)

    angles = torch.rand(magnitudes.shape, generator=torch.Generator().manual_seed(0))
    phases = previous = torch.exp(2j * math.pi * angles).to(mel.device)
    for iteration in range(iterations):
        rebuilt = _stft(invert(phases), config)
        phases = rebuilt + _MOMENTUM * (rebuilt - previous) if iteration else rebuilt
        previous = rebuilt
    samples = invert(phases)
    return (samples / samples.abs().max().clamp(min=1)).cpu().numpy()
