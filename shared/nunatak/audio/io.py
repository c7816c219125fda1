"""Reads audio files of any format, rate and channel count as mono samples.

PyAV is imported only when a file is decoded, so that stored features train without it.
"""

import functools
import logging
import math
import os
import re
import wave
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nunatak.audio.container import CUT_SHORT, DAMAGED, AudioError
from nunatak.files import file_state

if TYPE_CHECKING:
    from nunatak.audio.decoder import AudioDecoder

logger = logging.getLogger(__name__)

# Content cannot show that a damaged file was meant as a recording, but these names do.
_NAMED_LIKE_AUDIO = re.compile(
    r"\.(wav|flac|mp[34]|og[ga]|opus|m4a|aac|amr|wma|aiff?|au|caf|sph|w64|mov|mkv|webm)",
    re.IGNORECASE,
)
RESAMPLING_REACH = 10  # half-width of the filter, in samples at the lower rate
_KEPT_OPEN = 16
# LRU cache that keeps long recordings open between their segments.
_open_recordings: dict[tuple[Path, object], "AudioDecoder"] = {}
# A forked process would share their file offsets with its parent.
os.register_at_fork(after_in_child=_open_recordings.clear)


class AudioInfo(NamedTuple):
    """The size of a recording. `samples` counts those of one channel."""

    sample_rate: int
    samples: int
    channels: int


def open_audio(path: Path, seconds: float | None = None) -> "AudioDecoder":
    from nunatak.audio.decoder import AudioDecoder

    return AudioDecoder(path, seconds)


def warn_of_other_tracks(audio: "AudioDecoder") -> None:
    if audio.tracks > 1:
        logger.warning(
            "%s has %d audio tracks; only its main one is read.", audio.path, audio.tracks
        )


def holds_audio(path: Path) -> bool:
    """Whether a file in a folder is a recording, and not a transcript or a picture.

    Any file with decodable audio counts, whatever its name. So does one that is damaged or has an
    audio extension, so that reading it reports the fault instead of skipping it.
    """
    if _NAMED_LIKE_AUDIO.fullmatch(path.suffix):
        return True
    try:
        open_audio(path).close()
    except AudioError as error:
        return error.cause in DAMAGED
    return True


def audio_info(path: Path) -> AudioInfo:
    """Measure a recording, or raise an AudioError that says why it cannot be read."""
    # Starting FFmpeg costs more than all else for a short clip. A 16-bit WAV file whose samples
    # fill it to the last byte has proved its header right, and does not need it.
    with suppress(wave.Error, EOFError, OSError, RuntimeError):
        if path.is_file():
            with path.open("rb") as file, wave.open(file) as wav:
                channels, width, rate, samples = wav.getparams()[:4]
                size = file.tell() + samples * channels * width
                if width == 2 and rate and samples and size == path.stat().st_size:
                    return AudioInfo(sample_rate=rate, samples=samples, channels=channels)
    with closing(open_audio(path)) as audio:
        warn_of_other_tracks(audio)
        return AudioInfo(
            sample_rate=audio.sample_rate, samples=audio.measure(), channels=audio.channels
        )


def length_tolerance(rate: int) -> float:
    """Return by how many seconds decoders may differ, as some keep the last frame's padding."""
    return max(0.1, 2048 / rate)


def read_channels(
    path: Path, start: float = 0.0, duration: float | None = None, *, length: float | None = None
) -> tuple[np.ndarray, int]:
    """Return (channels, samples) in float32, and their rate.

    The three times are in seconds. `length` is that of the whole file, if it is known.
    """
    key = (path, file_state(path))
    audio = _open_recordings.pop(key, None) or open_audio(path, length)
    rate = audio.sample_rate
    count = None if duration is None else round(duration * rate)
    try:
        samples = audio.read(round(start * rate), count)
    except BaseException:
        audio.close()
        raise
    if duration is None or duration == length:
        audio.close()
    else:
        _open_recordings[key] = audio
        if len(_open_recordings) > _KEPT_OPEN:
            _open_recordings.pop(next(iter(_open_recordings))).close()
    if samples.shape[1] < max(1, (count or 0) - length_tolerance(rate) * rate):
        raise AudioError(path, CUT_SHORT)
    if not np.isfinite(samples).all():
        raise AudioError(path, "the audio holds NaN or infinite samples")
    return samples, rate


def read_audio(
    path: Path, sample_rate: int, start: float = 0.0, duration: float | None = None
) -> np.ndarray:
    """Return mono float32 samples in [-1, 1] at `sample_rate`. The times are in seconds."""
    samples, rate = read_channels(path, start, duration)
    return resample(to_mono(samples), rate, sample_rate)


def channels_cancel(samples: np.ndarray) -> bool:
    """Whether a downmix of (channels, samples) cancels, as with a phase-inverted microphone.

    The average of unrelated channels keeps 1/channels of their power. Under half of that is a loss.
    """
    channels = len(samples)
    if channels == 1:
        return False
    return bool(samples.mean(axis=0).var() < samples.var(axis=1).mean() / channels / 2)


def to_mono(samples: np.ndarray) -> np.ndarray:
    """Average (channels, samples), or take the loudest channel if they would cancel."""
    if channels_cancel(samples):
        return samples[samples.var(axis=1).argmax()].copy()
    return samples.mean(axis=0)


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    if rate == new_rate:
        return samples
    from scipy.signal import resample_poly  # It is slow to import, and seldom needed.

    shared = math.gcd(rate, new_rate)
    up, down = new_rate // shared, rate // shared
    taps = low_pass(max(up, down)).astype(samples.dtype)
    return resample_poly(samples, up, down, window=taps).astype(np.float32)


@functools.lru_cache(16)
def low_pass(factor: int) -> np.ndarray:
    """Design scipy's default filter once, as that takes longer than filtering a short clip."""
    from scipy.signal import firwin

    return firwin(2 * RESAMPLING_REACH * factor + 1, 1 / factor, window=("kaiser", 5.0))
