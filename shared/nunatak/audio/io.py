"""Audio files of any rate, channel count and common format, as mono samples."""

import math
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from nunatak.errors import UserError, describe

_UNKNOWN_WAV_SIZE = 0x7F000000  # programs that write to a pipe leave a size above this
_NAMED_LIKE_AUDIO = {".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".mp4", ".mkv", ".webm"}


class AudioError(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}. Restore the file, or convert it to WAV or FLAC."


class AudioInfo(NamedTuple):
    sample_rate: int
    samples: int
    channels: int


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    """libsndfile reads WAV, FLAC, MP3, Ogg and Opus; ffmpeg, if installed, converts the rest."""
    with ExitStack() as stack:
        try:
            file = soundfile.SoundFile(os.fsencode(path))  # as bytes, a name need not be UTF-8
        except (soundfile.LibsndfileError, TypeError):  # TypeError: a .raw file has no header
            is_native = path.suffix.lower() in (".wav", ".flac")
            if is_native or not shutil.which("ffmpeg"):
                hint = "" if is_native else " (M4A and video need ffmpeg)"
                raise AudioError(path, f"unreadable, or not audio{hint}") from None
            # On disk, so that a long recording can be read a block at a time.
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "audio.w64")
            source = ["-protocol_whitelist", "file", "-i", f"file:{path}"]
            command = ["ffmpeg", "-nostdin", *source, "-vn", str(copy)]
            if subprocess.run(command, capture_output=True).returncode:
                cause = f"unreadable, not audio, or too large for {tempfile.gettempdir()}"
                raise AudioError(path, cause) from None
            file = soundfile.SoundFile(copy)
        yield stack.enter_context(file)


@contextmanager
def open_audio(path: Path) -> Iterator[soundfile.SoundFile]:
    if not path.is_file():
        raise AudioError(path, "the audio file is missing")
    if path.stat().st_size == 0:
        raise AudioError(path, "the audio file is empty")
    try:
        with _opened(path) as file:
            sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
            # A header that is off by under a hundredth is a sloppy writer's, not a lost tail.
            if sizes and int(sizes[2]) * 1.01 < int(sizes[1]) < _UNKNOWN_WAV_SIZE:
                raise AudioError(path, "the audio file is cut short")
            if file.frames == 0:
                raise AudioError(path, "the audio file is empty")
            yield file
    except (soundfile.LibsndfileError, OSError) as error:
        raise AudioError(path, f"unreadable audio ({describe(error)})") from None


def holds_audio(path: Path) -> bool:
    """Whether a file in a folder is a recording, and not a transcript, a picture or the like.

    Any file with decodable audio is one, whatever its name. So is a file that is named like a
    recording, so that a damaged one is reported when it is read and is not passed over.
    """
    if path.suffix.lower() in _NAMED_LIKE_AUDIO:
        return True
    import av

    if not path.is_file():
        return False
    try:
        with (
            path.open("rb") as file,
            av.open(
                file, options={"protocol_whitelist": "none"}, metadata_errors="ignore"
            ) as media,
        ):
            return bool(media.streams.audio) and any(media.decode(audio=0))
    except (av.FFmpegError, OSError):
        return False


def audio_info(path: Path) -> AudioInfo:
    with open_audio(path) as file:
        return AudioInfo(file.samplerate, file.frames, file.channels)


def read_audio(
    path: Path, sample_rate: int, start: float = 0.0, duration: float | None = None
) -> np.ndarray:
    """Mono float32 samples in [-1, 1] at `sample_rate`. `start` and `duration` are seconds."""
    with open_audio(path) as file:
        rate = file.samplerate
        if start:
            file.seek(round(start * rate))
        count = -1 if duration is None else round(duration * rate)
        samples = file.read(count, dtype="float32", always_2d=True).mean(axis=1)
    if len(samples) == 0 or len(samples) < count - rate // 10:  # MP3 lengths are estimates
        raise AudioError(path, "the audio file is cut short")
    if not np.isfinite(samples).all():
        raise AudioError(path, "the audio holds NaN or infinite samples")
    return resample(samples, rate, sample_rate)


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    if rate == new_rate:
        return samples
    from scipy.signal import resample_poly  # slow to import, and seldom needed

    shared = math.gcd(rate, new_rate)
    return resample_poly(samples, new_rate // shared, rate // shared).astype(np.float32)
