"""Reads files and arrays as overlapping windows of mono samples, a window at a time."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nunatak.audio.channels import Channel, ChannelComparison, take_channel
from nunatak.audio.io import (
    AudioError,
    holds_audio,
    open_audio,
    resample,
    warn_of_other_tracks,
)
from nunatak.errors import UserError, first_few

logger = logging.getLogger(__name__)

SAMPLE_RATES = range(1000, 768_001)
_MAX_CHANNELS = 64
_COMPARED_SECONDS = 10  # Channels are compared in blocks of this length.


class Window(NamedTuple):
    """A chunk of a recording that goes through the model in one pass."""

    samples: np.ndarray  # mono
    sample_rate: int
    start: float  # offset into the recording, in seconds
    is_last: bool


class Windowing(NamedTuple):
    """How recordings are cut into windows."""

    sample_rate: int | None  # None keeps each recording's own.
    seconds: float
    step: float  # hop between windows, in seconds
    whole_seconds: float = 0  # A recording no longer than this is one window.


class Sound(NamedTuple):
    """An open file, or an array."""

    name: str
    read: Callable[[int, int], np.ndarray]  # (first, count) gives (channels, count), or fewer.
    sample_rate: int
    is_one_source: bool  # true of mono, and of a surround mix
    fault: Callable[[str], UserError]

    def _finite(self, first: int, count: int) -> np.ndarray:
        samples = self.read(first, count)
        if not np.isfinite(samples).all():
            raise self.fault("the audio holds NaN or infinite samples")
        return samples

    def channels(self, wanted: Channel | None) -> list[Channel]:
        """The `wanted` channel, or else one for each source of speech, which takes a pass."""
        if wanted is not None or self.is_one_source:
            return ["mix" if wanted is None else wanted]
        count, size = len(self.read(0, 1)), _COMPARED_SECONDS * self.sample_rate
        comparison = ChannelComparison(self.sample_rate, count)
        for first in itertools.count(0, size):
            comparison.add(block := self._finite(first, size))
            if block.shape[1] < size:
                break
        distinct = sorted(comparison.distinct())
        # Several microphones on one source are averaged, but silence or noise is not mixed in.
        return [*distinct] if len(distinct) > 1 or len(comparison.speaking()) == 1 else ["mix"]

    def windows(self, windowing: Windowing, channel: Channel = "mix") -> Iterator[Window]:
        rate = self.sample_rate
        size = round(windowing.seconds * rate)
        whole = max(size, round(windowing.whole_seconds * rate))
        if self.read(0, whole + 1).shape[1] <= whole:
            size = whole
        for number in itertools.count():
            start = number * windowing.step
            samples = self._finite(round(start * rate), size + 1)  # One more shows if more follow.
            if not samples.size:
                raise self.fault("the audio is empty")
            new_rate, is_last = windowing.sample_rate or rate, samples.shape[1] <= size
            mono = resample(take_channel(samples[:, :size], channel, self.name), rate, new_rate)
            yield Window(samples=mono, sample_rate=new_rate, start=start, is_last=is_last)
            if is_last:
                return


def audio_files(folder: str) -> list[str]:
    """List the recordings below a folder, in order and less hidden ones. Log its other files."""

    def fail(error: OSError) -> None:
        found.append(error.filename)  # Reading it will say what is wrong.

    found: list[str] = []
    others: list[str] = []
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if os.path.realpath(parent) in seen:  # Links can form a loop.
            folders.clear()
            continue
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (os.path.join(parent, name) for name in names if not name.startswith(".")):
            is_wanted = not os.access(path, os.R_OK) or holds_audio(Path(path))
            (found if is_wanted else others).append(path)
    if others:
        # Files of a rare kind come first, so that a broken recording is not lost among transcripts.
        kinds = Counter(Path(path).suffix for path in others)
        others.sort(key=lambda path: (kinds[Path(path).suffix], path))
        logger.info("Skipping files without audio, %d in all: %s", len(others), first_few(others))
    return sorted(found)


@contextmanager
def file_sound(name: str) -> Iterator[Sound]:
    path = Path(name)
    if path.is_dir():
        why = "holds no audio file" if os.access(path, os.R_OK) else "cannot be read"
        raise UserError(f"{name}: this folder {why}. Name the files, or another folder.")
    if not path.exists():
        raise UserError(f"{name}: there is no such file. Check the path.")
    with closing(open_audio(path)) as audio:
        if audio.sample_rate not in SAMPLE_RATES:
            raise AudioError(path, f"a sample rate of {audio.sample_rate} Hz is not plausible")
        warn_of_other_tracks(audio)
        is_one = audio.channels == 1 or audio.is_surround
        yield Sound(name, audio.read, audio.sample_rate, is_one, partial(AudioError, path))


def as_array(samples: Any) -> np.ndarray:
    """A caller's samples, which may be a tensor on any device."""
    return np.asarray(samples.detach().cpu() if hasattr(samples, "detach") else samples)


def sample_scale(dtype: np.dtype) -> float | None:
    """The factor that brings samples of this type into [-1, 1], or None if it is not for audio."""
    if dtype.kind == "f":
        return 1
    return -1 / np.iinfo(dtype).min if dtype in (np.int16, np.int32) else None


def array_sound(array: Any, rate: int | None) -> Sound:
    """Take floats or PCM of shape (samples,), (samples, channels) or (channels, samples)."""
    if rate is None or rate not in SAMPLE_RATES:
        raise UserError(f"an array needs its rate in Hz, such as sample_rate=16000, not {rate}.")
    samples = as_array(array)
    if samples.ndim == 1:
        samples = samples[:, None]
    scale = sample_scale(samples.dtype)
    if samples.ndim != 2 or min(samples.shape) > _MAX_CHANNELS or scale is None:
        raise UserError(
            f"an array of {samples.dtype} with shape {samples.shape} is not audio. Give floats in "
            f"[-1, 1], int16 or int32, with one axis of time and at most {_MAX_CHANNELS} channels."
        )
    channels = samples if 0 < samples.shape[0] < samples.shape[1] else samples.T

    def read(first: int, count: int) -> np.ndarray:
        return channels[:, first : first + count].astype(np.float32, order="C") * scale

    def fault(cause: str) -> UserError:
        return UserError(f"an array: {cause}.")

    return Sound("an array", read, int(rate), len(channels) < 2, fault)
