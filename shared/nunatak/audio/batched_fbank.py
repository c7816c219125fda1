"""Resampling and filterbanks for a whole padded batch at once, on any device."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from lhotse.features.kaldi.layers import Wav2LogFilterBank
from torch import Tensor

from nunatak.audio.io import RESAMPLING_REACH, low_pass


@contextmanager
def exact_products() -> Iterator[None]:
    """Disable TF32, whose 10-bit mantissa would fill the quiet bins with rounding noise."""
    matmul = torch.backends.cuda.matmul
    was_allowed, matmul.allow_tf32 = matmul.allow_tf32, False
    try:
        yield
    finally:
        matmul.allow_tf32 = was_allowed


@functools.cache
def _resampler(speed: int, device: torch.device) -> tuple[Tensor, int, int]:
    """The polyphase filter as a (window, block) matrix, with its left padding and its hop."""
    up, down = 100 // math.gcd(speed, 100), speed // math.gcd(speed, 100)
    half = RESAMPLING_REACH * max(up, down)
    taps = up * low_pass(max(up, down))
    lead = half // up
    inputs = np.arange(-lead, down + lead + 1)[:, None]
    places = np.arange(up) * down - inputs * up + half
    matrix = np.where((places >= 0) & (places <= 2 * half), taps.take(places, mode="clip"), 0)
    return torch.tensor(matrix, dtype=torch.float32, device=device), lead, down


def change_speed(
    samples: Tensor, counts: Tensor, speeds: Tensor, occurring: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Resample (rows, samples), which is zero beyond `counts`, to each row's speed in per cent."""
    width = -(-samples.size(1) * 100 // min(occurring))
    result = F.pad(samples, (0, width - samples.size(1)))
    for speed in set(occurring) - {100}:
        matrix, lead, hop = _resampler(speed, samples.device)
        windows = F.pad(samples, (lead, len(matrix))).unfold(1, len(matrix), hop)
        changed = (windows @ matrix).flatten(1)
        changed = F.pad(changed, (0, width - changed.size(1)))
        result = torch.where(speeds[:, None] == speed, changed, result)
    return result, (counts * 100 + speeds - 1) // speeds


@functools.cache
def _filterbank(rate: int, bins: int, device: torch.device) -> Wav2LogFilterBank:
    return Wav2LogFilterBank(rate, num_filters=bins).to(device)


def fbank(samples: Tensor, counts: Tensor, rate: int, bins: int) -> Tensor:
    """Kaldi's filterbanks (rows, frames, bins) of padded (rows, samples)."""
    window = rate // 40
    # Alone, a cut is mirrored at its end. Here that end lies within the row.
    places = torch.arange(samples.size(1) + window, device=samples.device)
    ends = counts.clamp(min=window)[:, None]
    places = torch.where(places < ends, places, 2 * ends - 1 - places).clamp(min=0)
    mirrored = F.pad(samples, (0, window)).gather(1, places) * (places < counts[:, None])
    return _filterbank(rate, bins, samples.device)(mirrored)
