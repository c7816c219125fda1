"""Images and audio that a task logs at validation."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import soundfile

from nunatak.files import atomic_write

# This file in exp/ has a line for each validation, with its media files and their captions.
MEDIA_LOG = "media.jsonl"


@dataclass(frozen=True)
class Picture:
    """An image that a task shows at validation."""

    suffix: ClassVar[str] = ".png"

    pixels: np.ndarray  # (height, width, 3), uint8
    caption: str = ""

    def save(self, path: Path) -> None:
        from matplotlib.image import imsave  # It is slow to import.

        buffer = io.BytesIO()
        imsave(buffer, self.pixels, format="png")
        with atomic_write(path) as file:
            file.write(buffer.getbuffer())


@dataclass(frozen=True)
class Sound:
    """A mono recording, such as a synthesised sentence."""

    suffix: ClassVar[str] = ".wav"

    samples: np.ndarray  # in [-1, 1]
    sample_rate: int
    caption: str = ""

    def to_wav(self) -> bytes:
        """Return the bytes of a WAV file with 16-bit samples."""
        buffer = io.BytesIO()
        soundfile.write(buffer, self.samples, self.sample_rate, "PCM_16", format="WAV")
        return buffer.getvalue()

    def save(self, path: Path) -> None:
        with atomic_write(path) as file:
            file.write(self.to_wav())  # libsndfile would swallow the error of a full disk.


Sample = str | Picture | Sound
