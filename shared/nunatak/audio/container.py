"""Opens a media file with FFmpeg, and checks its headers against its size.

FFmpeg reports no error for a truncated file, nor for a WAV or AIFF header that understates the
length, so both are detected here.
"""

import os
import struct
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nunatak.errors import UserError

if TYPE_CHECKING:
    from av.audio.stream import AudioStream
    from av.container import InputContainer

CUT_SHORT = "the audio file is cut short"
_WRONG_LENGTH = "the header gives too short a length"
_JOINED = "several MP4 files are joined end to end, and only the first could be read"
DAMAGED = (CUT_SHORT, _WRONG_LENGTH, _JOINED)  # These causes show that a file is a recording.
_SLOPPY_HEADER = 1.01  # A file within 1 % of its stated size is not truncated.
_UNKNOWN_WAV_SIZE = 0x7F000000  # Programs that write to a pipe leave a size above this.
_LARGEST_OGG_PAGE = 65_307  # bytes
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


class AudioError(UserError):
    """A recording that cannot be used. `cause` is the part of the message without path and fix."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}. Restore the file, or convert it to WAV or FLAC."


class _SampleChunk(NamedTuple):
    """What the header of a WAV or AIFF file says of its samples."""

    format: str  # FFmpeg's name for it
    end: int  # file offset at which the header says the samples end
    is_too_short: bool  # A crashed recorder leaves a stale size, with more samples after it.


def open_container(file: FileIO) -> tuple["InputContainer", "AudioStream"]:
    """Open a file and choose its audio stream: the default, or else that with most channels."""
    import av

    path, size = Path(file.name), os.fstat(file.fileno()).st_size
    start = id3_tag_size(os.pread(file.fileno(), 10, 0))
    chunk = _sample_chunk(file, start, size)
    boxes = _mp4_boxes(file)
    if boxes.count(b"ftyp") > 1:
        raise AudioError(path, _JOINED)
    # A recorder writes the index, moov, last. Pictures such as HEIC have meta in its place.
    if b"mdat" in boxes and not {b"moov", b"meta"}.intersection(boxes):
        raise AudioError(path, CUT_SHORT)
    # FFmpeg gets the open file and no protocol, so a playlist can open no file and no URL.
    options = {"protocol_whitelist": "none"}
    if chunk:
        if chunk.is_too_short and chunk.format == "aiff":  # FFmpeg would stop at that length.
            raise AudioError(path, _WRONG_LENGTH)
        options["ignore_length"] = str(int(chunk.is_too_short))
        options["skip_initial_bytes"] = str(start)
        options["max_probe_packets"] = "1"  # More would triple the cost of a short clip.
    file.seek(0)
    known_format = chunk.format if chunk else None
    container = av.open(
        file, "r", known_format, container_options=options, metadata_errors="ignore"
    )
    streams = [stream for stream in container.streams.audio if stream.codec_context]
    if not streams:
        raise AudioError(path, "unreadable, or not audio")
    default = av.stream.Disposition.default
    stream = max(streams, key=lambda one: (default in one.disposition, one.channels))
    stated = chunk.end if chunk else _stated_size(file, container, stream)
    is_cut_ogg = container.format.name == "ogg" and _ends_within_ogg_page(file)
    if stated > _SLOPPY_HEADER * size or is_cut_ogg:
        raise AudioError(path, CUT_SHORT)
    return container, stream


def id3_tag_size(data: bytes) -> int:
    """Return the length in bytes of the ID3v2 tag that `data` begins with, or else 0."""
    if not data.startswith(b"ID3"):
        return 0
    # The header has ten bytes. Its last four hold the size of the rest, seven bits in each.
    return 10 + sum(byte << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0), strict=False))


def _mp4_boxes(file: FileIO) -> list[bytes]:
    """List the names of an MP4 file's outermost boxes. A file of another format has none."""
    names: list[bytes] = []
    offset = 0
    while len(header := os.pread(file.fileno(), 16, offset)) == 16:
        size, name, long_size = struct.unpack(">I4sQ", header)
        if not names and name != b"ftyp":
            break
        names.append(name)
        size = long_size if size == 1 else size
        if not 8 <= size < 1 << 60:  # A size of 0 means that the box fills the rest of the file.
            break
        offset += size
    return names


