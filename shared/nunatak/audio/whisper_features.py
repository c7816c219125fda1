"""The log-mel features on which Whisper was trained (Radford et al., 2022)."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nunatak.audio.features import Features
from nunatak.audio.slaney import slaney_filters

_WINDOW, _HOP = 400, 160  # samples at 16 kHz
_BLOCK = 80  # The greatest common divisor of the window and the hop.
_MIN_ENERGY = 1e-16  # Only keeps the logarithm finite. The encoder has its own floor.


@dataclass(frozen=True)
class WhisperFeatures(Features):
    """The natural log of the power in each mel bin. The encoder scales it as Whisper does."""

    num_mel_bins: int = 80
    filters: str = "whisper"  # Sets these apart from Kaldi's filterbanks in a checkpoint.

    @property
    def width(self) -> int:
        return self.num_mel_bins

    def extract_batch(self, samples: Tensor, counts: Tensor) -> Tensor:
        is_real = torch.arange(samples.size(1), device=samples.device) < counts[:, None]
        return whisper_log_mel(samples, self.num_mel_bins, is_real)

    def extract(self, samples: np.ndarray) -> np.ndarray:
        features = whisper_log_mel(torch.from_numpy(samples)[None], self.num_mel_bins)
        return features[0, : self.num_frames(len(samples))].numpy()


@functools.cache
def _matrices(bins: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a windowed Fourier transform as real numbers, and the mel filters that follow it."""
    transform = np.fft.rfft(np.diag(np.hanning(_WINDOW + 1)[:-1]))  # (samples, frequencies)
    filters = slaney_filters(_WINDOW, bins)
    fourier, mel = np.hstack([transform.real, transform.imag]), np.tile(filters, 2).T
    return torch.tensor(fourier).float().to(device), torch.tensor(mel).float().to(device)


def whisper_log_mel(samples: Tensor, bins: int, is_real: Tensor | None = None) -> Tensor:
    """Map (rows, samples) to (rows, frames, bins). Frame t is centred on sample 160 t.

    `is_real` marks the samples that are not padding. Silence follows those, as it does for Whisper,
    and there are a few frames to spare. The DC offset is removed, as sherpa-onnx always does.
    This uses only products and slices, so that it exports to ONNX.
    """
    weights = torch.ones_like(samples) if is_real is None else is_real.float()
    mean = (samples * weights).sum(dim=1, keepdim=True) / weights.sum(dim=1, keepdim=True).clamp(
        min=1
    )
    samples = (samples - mean) * weights
    fourier, mel = _matrices(bins, samples.device)
    padded = F.pad(samples, (0, _WINDOW + _HOP))
    padded = torch.cat([padded[:, 1 : _WINDOW // 2 + 1].flip(1), padded], dim=1)
    blocks = padded[:, : padded.size(1) // _HOP * _HOP].reshape(samples.size(0), -1, _BLOCK)
    count = _WINDOW // _BLOCK
    windows = torch.cat([blocks[:, i : i - count : _HOP // _BLOCK] for i in range(count)], dim=2)
    return ((windows @ fourier).square() @ mel).clamp(min=_MIN_ENERGY).log()
