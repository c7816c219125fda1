"""The normalised log-mel features on which NVIDIA NeMo's models, such as Parakeet, were trained."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nunatak.audio.features import Features
from nunatak.audio.slaney import slaney_filters

HOP, FFT_SIZE, WINDOW = 160, 512, 400  # samples at 16 kHz
PREEMPHASIS = 0.97
_ADDED_ENERGY, _ADDED_DEVIATION = 2**-24, 1e-5


@dataclass(frozen=True)
class NemoFeatures(Features):
    """Each bin has zero mean and unit variance over the utterance."""

    rounds_down: ClassVar[bool] = True
    is_nemo: ClassVar[bool] = True

    num_mel_bins: int = 80
    filters: str = "nemo"  # Sets these apart from Kaldi's filterbanks in a checkpoint.

    @property
    def width(self) -> int:
        return self.num_mel_bins

    def extract_batch(self, samples: Tensor, counts: Tensor) -> Tensor:
        window, filters = _window_and_filters(self.num_mel_bins, samples.device)
        samples = F.pad(samples, (1, HOP))
        samples = samples[:, 1:] - PREEMPHASIS * samples[:, :-1]
        samples = samples * (torch.arange(samples.size(1), device=counts.device) < counts[:, None])
        spectra = torch.stft(
            samples, FFT_SIZE, HOP, WINDOW, window, pad_mode="constant", return_complex=True
        )
        power = (spectra.real.square() + spectra.imag.square()).transpose(1, 2)
        x = (power @ filters + _ADDED_ENERGY).log()
        x = x - x[:, :1]  # An empty bin is then exactly zero, with no rounding error to amplify.
        frames = (counts // HOP).clamp(min=1)[:, None, None]
        is_real = torch.arange(x.size(1), device=x.device)[:, None] < frames
        x = (x - (x * is_real).sum(dim=1, keepdim=True) / frames) * is_real
        deviation = (x.square().sum(dim=1, keepdim=True) / (frames - 1).clamp(min=1)).sqrt()
        return x / (deviation + _ADDED_DEVIATION)

    def extract(self, samples: np.ndarray) -> np.ndarray:
        features = self.extract_batch(torch.from_numpy(samples)[None], torch.tensor([len(samples)]))
        return features[0, : self.num_frames(len(samples))].numpy()


@functools.cache
def _window_and_filters(bins: int, device: torch.device) -> tuple[Tensor, Tensor]:
    window, filters = np.hanning(WINDOW), slaney_filters(FFT_SIZE, bins).T
    return torch.tensor(window).float().to(device), torch.tensor(filters).float().to(device)