def _sample_chunk(file: FileIO, start: int, file_size: int) -> _SampleChunk | None:
    """Find the samples of a WAV or AIFF file that begins at `start`, if it states their size."""
    head = os.pread(file.fileno(), 36, start)
    if head[:4] in (b"RIFF", b"RF64") and head[8:12] == b"WAVE":
        format, wanted, chunk_header = "wav", b"data", struct.Struct("<4sI")
    elif head[:4] == b"FORM" and head[8:12] in (b"AIFF", b"AIFC"):
        format, wanted, chunk_header = "aiff", b"SSND", struct.Struct(">4sI")
    else:
        return None
    offset = start + 12
    while len(header := os.pread(file.fileno(), 8, offset)) == 8 and header[0]:
        name, size = chunk_header.unpack(header)
        if name == wanted:
            if head[:4] == b"RF64":  # This form of WAV has a size of 64 bits in its first chunk.
                size = int.from_bytes(head[28:], "little")
            elif size >= _UNKNOWN_WAV_SIZE:
                return None
            end = offset + 8 + size
            is_too_short = _samples_follow(file, end, file_size, chunk_header)
            return _SampleChunk(format=format, end=end, is_too_short=is_too_short)
        offset += 8 + size + size % 2
    return None


def _samples_follow(file: FileIO, end: int, file_size: int, chunk_header: struct.Struct) -> bool:
    """Whether the bytes after `end` are samples, and not a tag or another chunk."""
    rest = file_size - end
    following = os.pread(file.fileno(), 9, min(end, file_size))
    following = following.removeprefix(b"\0")  # A chunk may be padded to an even size.
    if rest < 1024 or following.startswith((b"ID3", b"TAG", b"APETAGEX")):
        return False
    name, size = chunk_header.unpack(following[:8])
    is_chunk = name.isascii() and name.decode().isprintable() and size <= rest
    return not is_chunk or name in (b"RIFF", b"FORM")  # These begin a second file, joined on.


def _stated_size(file: FileIO, container: "InputContainer", stream: "AudioStream") -> float:
    """Return the least file size that the headers imply, or 0 if they imply none."""
    kind = container.format.name.split(",")[0]
    if kind == "mov" and len(stream.index_entries):
        return stream.index_entries[len(stream.index_entries) - 1].pos
    if kind == "matroska":
        size = os.pread(file.fileno(), 256, 0).partition(_MATROSKA_SEGMENT)[2][:8]
        # Muxers that know the size write it in eight bytes. Live recordings fill them with ones.
        is_known = size.startswith(b"\x01\x00")
        return int.from_bytes(size[1:]) if is_known else 0
    if kind in ("avi", "w64"):  # The file's size follows its signature.
        size = os.pread(file.fileno(), 4, 4 if kind == "avi" else 16)
        stated = int.from_bytes(size, "little")
        return stated if stated < _UNKNOWN_WAV_SIZE else 0
    states_length = kind in ("mp3", "aiff", "au", "nistsphere", "wav")
    if states_length and stream.duration and stream.time_base and stream.bit_rate:
        # If no header states a duration, FFmpeg derives it from the size, which this gives back.
        return float(stream.duration * stream.time_base) * stream.bit_rate / 8
    return 0


def _ends_within_ogg_page(file: FileIO) -> bool:
    """Whether the file's last page is incomplete."""
    start = max(0, os.fstat(file.fileno()).st_size - _LARGEST_OGG_PAGE)
    _, found, page = os.pread(file.fileno(), _LARGEST_OGG_PAGE, start).rpartition(b"OggS\0")
    # The signature is followed by 21 bytes, the number of segments, their sizes, and their data.
    if not found or len(page) < 22:
        return bool(found)
    segments = page[21]
    return len(page) < 22 + segments + sum(page[22 : 22 + segments])
