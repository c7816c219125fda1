"""Detects whether a recording's channels carry the same speech, or different speech as in a call.

Waveform correlation is not enough: two microphones in a hall hardly correlate, and crosstalk
correlates the sides of a call. Band levels work better. One source keeps a steady level ratio
between two channels, while with two sources the ratio swings towards whichever channel is active.
"""

from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nunatak.audio.io import to_mono
from nunatak.errors import UserError

if TYPE_CHECKING:
    from av import AudioLayout

Channel = int | Literal["mix"]  # Channels count from 0, as in lhotse. "mix" is their average.

_FRAME_SECONDS = 0.128  # long compared with the delay between two microphones
_OVERLAP = 4  # frame length / hop
_BAND_EDGES = range(150, 3400, 100)  # Hz; the telephone band
_LEVELS = 140  # Levels are whole decibels, and full scale is 120.
_PEAK_FRAMES = 3  # The peak level must be reached by this number of frames, to ignore clicks.
_FLOOR_QUANTILE = 0.1  # quantile of the frame levels that is taken as the noise floor
# A frame is loud if it lies this near the peak, and this far above the floor.
_BELOW_PEAK_DB, _ABOVE_FLOOR_DB = 12, 10
_INAUDIBLE_DB = 55  # A channel this far below the loudest holds only dither or crosstalk.
_MIN_LOUD_BANDS = 3  # Steady noise is loud in fewer, by chance.
_SWING_DB = 12  # Channels differ if their ratio swings by more, on average over the bands.
# With a lower GCC-PHAT peak, half that swing is enough, and a short clip needs none.
_MIN_CORRELATION = 0.2
_SHORT_SECONDS = 1.5  # A shorter clip may have no pause that shows its noise floor.
_FOLLOW_SECONDS = 0.5  # interval between decisions on live audio


def take_channel(samples: np.ndarray, channel: Channel, source: str) -> np.ndarray:
    """Return the mono samples of (channels, samples). An error names their `source`."""
    if channel == "mix":
        return to_mono(samples)
    if channel >= len(samples):
        held = "is mono" if len(samples) == 1 else f"has channels 0 to {len(samples) - 1}"
        raise UserError(f"{source} {held}, so --channel {channel} is wrong. Channels count from 0.")
    return samples[channel]


def is_surround(layout: "AudioLayout", container: str) -> bool:
    """Whether the channels are one surround mix, as in a film."""
    # FLAC calls any six channels 5.1.
    has_lfe = container != "flac" and any(channel.name == "LFE" for channel in layout.channels)
    return has_lfe and layout.nb_channels >= 6


class ChannelComparison:
    """Accumulates level statistics over blocks of any size, in constant memory."""

    def __init__(self, sample_rate: int, channels: int) -> None:
        self.followed: list[int] = []  # See `follow`.
        self._rate, self._seconds, self._judge_at = sample_rate, 0.0, _SHORT_SECONDS
        size = 64 * round(_FRAME_SECONDS * sample_rate / 64)  # An FFT of a prime size is slow.
        self._window = (np.hanning(size) * 4 / size).astype(np.float32)
        edges = [round(edge * size / sample_rate) for edge in _BAND_EDGES if edge < sample_rate / 2]
        self._edges = np.array(edges)
        self._waiting = np.zeros((channels, 0), np.float32)
        # For each channel, band and level: its frames, and the sum of every channel's level there.
        self._counts = np.zeros((channels, len(edges) - 1, _LEVELS))
        self._sums = np.zeros((*self._counts.shape, channels))
        self._cross_spectra = np.zeros((channels, channels, edges[-1]), complex)

    def add(self, samples: np.ndarray) -> None:
        """Take the next (channels, samples), which must be finite."""
        self._seconds += samples.shape[1] / self._rate
        samples, size = np.concatenate([self._waiting, samples], axis=1), len(self._window)
        self._waiting, hop = samples, size // _OVERLAP
        if samples.shape[1] < size:
            return
        frames = sliding_window_view(samples, size, axis=1)[:, ::hop]
        self._waiting = samples[:, frames.shape[1] * hop :]
        spectra = np.fft.rfft(frames * self._window)[..., : self._edges[-1]]
        self._cross_spectra += np.einsum("atf,btf->abf", spectra, spectra.conj())
        powers = np.add.reduceat(np.abs(spectra).astype(float) ** 2, self._edges[:-1], axis=2)
        levels = (120 + 10 * np.log10(powers + 1e-12)).clip(0, _LEVELS - 1).astype(int)
        bands = np.arange(levels.shape[2])
        for channel, own in enumerate(levels):  # `own` is (frames, bands).
            np.add.at(self._counts[channel], (bands, own), 1)
            np.add.at(self._sums[channel], (bands, own), levels.transpose(1, 2, 0))

    def follow(self, samples: np.ndarray) -> None:
        """`add` live audio. A channel joins `followed` once it shows speech of its own."""
        self.add(samples)
        if self._seconds >= self._judge_at:
            self.followed = self.distinct(self.followed)
            self._judge_at = self._seconds + _FOLLOW_SECONDS

    def speaking(self) -> list[int]:
        """The channels that hold more than silence or steady noise, from the loudest."""
        is_loud, peaks = self._loud_levels()
        varies = is_loud.any(axis=2).sum(axis=1) >= _MIN_LOUD_BANDS
        peaks = peaks.max(axis=1) * (varies | (self._seconds < _SHORT_SECONDS))
        least = max(0, peaks.max() - _INAUDIBLE_DB)
        return [each for each in np.argsort(-peaks, kind="stable").tolist() if peaks[each] > least]

    def distinct(self, known: list[int] | None = None) -> list[int]:
        """The loudest channel of each source of speech, after those that are `known` already."""
        is_loud, _ = self._loud_levels()
        counts = (self._counts * is_loud).sum(axis=2)
        # Where channel a is loud in a band, [a, band, b] is its mean lead over channel b.
        means = (self._sums * is_loud[..., None]).sum(axis=2) / counts.clip(1)[..., None]
        leads = np.einsum("aka->ak", means)[..., None] - means

        def differ(a: int, b: int) -> bool:
            swings = (leads[a, :, b] + leads[b, :, a])[(counts[a] > 0) & (counts[b] > 0)]
            phases = np.exp(1j * np.angle(self._cross_spectra[a, b, self._edges[0] :]))
            correlation = np.abs(np.fft.ifft(phases, 4 * len(phases))).max() * 4
            if correlation >= _MIN_CORRELATION:
                return swings.sum() > _SWING_DB * len(swings)
            return self._seconds < _SHORT_SECONDS or swings.sum() >= _SWING_DB / 2 * len(swings)

        found = list(known or [])
        for channel in self.speaking():
            if all(differ(channel, other) for other in found):
                found.append(channel)
        return found

    def _loud_levels(self) -> tuple[np.ndarray, np.ndarray]:
        """Mark the loud ones of (channels, bands, levels), and return the peaks too."""
        up_to = self._counts.cumsum(axis=2)
        total = up_to[..., -1:]
        floors = (up_to < _FLOOR_QUANTILE * total).sum(axis=2)
        peaks = (up_to <= total - _PEAK_FRAMES).sum(axis=2)
        least = np.maximum(peaks - _BELOW_PEAK_DB, floors + _ABOVE_FLOOR_DB)
        return (np.arange(_LEVELS) >= least[..., None]) & (peaks >= least)[..., None], peaks
