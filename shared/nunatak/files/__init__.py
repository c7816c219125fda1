"""Reading text as people save it, and writing files whole, and never over a user's."""

import bz2
import codecs
import csv
import errno
import fcntl
import filecmp
import gzip
import hashlib
import io
import json
import logging
import lzma
import os
import time
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from nunatak.errors import UserError, describe
from nunatak.files.ownership import ForeignFile, adopt, is_foreign, record, refuse_foreign
from nunatak.files.ownership import cache_folder as cache_folder

MAX_LINE_CHARACTERS = 1_000_000
_JSON_ENCODER = json.JSONEncoder(sort_keys=True, default=str)
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


def _open_text(path: Path) -> io.TextIOWrapper:
    raw: Any = path.open("rb")
    for signature, decompress in _DECOMPRESSORS.items():
        if raw.peek(len(signature)).startswith(signature):
            raw.close()
            raw = decompress(path)
            break
    is_utf16 = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Undecodable bytes become surrogates, so that the error can name their line.
    return io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig", "surrogateescape")


def read_lines(
    path: Path,
    *,
    normalize: bool = True,
    spaces: str | None = None,
    longest: int = MAX_LINE_CHARACTERS,
) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not blank, in NFC, less trailing space.

    The file may be UTF-8 or UTF-16, with any line ending, and compressed by gzip, bzip2 or xz.
    Turn `normalize` off for lines that hold paths, which must keep their spelling.
    `spaces` lists the characters that count as space, where that is not all of Unicode's.
    A line of more than `longest` characters is refused.
    """
    try:
        with _open_text(path) as file:
            lines = iter(lambda: file.readline(longest + 1), "")
            for number, line in enumerate(lines, 1):
                if len(line) > longest:
                    raise UserError(
                        f"{path}:{number}: the line is over the limit of "
                        f"{longest:,} characters. Split it."
                    )
                if "\0" in line or not (line.isascii() or _is_unicode(line)):
                    raise UserError(f"{path}:{number}: this is not UTF-8 text. Save it as UTF-8.")
                if line := line.lstrip("\ufeff").rstrip(spaces):
                    yield number, unicodedata.normalize("NFC", line) if normalize else line
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise UserError(
            f"{path}: cannot be read ({describe(error)}). Check the path, or restore the file."
        ) from None


def _is_unicode(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return False
    return True


def read_records(path: Path) -> list[dict[str, Any]]:
    """Read a log of JSON lines, skipping any that a crash cut short. A missing log is empty."""
    records = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            parsed = json.loads(line)
        except ValueError:
            continue
        if isinstance(parsed, dict):
            records.append(parsed)
    return records


def json_line(values: dict[str, Any]) -> str:
    return json.dumps(values, ensure_ascii=False) + "\n"


def as_table(rows: Iterable[Iterable[object]], delimiter: str) -> str:
    """CSV or TSV text. A space goes before text that a spreadsheet would run as a formula."""
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [
            f" {cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell
            for cell in row
        ]
        for row in rows
    )
    return text.getvalue()


@contextmanager
def writing_to(path: Path | str) -> Iterator[None]:
    """Put `path` on an OSError that names no file, as the error for a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            error.strerror = describe(error)  # numpy's error for a short write has none
            error.filename = str(path)
        raise


def sync(path: Path) -> None:
    """Make a file's content, or the renames in a folder, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with writing_to(path):
            os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path, *, by: str = "", overwrite: bool = False) -> Iterator[IO[bytes]]:
    """Open a binary file that appears at `path` complete and synced to disk, or not at all.

    A file that is not ours raises `ForeignFile`, unless the user has asked to `overwrite` it, or it
    holds the very same bytes. `ownership` explains `by`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with writing_to(path):
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not overwrite and is_foreign(path, by):
                if path.is_file() and filecmp.cmp(path, temporary, shallow=False):
                    return
                refuse_foreign([path], by=by)
            adopt(path, by)
            record(path, temporary, by)
        temporary.replace(path)
    except OSError as error:
        if error.filename == str(temporary):
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)
    sync(path.parent)


def write_text(path: Path, text: str, *, by: str = "", overwrite: bool = False) -> None:
    with atomic_write(path, by=by, overwrite=overwrite) as file:
        file.write(text.encode(errors="surrogateescape"))  # A name keeps its bytes, in any locale.


def append_text(path: Path, text: str) -> None:
    """Add to a log of ours, or begin it."""
    refuse_foreign([path])
    is_new = not (path.exists() and path.stat().st_size)
    if is_new:
        write_text(path, text)
    with writing_to(path):
        record(path, path, grows=True)
        if not is_new:
            with path.open("ab") as file:
                file.write(text.encode(errors="surrogateescape"))


@contextmanager
def try_writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a warning. Use it for files that a run can do without."""
    try:
        yield
    except ForeignFile as error:
        logging.getLogger(__name__).warning("%s Until then it stays as it is.", error)
    except OSError as error:
        logging.getLogger(__name__).warning("%s cannot be written (%s).", path, describe(error))


def remove_unfinished_writes(folder: Path) -> None:
    """Delete what a killed `atomic_write` left. Call it only while holding the folder's lock."""
    for path in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):
        path.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, *, wait_seconds: float, busy: str) -> Iterator[None]:
    """Hold a lock that ends with this process. After `wait_seconds`, raise `busy` as the error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + wait_seconds
    with path.open("a") as file:
        while True:
            try:
                # Unlike flock, a POSIX lock is not inherited by forked loader workers.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    break  # the file system has no locks, as some Lustre mounts
                if time.monotonic() >= deadline:
                    raise UserError(busy) from None
                time.sleep(0.1)
        yield


def digest(*values: Any) -> str:
    """A short hash of JSON-like values. An iterator hashes as its list would, but is not kept."""
    checksum = hashlib.sha256()
    for piece in _json_pieces(values):
        checksum.update(piece.encode())
    return checksum.hexdigest()[:16]


def _json_pieces(values: Iterable[Any]) -> Iterator[str]:
    yield "["
    for number, value in enumerate(values):
        if number:
            yield ", "
        if isinstance(value, Iterator):
            yield from _json_pieces(value)
        else:
            yield _JSON_ENCODER.encode(value)
    yield "]"


def content_hash(path: Path) -> str:
    """The SHA-256 of a file that the user named."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(
            f"{path}: cannot be read ({describe(error)}). Check the path, or restore the file."
        ) from None


def file_state(path: Path) -> tuple[int, int] | None:
    """Size and modification time, which change when the file does. None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class Stamp:
    """Records that a step finished on given inputs, so that a rerun can skip it."""

    def __init__(self, path: Path, *inputs: Any) -> None:
        self._path = path
        self._key = digest(*inputs)

    def is_current(self) -> bool:
        """True if the inputs are the same and every output is still there, at its size."""
        records = read_records(self._path)
        if not records or records[0].get("inputs") != self._key:
            return False
        for name, size in records[0]["outputs"].items():
            state = file_state(self._path.parent / name)
            if state is None or state[0] != size:
                return False
        return True

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    def write(self, outputs: Iterable[Path]) -> None:
        """Record that the step has finished, and the sizes of the files that it wrote."""
        sizes = {os.path.relpath(p, self._path.parent): p.stat().st_size for p in outputs}
        write_text(self._path, json_line({"inputs": self._key, "outputs": sizes}))
