"""Reads audio from standard input as it arrives, until it ends or a signal ends the recording."""

import io
import logging
import math
import os
import re
import select
import signal
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import av
import numpy as np

from nunatak.audio.channels import is_surround
from nunatak.errors import UserError

logger = logging.getLogger(__name__)

# By default FFmpeg probes seconds of input before it settles on a format.
_WITHOUT_DELAY = {"probesize": "2048", "analyzeduration": "1", "max_probe_packets": "1"}
_HOW = "Pipe in a WAV, FLAC, Ogg or MP3 stream, or give --sample-rate for bare 16-bit mono samples."
_SIGNATURE = re.compile(
    rb"(RIF[FX]|RF64)....WAVE|riff\x2e\x91|FORM....AIF|fLaC|OggS|ID3[\2-\4]\0|\.snd|caff|NIST_1A"
    rb"|#!AMR|\x1a\x45\xdf\xa3|....ftyp|FLV\1",
    re.DOTALL,
)
_SIGNATURE_BYTES = 12
# MP3, AAC, AC-3 and MPEG-TS begin only with a sync word, which a sample may equal by chance.
_SYNC_WORD = re.compile(rb"\xff[\xe0-\xfd]|\x0b\x77|\x47\x40")
_SYNCED_FORMATS, _PROBED_BYTES = ("mp3", "aac", "ac3", "eac3", "mpegts"), 8192
_LARGEST_PIPE = 1 << 20  # bytes
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REPEAT_SECONDS = 1.0  # A wrapper such as `timeout` delivers one signal twice within this time.
_MAX_BAD_PACKETS = 500  # in a row, after which decoding gives up
_LOST_SECONDS = (0.02, 60)  # A jump in the timestamps within this range is audio that was lost.


class Packet(NamedTuple):
    """Audio that has arrived. All packets have the rate and the channels of the first."""

    samples: np.ndarray  # (channels, samples), float32
    sample_rate: int
    is_surround: bool


class StandardInput:
    """A file for PyAV, whose `read` returns what has arrived and does not wait for the rest.

    After a stop signal, it gives what the pipe already holds, and then ends.
    """

    def __init__(self, wakeup: int) -> None:
        self._wakeup, self._fd = wakeup, sys.stdin.fileno()
        self.is_file = stat.S_ISREG(os.fstat(self._fd).st_mode)
        self.stopped_by: int | None = None  # the signal that ended the input
        self._held = b""

    def _fetch(self) -> bytes:
        while not self.stopped_by:
            ready = select.select([self._fd, self._wakeup], [], [])[0]
            if self._wakeup not in ready:
                return os.read(self._fd, 1 << 16)
            if (number := os.read(self._wakeup, 1)[0]) in _STOP_SIGNALS:
                self.stopped_by = number
                if self._fd in ready and not self.is_file:
                    return os.read(self._fd, _LARGEST_PIPE)
        return b""

    def peek(self, size: int) -> bytes:
        while len(self._held) < size and (more := self._fetch()):
            self._held += more
        return self._held[:size]

    def read(self, size: int) -> bytes:
        held = self._held or self._fetch()
        self._held = held[size:]
        return held[:size]


@contextmanager
def standard_input() -> Iterator[StandardInput]:
    """Within the block, Ctrl-C, SIGTERM and SIGHUP end the input, and break into no other work.

    A second Ctrl-C kills the process.
    """
    if sys.stdin is None or sys.stdin.isatty():
        raise UserError(f"standard input is no pipe or file. {_HOW}")
    times: list[float] = []

    def note(number: int, _frame: object) -> None:
        times.append(time.monotonic())
        if number == signal.SIGINT and times[-1] - times[0] > _REPEAT_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    # Any thread may get a signal, so only this pipe is sure to wake a stalled read.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    old_wakeup = signal.set_wakeup_fd(writer)
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    wanted = [number for number in _STOP_SIGNALS if not (is_nohup and number == signal.SIGHUP)]
    old_handlers = {number: signal.signal(number, note) for number in wanted}
    try:
        yield StandardInput(reader)
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(old_wakeup)
        os.close(reader)
        os.close(writer)


