"""Opening a media file with FFmpeg, and telling from its headers whether it is cut short."""

import os
import struct
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING

from nunatak.errors import UserError

if TYPE_CHECKING:
    from av.audio.stream import AudioStream
    from av.container import InputContainer

CUT_SHORT = "the audio file is cut short"
_SLOPPY_HEADER = 1.01  # a header that is off by under a hundredth has not lost a tail
_UNKNOWN_WAV_SIZE = 0x7F000000  # programs that write to a pipe leave a size above this
_LARGEST_OGG_PAGE = 65_307  # bytes
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


class AudioError(UserError):
    """A recording that cannot be used. `cause` is the part of the message without path and fix."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}. Restore the file, or convert it to WAV or FLAC."


def open_container(file: FileIO) -> tuple["InputContainer", "AudioStream"]:
    """The file's container and its main audio stream: the default one, else the widest."""
    import av

    path, size = Path(file.name), os.fstat(file.fileno()).st_size
    wav_end = _stated_wav_end(file)
    options = {
        # FFmpeg gets the open file and no protocol, so a playlist can open no file and no URL.
        "protocol_whitelist": "none",
        "ignore_length": str(int(wav_end > 0 and _samples_follow(file, wav_end, size))),
    }
    if wav_end:  # searching for other formats and codecs would triple the cost of a short clip
        options["max_probe_packets"] = "1"
    file.seek(0)
    kind = "wav" if wav_end else None
    container = av.open(file, "r", kind, container_options=options, metadata_errors="ignore")
    streams = [stream for stream in container.streams.audio if stream.codec_context]
    if not streams:
        raise AudioError(path, "unreadable, or not audio")
    default = av.stream.Disposition.default
    stream = max(streams, key=lambda one: (default in one.disposition, one.channels))
    if (wav_end or _promised_bytes(file, container, stream)) > _SLOPPY_HEADER * size:
        raise AudioError(path, CUT_SHORT)
    if container.format.name == "ogg" and _ends_within_ogg_page(file):
        raise AudioError(path, CUT_SHORT)
    return container, stream


def _stated_wav_end(file: FileIO) -> int:
    """The offset at which a WAV header says that the samples end, or 0 if it does not say."""
    head = os.pread(file.fileno(), 12, 0)
    if head[:4] != b"RIFF" or head[8:] != b"WAVE":
        return 0
    offset = len(head)
    while len(header := os.pread(file.fileno(), 8, offset)) == 8 and header[0]:
        name, size = struct.unpack("<4sI", header)
        if name == b"data":
            return offset + 8 + size if 0 < size < _UNKNOWN_WAV_SIZE else 0
        offset += 8 + size + size % 2
    return 0


def _samples_follow(file: FileIO, end: int, file_size: int) -> bool:
    """A recorder that dies leaves an early size in the header, with more samples behind it."""
    rest = file_size - end
    following = os.pread(file.fileno(), 9, end).removeprefix(b"\0")  # chunks may be padded
    if rest < 1024 or following.startswith((b"ID3", b"TAG", b"APETAGEX")):
        return False
    name, size = struct.unpack("<4sI", following[:8])
    is_chunk = name.isascii() and name.decode().isprintable() and size <= rest
    return not is_chunk or name == b"RIFF"  # a second file, as when a command writes two


def _promised_bytes(file: FileIO, container: "InputContainer", stream: "AudioStream") -> float:
    """The least size that the headers imply. FFmpeg itself ends in silence where the file does."""
    kind = container.format.name.split(",")[0]
    if kind == "mov" and len(stream.index_entries):
        return stream.index_entries[len(stream.index_entries) - 1].pos
    if kind == "matroska":
        size = os.pread(file.fileno(), 256, 0).partition(_MATROSKA_SEGMENT)[2][:8]
        # Muxers that know the size write it in eight bytes. Live recordings fill them with ones.
        is_known = size.startswith(b"\x01\x00")
        return int.from_bytes(size[1:]) if is_known else 0
    if kind in ("avi", "w64"):  # the file's size follows its first mark
        size = os.pread(file.fileno(), 4, 4 if kind == "avi" else 16)
        stated = int.from_bytes(size, "little")
        return stated if stated < _UNKNOWN_WAV_SIZE else 0
    states_length = kind in ("mp3", "aiff", "au", "nistsphere", "wav")
    if states_length and stream.duration and stream.time_base and stream.bit_rate:
        # If no header states a duration, FFmpeg derives it from the size, which this gives back.
        return float(stream.duration * stream.time_base) * stream.bit_rate / 8
    return 0


def _ends_within_ogg_page(file: FileIO) -> bool:
    start = max(0, os.fstat(file.fileno()).st_size - _LARGEST_OGG_PAGE)
    _, found, page = os.pread(file.fileno(), _LARGEST_OGG_PAGE, start).rpartition(b"OggS\0")
    # After the mark come 21 bytes of header, the number of segments, their sizes, and their data.
    if not found or len(page) < 22:
        return bool(found)
    segments = page[21]
    return len(page) < 22 + segments + sum(page[22 : 22 + segments])
