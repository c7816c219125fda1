"""Files, folders and arrays as overlapping windows of mono samples, read a window at a time."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nunatak.audio.io import AudioError, open_audio, resample
from nunatak.errors import UserError

AUDIO_SUFFIXES = {
    *(".m4a", ".aac", ".amr", ".wma", ".mp4", ".mov", ".mkv", ".webm"),
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus"),
    *(".aif", ".aiff", ".au", ".caf", ".sph", ".w64"),
}
SAMPLE_RATES = range(1000, 768_001)
_MAX_CHANNELS = 64


class Window(NamedTuple):
    samples: np.ndarray  # mono, at the model's rate
    start: float  # seconds into the recording
    is_last: bool


class Windowing(NamedTuple):
    sample_rate: int
    seconds: float
    step: float  # seconds from one start to the next
    whole_seconds: float = 0  # a recording no longer than this is one window


def audio_files(folder: str) -> list[str]:
    """The audio below a folder, in order, without hidden files."""

    def fail(error: OSError) -> None:
        found.append(error.filename)  # reading it will say what is wrong

    found: list[str] = []
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        is_new = os.path.realpath(parent) not in seen  # links can form a loop
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if is_new and name[0] != ".")
        found += (
            os.path.join(parent, name)
            for name in names
            if is_new and name[0] != "." and Path(name).suffix.lower() in AUDIO_SUFFIXES
        )
    return sorted(found)


def file_windows(name: str, windowing: Windowing) -> Iterator[Window]:
    path = Path(name)
    if path.is_dir():
        why = "holds no audio file" if os.access(path, os.R_OK) else "cannot be read"
        raise UserError(f"{name}: this folder {why}. Name the files, or another folder.")
    if not path.exists():
        raise UserError(f"{name}: there is no such file. Check the path.")
    with open_audio(path) as file:
        if file.samplerate not in SAMPLE_RATES:
            raise AudioError(path, f"a sample rate of {file.samplerate} Hz is not plausible")
        yield from _windows(
            lambda count: file.read(count, "float32", always_2d=True).mean(axis=1),
            file.samplerate,
            windowing,
            lambda cause: AudioError(path, cause),
        )


def array_windows(array: Any, rate: int | None, windowing: Windowing) -> Iterator[Window]:
    """`array` is (samples,), (samples, channels) or (channels, samples), in floats or PCM."""
    if rate is None or rate not in SAMPLE_RATES:
        raise UserError(f"an array needs its rate in Hz, such as sample_rate=16000, not {rate}.")
    samples = np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)
    if samples.ndim == 1:
        samples = samples[:, None]
    is_audio = samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32)
    if samples.ndim != 2 or min(samples.shape) > _MAX_CHANNELS or not is_audio:
        raise UserError(
            f"an array of {samples.dtype} with shape {samples.shape} is not audio. Give floats in "
            f"[-1, 1], int16 or int32, with one axis of time and at most {_MAX_CHANNELS} channels."
        )
    rest = samples.T if samples.shape[0] < samples.shape[1] else samples
    scale = 1 if samples.dtype.kind == "f" else -1 / np.iinfo(samples.dtype).min

    def read(count: int) -> np.ndarray:
        nonlocal rest
        block, rest = rest[:count], rest[count:]
        return block.mean(axis=1, dtype=np.float32) * scale if block.size else np.empty(0)

    yield from _windows(read, int(rate), windowing, lambda cause: UserError(f"an array: {cause}."))


def _windows(
    read: Callable[[int], np.ndarray],
    rate: int,
    windowing: Windowing,
    fault: Callable[[str], UserError],
) -> Iterator[Window]:
    size = round(windowing.seconds * rate)
    whole = max(size, round(windowing.whole_seconds * rate))
    samples, number = read(whole + 1), 0  # the extra sample shows whether more follows
    size = whole if len(samples) <= whole else size
    if not len(samples):
        raise fault("the audio is empty")
    while True:
        if not np.isfinite(samples).all():
            raise fault("the audio holds NaN or infinite samples")
        start, is_last = number * windowing.step, len(samples) <= size
        yield Window(resample(samples[:size], rate, windowing.sample_rate), start, is_last)
        if is_last:
            return
        number += 1
        advance = round(number * windowing.step * rate) - round(start * rate)
        samples = np.concatenate([samples[advance:], read(advance)], dtype=np.float32)