def _has_header(source: StandardInput) -> bool:
    head = source.peek(_SIGNATURE_BYTES)
    if _SYNC_WORD.match(head):
        with (
            suppress(av.FFmpegError),
            av.open(io.BytesIO(source.peek(_PROBED_BYTES)), "r") as probe,
        ):
            frames = (frame for frame in probe.decode(audio=0) if frame.samples)
            return probe.format.name in _SYNCED_FORMATS and all(next(frames, None) for _ in "12")
    return bool(_SIGNATURE.match(head))


def piped_packets(source: StandardInput, raw_rate: int | None) -> Iterator[Packet]:
    """Yield all audio that can be decoded. Damage raises UserError, but only after the rest.

    With `raw_rate`, an input that has no header is 16-bit little-endian mono at that rate.
    """
    is_raw = bool(raw_rate) and not _has_header(source)
    if raw_rate and not is_raw:
        logger.info("Standard input has a header, which takes the place of --sample-rate.")
    options = _WITHOUT_DELAY | ({"sample_rate": str(raw_rate)} if is_raw else {})
    # A recorder cannot know a WAV stream's length, so the one in its header means nothing.
    options |= {"ignore_length": "1", "protocol_whitelist": "none"}
    decoder = _Decoder()
    try:
        with av.open(
            source, "r", "s16le" if is_raw else None, options, metadata_errors="ignore"
        ) as container:
            if not container.streams.audio:
                raise UserError(f"standard input holds no audio. {_HOW}")
            yield from decoder.packets(container)
    except av.FFmpegError as error:
        if not (decoder.seconds or source.stopped_by):
            raise UserError(
                f"standard input is unreadable audio ({error.strerror}). {_HOW}"
            ) from None
        decoder.damaged_at.append(decoder.seconds)
    # A signal may cut the last packet in two, which is no damage.
    if damage := [at for at in decoder.damaged_at if at < decoder.seconds or not source.stopped_by]:
        raise UserError(
            f"standard input is cut short or damaged at {damage[0]:.1f} s. The transcript has "
            "all that could be decoded. Check the command that feeds it."
        )


class _Decoder:
    """Decodes past damage, filling it with silence so that later word times stay right."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.damaged_at: list[float] = []

    def packets(self, container: "av.container.InputContainer") -> Iterator[Packet]:
        first, form, due = None, None, math.inf  # `due` is the next frame's time, once known.
        for frame in self._frames(container):
            first = first or frame
            rate, layout = first.sample_rate, first.layout
            if form != (form := (frame.sample_rate, frame.layout.name, frame.format.name)):
                resampler = av.AudioResampler("fltp", layout, rate)
            blocks = [planar.to_ndarray() for planar in resampler.resample(frame)]
            gap = 0 if frame.time is None else frame.time - due
            due = (due if frame.time is None else frame.time) + frame.samples / frame.sample_rate
            is_flac = container.format.name == "flac"  # Its parser drops a frame that is damaged.
            if _LOST_SECONDS[0] < gap < _LOST_SECONDS[1] and (is_flac or self.damaged_at):
                self.damaged_at.append(self.seconds)
                blocks.insert(0, np.zeros((layout.nb_channels, round(gap * rate)), np.float32))
            for samples in blocks:
                self.seconds += samples.shape[1] / rate
                yield Packet(samples, rate, is_surround(layout, container.format.name))

    def _frames(self, container: "av.container.InputContainer") -> Iterator[av.AudioFrame]:
        stream, bad = container.streams.audio[0], 0
        for packet in container.demux(stream):
            try:
                frames, bad = packet.decode(), 0
            except av.FFmpegError:
                frames, bad = [], bad + 1
                if bad > _MAX_BAD_PACKETS:
                    raise
                # Neither the part of a last sample nor the tag of a joined file holds any sound.
                is_tag = bytes(packet).startswith((b"ID3", b"TAG"))
                if bad == 1 and not (is_tag or stream.codec.name.startswith("pcm")):
                    self.damaged_at.append(self.seconds)
            yield from frames
