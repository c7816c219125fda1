"""Sample-accurate decoding of any span of a recording, with PyAV.

A position is a count of samples from the start of the container. Where the audio begins late or
has a gap, silence fills it. No length is taken from a header.
"""

import functools
import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from io import FileIO
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.format import Flags

from nunatak.audio.channels import is_surround
from nunatak.audio.container import CUT_SHORT, AudioError, id3_tag_size, open_container
from nunatak.files import file_state

_BLOCK = 1 << 16  # samples converted at once
_JITTER_SECONDS = 0.1  # A smaller timestamp error is rounding, not a gap.
_LONGEST_GAP_SECONDS = 3600  # A longer jump in the timestamps means that the clock was reset.
_LONGEST_BROADCAST_GAP_SECONDS = 10  # Formats such as MPEG-TS often reset their clock.
_WARM_UP_SECONDS = 0.5  # A lossy decoder needs some audio before its output is right.
_SEEK_SECONDS = 3  # Over a shorter distance it is cheaper to go on decoding than to seek.
_MAX_BAD_PACKETS = 8  # More in a row are damage. The seam of two joined files makes one or two.
# FFmpeg makes up the timestamps of bare streams by counting packets, and only MP3's are exact.
_WITHOUT_EXACT_CLOCK = ("aac", "ac3", "eac3", "dts")
_WITHOUT_CLOCK = ("mp3", *_WITHOUT_EXACT_CLOCK)


class _SeekPoint(NamedTuple):
    """A decoded frame whose exact position is known, so that a seek can return to it."""

    position: int
    timestamp: int
    origin: int  # timestamp of position 0, in samples, by the clock at that frame


@dataclass
class _SeekIndex:
    """One file's seek points, cached for the life of the process."""

    is_steady: bool | None = None  # whether the timestamps are continuous
    marks: list[_SeekPoint] = field(default_factory=list)


@functools.lru_cache(512)
def _seek_index(path: Path, state: object) -> _SeekIndex:
    return _SeekIndex()


def _id3_tag_end(packet: bytes) -> int:
    """Return how many bytes after a packet's start its ID3v2 tag ends, or 0 if it has none."""
    start = 128 if packet.startswith(b"TAG") else 0  # The file before may end in an ID3v1 tag.
    size = id3_tag_size(packet[start:])
    return start + size if size else 0


