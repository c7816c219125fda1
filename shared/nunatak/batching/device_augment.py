"""Features and augmentation for a whole batch at once, on the training device.

Workers only read, and draw the random choices that the plain path draws. A cut therefore gets the
same features either way, to rounding, whatever else is in its batch.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from lhotse.features.kaldi.layers import Wav2LogFilterBank
from torch import Tensor

from nunatak.audio.fbank import FeatureConfig
from nunatak.batching.batch import Batch

_FILTER_ZEROS = 10  # on each side of the resampling filter, as in scipy's resample_poly


@dataclass(frozen=True)
class RawBatch:
    """A batch that has yet to get its features. `parts` have a row for each real cut.

    source, source_lengths: samples or stored features. speeds: per cent. lengths: frames wanted.
    noise, noise_gains: if the batch has noise; a gain of 0 is none.
    times: where each frame is taken from. frame_masks, bin_masks: (rows, views, frames or bins).
    """

    batch: Batch
    config: FeatureConfig
    speeds: tuple[int, ...]  # those that occur
    parts: dict[str, Tensor]

    def pin_memory(self) -> "RawBatch":
        parts = {name: part.pin_memory() for name, part in self.parts.items()}
        return replace(self, batch=self.batch.pin_memory(), parts=parts)

    def to(self, device: torch.device) -> "RawBatch":
        parts = {name: part.to(device, non_blocking=True) for name, part in self.parts.items()}
        return replace(self, batch=self.batch.to(device), parts=parts)

    def finish(self) -> Batch:
        rows, frames, _ = self.batch.features.shape
        if not self.parts:
            empty = self.batch.features.new_zeros(rows, frames, self.config.num_mel_bins)
            return replace(self.batch, features=empty)
        with _exact_products():
            views = [F.pad(view, (0, 0, 0, 0, 0, rows - len(view))) for view in self._views(frames)]
        return replace(self.batch, features=views[0], second_view=(*views, None)[1])

    def _views(self, frames: int) -> list[Tensor]:
        parts, config = self.parts, self.config
        x, counts, lengths = parts["source"], parts["source_lengths"], parts["lengths"]
        if x.ndim == 2:
            x, counts = fbank(*change_speed(x, counts, parts["speeds"], self.speeds), config)
        elif self.speeds != (100,):
            x = _shift_pitch(x, parts["speeds"], config)
        steps = torch.arange(frames, device=x.device, dtype=torch.float64)
        is_real = (steps < lengths[:, None])[:, :, None]
        x = _sample(x, (steps + 0.5) * counts[:, None] / lengths[:, None] - 0.5, counts) * is_real
        if "noise" in parts:
            x = _mix_noise(x, parts["noise"], parts["noise_gains"], is_real)
        if "times" not in parts:
            return [x]
        x = _sample(x, parts["times"], lengths) * is_real
        fill = x.sum(dim=1, keepdim=True) / lengths[:, None, None]
        level = fill.mean(dim=2, keepdim=True)
        masks = zip(parts["frame_masks"].unbind(1), parts["bin_masks"].unbind(1), strict=True)
        return [
            torch.where(in_time[:, :, None], fill, torch.where(in_bins[:, None], level, x))
            * is_real
            for in_time, in_bins in masks
        ]


@contextmanager
def _exact_products() -> Iterator[None]:
    """TF32 keeps ten bits, whose noise would fill the quiet bins."""
    matmul = torch.backends.cuda.matmul
    was_allowed, matmul.allow_tf32 = matmul.allow_tf32, False
    try:
        yield
    finally:
        matmul.allow_tf32 = was_allowed


@functools.cache
def _resampler(speed: int, device: torch.device) -> tuple[Tensor, int, int]:
    """A matrix from a window of samples to a block of new ones; the window's lead and its hop."""
    from scipy.signal import firwin

    up, down = 100 // math.gcd(speed, 100), speed // math.gcd(speed, 100)
    half = _FILTER_ZEROS * max(up, down)
    taps = up * firwin(2 * half + 1, 1 / max(up, down), window=("kaiser", 5.0))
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
def _filterbank(config: FeatureConfig, device: torch.device) -> Wav2LogFilterBank:
    return Wav2LogFilterBank(config.sample_rate, num_filters=config.num_mel_bins).to(device)


def fbank(samples: Tensor, counts: Tensor, config: FeatureConfig) -> tuple[Tensor, Tensor]:
    """lhotse's features (rows, frames, bins) of (rows, samples), and each row's frames."""
    window, shift = config.sample_rate // 40, config.sample_rate // 100
    # Alone, a cut is mirrored at its end. Here that end lies within the row.
    places = torch.arange(samples.size(1) + window, device=samples.device)
    ends = counts.clamp(min=window)[:, None]
    places = torch.where(places < ends, places, 2 * ends - 1 - places).clamp(min=0)
    mirrored = F.pad(samples, (0, window)).gather(1, places) * (places < counts[:, None])
    frames = ((counts + shift // 2) // shift).clamp(min=1)
    return _filterbank(config, samples.device)(mirrored), frames


def _sample(x: Tensor, positions: Tensor, counts: Tensor) -> Tensor:
    """Linear interpolation along dimension 1, within each row's count."""
    last = counts[:, None] - 1
    positions = positions.clamp(min=0).minimum(last)
    low = positions.long()
    below, above = (
        x.gather(1, places[:, :, None].expand(-1, -1, x.size(2)))
        for places in (low, (low + 1).minimum(last))
    )
    return below + (above - below) * (positions - low).float()[:, :, None]


@functools.cache
def _pitch_sources(config: FeatureConfig, device: torch.device) -> Tensor:
    """(201, bins): for each speed in per cent, the bin that each bin is taken from."""
    centres = config.bin_frequencies()
    speeds = np.maximum(1, np.arange(201))[:, None] / 100
    return torch.tensor(np.interp(centres / speeds, centres, range(len(centres))), device=device)


def _shift_pitch(x: Tensor, speeds: Tensor, config: FeatureConfig) -> Tensor:
    sources = _pitch_sources(config, x.device)[speeds]
    return _sample(x.transpose(1, 2), sources, torch.full_like(speeds, x.size(2))).transpose(1, 2)


def _mix_noise(x: Tensor, noise: Tensor, gains: Tensor, is_real: Tensor) -> Tensor:
    speech_power, noise_power = x.exp() * is_real, noise.exp() * is_real
    ratios = speech_power.sum(dim=(1, 2)) / noise_power.sum(dim=(1, 2))
    mixed = (speech_power + (gains * ratios)[:, None, None] * noise_power).log()
    return torch.where(is_real & (gains > 0)[:, None, None], mixed, x)
