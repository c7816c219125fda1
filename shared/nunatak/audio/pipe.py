"""Reads audio from standard input as it arrives."""

import os
import sys
from collections.abc import Iterator

import av
import numpy as np

from nunatak.errors import UserError

# By default FFmpeg listens for seconds before it settles on a format.
_WITHOUT_DELAY = {"probesize": "2048", "analyzeduration": "1", "max_probe_packets": "1"}
_HOW = "Pipe in a WAV, FLAC, Ogg or MP3 stream, or give --sample-rate for bare 16-bit mono samples."


class _Arrivals:
    """Standard input, whose `read` returns what has arrived and does not wait for the rest."""

    def read(self, size: int) -> bytes:
        return os.read(sys.stdin.fileno(), size)


def piped_packets(raw_rate: int | None) -> Iterator[tuple[np.ndarray, int]]:
    """Yield float32 packets of (samples, channels), each with the rate of the first.

    With `raw_rate`, the input has no header, and is 16-bit little-endian mono at that rate.
    """
    if sys.stdin is None or sys.stdin.isatty():
        raise UserError(f"standard input is no pipe or file. {_HOW}")
    options = _WITHOUT_DELAY | ({"sample_rate": str(raw_rate)} if raw_rate else {})
    # A recorder cannot know a WAV stream's length, so the one in its header means nothing.
    options |= {"ignore_length": "1", "protocol_whitelist": "none"}
    try:
        with av.open(_Arrivals(), "r", "s16le" if raw_rate else None, options) as container:
            if not container.streams.audio:
                raise UserError(f"standard input holds no audio. {_HOW}")
            resampler = av.AudioResampler("fltp")
            for frame in container.decode(audio=0):
                for planar in resampler.resample(frame):
                    yield planar.to_ndarray().T, planar.sample_rate
    except (av.FFmpegError, ValueError) as error:  # The latter means that its rate has changed.
        cause = getattr(error, "strerror", error)
        raise UserError(f"standard input is unreadable audio ({cause}). {_HOW}") from None