class AudioDecoder:
    """An open recording. Reading it from front to back decodes it once; other reads seek.

    `sample_rate` and `channels` are those of its first frame, and later audio is converted to them.
    `seconds` is its length, if stage 1 has measured it, which can spare a scan of the file.
    """

    _end: int  # Decoding has reached this position.
    _blocks: Iterator[np.ndarray]  # the samples from `_end` on
    _held: np.ndarray  # The samples just before `_end` are kept, as the next read may overlap them.

    def __init__(self, path: Path, seconds: float | None = None) -> None:
        state = file_state(path)
        if state is None or not path.is_file():
            raise AudioError(path, "the audio file is missing")
        if state[0] == 0:
            raise AudioError(path, "the audio file is empty")
        self.path, self._seconds, self._known = path, seconds, _seek_index(path, state)
        with self._errors("unreadable, or not audio"):
            self._file = FileIO(path)
            try:
                self._rewind()
            except BaseException:
                self._file.close()
                raise

    def close(self) -> None:
        self._blocks = iter(())  # Its generators refer to this object, and hold FFmpeg's buffers.
        self._container.close()
        self._file.close()

    def read(self, first: int, count: int | None = None) -> np.ndarray:
        """Return (channels, count) in float32 from position `first`, or fewer at the end."""
        last = math.inf if count is None else first + count
        with self._errors("unreadable audio"):
            is_far = first > self._end + _SEEK_SECONDS * self.sample_rate
            if is_far or first < self._end - self._held.shape[1]:
                self._seek(first)
            blocks = [self._held]
            while self._end < last and (block := next(self._blocks, None)) is not None:
                if self._end <= first:
                    blocks.clear()
                blocks.append(block)
                self._end += block.shape[1]
        samples = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)
        self._held = samples[:, first - self._end + samples.shape[1] :]
        return self._held[:, :count]

    def measure(self) -> int:
        """Return the length in samples. The header's length only says where to look for the end."""
        with self._errors("unreadable audio"):
            stated = (self._container.duration or 0) / av.time_base
            # Rounded timestamps are a millisecond off, which only a long file can bear.
            may_seek = stated > (_SEEK_SECONDS if self._has_exact_clock else 600)
            if may_seek and self._is_steady():
                self._seek_by_time(round((stated - 0.1) * self.sample_rate))
            self._end += sum(block.shape[1] for block in self._blocks)
        self._held = self._held[:, :0]
        return self._end

    @contextmanager
    def _errors(self, cause: str) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            raise AudioError(self.path, f"{cause} ({error.strerror})") from None

    def _rewind(self) -> None:
        """Reopen the container at position 0, and take the format from its first frame."""
        container, stream = self._container, self._stream = open_container(self._file)
        self.tracks = len(container.streams.audio)
        self._kind = container.format.name.split(",")[0]
        self.is_lossless = stream.codec.lossless and not stream.codec.lossy
        frames = self._frames()
        first = next(frames, None)
        if first is None:
            raise AudioError(self.path, "the audio file is empty or unreadable")
        self.sample_rate, self.channels = first.sample_rate, first.layout.nb_channels
        self._layout = first.layout
        self.is_surround = is_surround(first.layout, self._kind)
        assert stream.time_base
        # Samples per timestamp unit.
        self._tick = float(stream.time_base * self.sample_rate)
        self._has_exact_clock = self._tick <= 1 and self._kind not in _WITHOUT_EXACT_CLOCK
        is_broadcast = Flags.ts_discont in Flags(container.format.flags)
        self._may_restart = is_broadcast or self._kind == "flac"  # Such files may be joined ones.
        longest_gap = _LONGEST_BROADCAST_GAP_SECONDS if is_broadcast else _LONGEST_GAP_SECONDS
        self._longest_gap = 0 if self._kind in _WITHOUT_CLOCK else longest_gap * self.sample_rate

        # MP4 and Matroska count from 0. Other formats start at whatever their first stream says.
        start = 0 if self._kind in ("mov", "matroska") else container.start_time or 0
        begins = round((first.pts or 0) * self._tick)
        delay = begins - round(start / av.time_base * self.sample_rate)
        is_late = _JITTER_SECONDS < delay / self.sample_rate < _LONGEST_GAP_SECONDS
        self._delay = delay if is_late else 0
        self._origin = begins - self._delay
        self._start(0, self._origin, chain([first], frames), silence=self._delay)

    def _start(
        self, position: int, origin: int, frames: Iterator[av.AudioFrame], silence: int = 0
    ) -> None:
        """Continue from `position`, with `silence` zero samples and then `frames`."""
        self._end = position
        self._held = np.zeros((self.channels, 0), np.float32)
        self._blocks = chain(self._silence(silence), self._join(position + silence, origin, frames))

    def _frames(self) -> Iterator[av.AudioFrame]:
        """Decode packets from the current position, skipping ID3 tags among them."""
        bad, tag_bytes_left = 0, 0
        for packet in self._container.demux(self._stream):
            if self._kind == "mp3" and packet.size:
                # A joined file's tag may hold a picture, which FFmpeg cuts up as if it were audio.
                if tag_bytes_left <= 0:
                    tag_bytes_left = _id3_tag_end(bytes(packet))
                tag_bytes_left -= packet.size
                if tag_bytes_left > 0:
                    continue
            try:
                yield from packet.decode()
                bad = 0
            except av.FFmpegError:
                bad += 1
                # A bad packet of PCM can only be the part of a sample at the file's end.
                is_pcm = self._stream.codec.name.startswith("pcm")
                if bad > _MAX_BAD_PACKETS or (self.is_lossless and not is_pcm):
                    raise AudioError(self.path, f"{CUT_SHORT} or damaged") from None

    def _join(
        self, position: int, origin: int, frames: Iterator[av.AudioFrame]
    ) -> Iterator[np.ndarray]:
        """Yield the frames as blocks of samples from `position` on, with silence in their gaps."""
        rate, tick, marks = self.sample_rate, self._tick, self._known.marks
        queue, form = av.AudioFifo(), None
        resampler: av.AudioResampler | None = None
        for frame in chain(frames, [None]):
            new_form = frame and (frame.sample_rate, frame.layout.name, frame.format.name)
            if new_form != form:
                for rest in resampler.resample(None) if resampler else []:
                    queue.write(rest)
                    position += rest.samples
                yield from self._drain(queue)
                queue, resampler, form = av.AudioFifo(), None, new_form
                if frame and (frame.sample_rate, frame.layout.nb_channels) != (rate, self.channels):
                    resampler = av.AudioResampler("fltp", self._layout, rate)
            if frame is None:
                break
            if frame.pts is not None:
                gap = round(frame.pts * tick) - origin - position
                if gap > 0 and self._kind == "flac":  # Its parser drops a frame that is damaged.
                    raise AudioError(self.path, f"{CUT_SHORT} or damaged")
                if _JITTER_SECONDS * rate < gap < self._longest_gap:
                    yield from chain(self._drain(queue), self._silence(gap))
                    position += gap
                elif abs(gap) > _JITTER_SECONDS * rate:
                    origin += gap
                last_mark = marks[-1].position if marks else 0
                if position > last_mark + _SEEK_SECONDS * rate and not resampler:
                    marks.append(_SeekPoint(position=position, timestamp=frame.pts, origin=origin))
                frame.pts = None  # The queue would otherwise insist on exact timestamps.
            for piece in resampler.resample(frame) if resampler else [frame]:
                queue.write(piece)
                position += piece.samples
            if queue.samples >= _BLOCK:
                yield from self._drain(queue)
        if self._kind == "flac" and position < (self._stream.duration or 0):
            raise AudioError(self.path, CUT_SHORT)

    def _drain(self, queue: av.AudioFifo) -> Iterator[np.ndarray]:
        """Yield what the queue holds as one block of (channels, samples) in [-1, 1]."""
        frame = queue.read()
        if frame is None:
            return
        stored = frame.to_ndarray()
        if not frame.format.is_planar:
            stored = stored.reshape(-1, self.channels).T
        samples = stored.astype(np.float32, order="C", copy=False)
        if stored.dtype.kind != "f":
            samples /= 2 ** (frame.format.bits - 1)
        yield samples - 1 if stored.dtype.kind == "u" else samples

    def _silence(self, count: int) -> Iterator[np.ndarray]:
        for done in range(0, count, _BLOCK):
            yield np.zeros((self.channels, min(_BLOCK, count - done)), np.float32)

    def _seek(self, target: int) -> None:
        """Go to `target`, or to a position shortly before it."""
        if self._has_exact_clock and self._is_steady():
            self._seek_by_time(target)
            return
        # Timestamps do not give positions here, so go to a frame that has been counted before.
        marks = [] if self._may_restart else self._known.marks
        mark = marks[at - 1] if (at := bisect_right(marks, (target,))) else None
        if (mark.position if mark else 0) <= self._end <= target:
            return
        if mark:
            frames = self._frames_from(mark.timestamp)
            frame = next((one for one in frames if (one.pts or 0) >= mark.timestamp), None)
            if frame and frame.pts == mark.timestamp:
                self._start(mark.position, mark.origin, chain([frame], frames))
                return
        self._rewind()

    def _seek_by_time(self, target: int) -> None:
        if target > self._delay + _WARM_UP_SECONDS * self.sample_rate:
            frames = self._frames_from(math.floor((target + self._origin) / self._tick))
            frame = next(frames, None)
            if frame and frame.pts is not None:
                position = round(frame.pts * self._tick) - self._origin
                if position <= target:
                    self._start(position, self._origin, chain([frame], frames))
                    return
        self._rewind()

    def _frames_from(self, timestamp: int) -> Iterator[av.AudioFrame]:
        """Return the frames from a little before `timestamp` on, or none if the seek fails."""
        warm_up = 0 if self.is_lossless else _WARM_UP_SECONDS * self.sample_rate / self._tick
        with suppress(av.FFmpegError):
            self._container.seek(timestamp - round(warm_up), stream=self._stream)
            return self._frames()
        return iter(())

    def _is_steady(self) -> bool:
        """Whether timestamps map to positions, which they do not in concatenated files."""
        if not self._may_restart and self._kind not in _WITHOUT_CLOCK:
            return True
        stated = (self._container.duration or 0) / av.time_base
        if self._seconds is not None and abs(self._seconds - stated) < 0.01:
            return True
        if self._known.is_steady is None:
            may_be_steady = self._kind not in _WITHOUT_EXACT_CLOCK
            self._known.is_steady = may_be_steady and self._packets_are_steady()
        return self._known.is_steady

    def _packets_are_steady(self) -> bool:
        """Look for a break in the timestamps of all packets, without decoding any."""
        with FileIO(self.path) as file:
            container, stream = open_container(file)
            previous, length = None, None
            for packet in container.demux(stream):
                if packet.pts is None:
                    continue
                step = 0 if previous is None else (packet.pts - previous) * self._tick
                previous, length = packet.pts, length or packet.duration
                if self._kind == "mp3":  # A packet that is a tag has a duration, but no audio.
                    if memoryview(packet)[0] != 0xFF or packet.duration != length:
                        return False
                elif not -_JITTER_SECONDS * self.sample_rate < step < self._longest_gap:
                    return False
        return True
