"""Streaming feature extraction, with the same output as offline extraction."""

import math
from typing import Any

import numpy as np

from nunatak.audio.features import FRAMES_PER_SECOND, Features
from nunatak.audio.io import RESAMPLING_REACH, resample
from nunatak.audio.windows import SAMPLE_RATES, as_array, sample_scale
from nunatak.errors import UserError

_MAX_CHANNELS = 8
_LOUDEST = 1e9  # The power of a louder sample could overflow float32.


def packet_samples(packet: Any) -> np.ndarray:
    """Check floats or PCM of shape (samples,) or (samples, channels), and copy them.

    The copy is (channels, samples), in float32.
    """
    samples = as_array(packet)
    scale = sample_scale(samples.dtype)
    has_channels = samples.ndim == 2 and 0 < samples.shape[1] <= _MAX_CHANNELS
    if scale is None or not (samples.ndim == 1 or has_channels):
        raise UserError(
            f"a packet of {samples.dtype} with shape {samples.shape} is not audio. Give floats in "
            "[-1, 1], int16 or int32, as (samples,) or as (samples, channels) with at most "
            f"{_MAX_CHANNELS} channels. For bytes of PCM, use numpy.frombuffer(data, 'int16')."
        )
    with np.errstate(over="ignore"):
        samples = samples.astype(np.float32) * scale
    if not (np.abs(samples) < _LOUDEST).all():
        raise UserError(
            "the packet holds NaN, infinite or huge samples, so it was left out. Give floats in "
            "[-1, 1]; the stream goes on with the next packet."
        )
    return samples.T if has_channels else samples[None]


class LiveFeatures:
    """Buffers samples, and computes the frames that they cover on request.

    Each request reruns the offline extractor on the surrounding samples, so no filter has state and
    packet sizes cannot affect the result.
    """

    def __init__(self, sample_rate: int, config: Features) -> None:
        if sample_rate not in SAMPLE_RATES:
            raise UserError(
                f"a stream needs its rate in Hz, such as sample_rate=16000, not {sample_rate!r}."
            )
        self._rate, self._config = int(sample_rate), config
        self._shift = config.sample_rate // FRAMES_PER_SECOND
        shared = math.gcd(self._rate, config.sample_rate)
        self._up, self._down = config.sample_rate // shared, self._rate // shared
        # Half-width of the resampling filter, in input samples.
        self._reach = 0
        if self._up != self._down:
            self._reach = RESAMPLING_REACH * max(self._up, self._down) // self._up + 1
        self._packets: list[np.ndarray] = []
        self._dropped = self._received = 0  # Both count samples from the stream's start.
        self.has_ended = False

    @property
    def seconds(self) -> float:
        return self._received / self._rate

    def add(self, samples: np.ndarray) -> None:
        if len(samples):
            self._packets.append(samples)
            self._received += len(samples)

    @property
    def frames(self) -> int:
        """The number of frames that are final: no later sample can change them."""
        if self.has_ended:
            resampled = -(-self._received * self._up // self._down)
            return self._config.num_frames(resampled) if resampled else 0
        resampled = (self._received - self._reach) * self._up // self._down
        return max(0, resampled // self._shift - 1)  # A window reaches into the next frame.

    def _block_start(self, frame: int) -> int:
        """The latest input sample before this frame's context at which both rates align."""
        needed = max(0, frame - 1) * self._shift * self._down // self._up - self._reach
        return max(0, needed // self._down * self._down)

    def compute(self, first: int, end: int) -> np.ndarray:
        """Return the frames from `first` to just before `end`, which is at most `frames`."""
        if len(self._packets) > 1:
            self._packets = [np.concatenate(self._packets)]
        # A frame of margin on each side takes the mirroring that the filterbanks do at their edges.
        margin = min(first, 1)
        low, high = (first - margin) * self._shift, (end + 1) * self._shift
        start, stop = self._block_start(first), -(-high * self._down // self._up) + self._reach
        block = self._packets[0][start - self._dropped : stop - self._dropped]
        block = resample(block, self._rate, self._config.sample_rate)
        offset = start * self._up // self._down
        features = self._config.extract(block[low - offset : high - offset])
        return features[margin : margin + end - first]

    def forget_before(self, frame: int) -> None:
        """Drop the samples that only earlier frames need. Call it after `compute`."""
        start = self._block_start(frame)
        self._packets[0], self._dropped = self._packets[0][start - self._dropped :], start
