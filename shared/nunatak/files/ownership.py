"""Which files nunatak may replace or delete: those that it wrote, and nobody has changed since.

Each folder has a ledger with the name and the checksum of every file written there. An entry is
added before its file appears, and earlier entries stay, so a kill at any point leaves no file of
ours without one. The ledger holds no path or date, so it survives a copy or a move.

`by` names the command that owns a file whose name other commands use too, such as an export's
tokens.txt. Only the same command may replace it.
"""

import fcntl
import hashlib
import json
import os
import re
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from nunatak.errors import UserError
from nunatak.files.signatures import has_signature, is_from_release

LEDGER_NAME = ".nunatak.jsonl"
_TRANSCRIBE_LEDGER_NAME = ".nunatak-transcribed.jsonl"  # Releases up to format 2 wrote this.
DRAFT_PREFIX = ".nunatak-draft-"
DEFAULT_FIX = "Move it away, or give another folder."

_END_BYTES = 8 << 20  # Hashed at each end of a larger file.
_HEAD_BYTES = 64
# Bookkeeping and caches, which hold nothing of a user's, need no ledger. Paths must end like this.
_INTERNAL = re.compile(
    r"/(\.[^/]*(done|\.faults|\.audio)|\.feats-\d+\.jsonl\.gz|\.audit\.jsonl|\.decode\.txt"
    rf"|(\.index|(HLG|G)-[0-9a-f]{{16}}|{re.escape(DRAFT_PREFIX)}\w+)/.+)\Z"
)

Entry = dict[str, Any]


class ForeignFile(UserError, FileExistsError):
    """A file is in the way. To a writer that can do without its file, this is a failed write."""

    def __str__(self) -> str:
        return str(self.args[0])


def cache_folder(name: str) -> Path:
    """The folder `name` in the user's cache, for files that can be made again. It may not exist."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nunatak" / name


def _is_internal(path: Path) -> bool:
    return path.is_relative_to(cache_folder("")) or bool(_INTERNAL.search(f"/{path}"))


@dataclass
class _Ledger:
    """The entries read so far. A folder may have 100,000 files, so each line is parsed once."""

    entries: dict[str, list[Entry]] = field(default_factory=dict)
    end: int = 0
    last_line: bytes = b""

    def read_on(self, file: IO[bytes]) -> None:
        file.seek(self.end - len(self.last_line))
        if file.read(len(self.last_line)) != self.last_line:  # It is another file by now.
            self.entries, self.end, self.last_line = {}, 0, b""
            file.seek(0)
        for line in file:
            if not line.endswith(b"\n"):
                break
            self.end, self.last_line = self.end + len(line), line
            with suppress(ValueError, KeyError, TypeError):  # A crash may have cut a line short.
                entry = json.loads(line)
                self.entries.setdefault(entry["name"], []).append(entry)


_ledgers: dict[str, _Ledger] = {}
_reading = threading.Lock()


def _ledger_names() -> tuple[str, str]:
    """The second serves where the first is another account's, as it may be in /tmp."""
    return LEDGER_NAME, f".nunatak-{os.getuid()}.jsonl"


def _entries(path: Path, *ledger_names: str) -> list[Entry]:
    entries = []
    for name in ledger_names or _ledger_names():
        place = os.path.abspath(path.parent / name)
        with suppress(FileNotFoundError, PermissionError), _reading, open(place, "rb") as file:
            ledger = _ledgers.setdefault(place, _Ledger())
            ledger.read_on(file)
            entries += ledger.entries.get(path.name, [])
    return entries


def _checksum(path: Path, size: int) -> str:
    """Hash the first `size` bytes of a file."""
    with path.open("rb") as file:
        checksum = hashlib.sha256(file.read(min(size, _END_BYTES)))
        file.seek(start := max(_END_BYTES, size - _END_BYTES))
        checksum.update(file.read(max(0, size - start)))
    return checksum.hexdigest()


def _head(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES).hex()


def _describes(entry: Entry, path: Path) -> bool:
    size, written = path.stat().st_size, entry.get("size", -1)
    if size < written:
        return "head" in entry and entry["head"].startswith(_head(path))
    fits = size == written or bool(entry.get("grows"))
    return fits and _checksum(path, written) == entry.get("sha256")


def is_own(path: Path, by: str = "") -> bool:
    """True if `path` is a file that nunatak wrote, as it wrote it."""
    try:
        return path.is_file() and _is_known(path, by)
    except FileNotFoundError:  # Another job has just moved it.
        return False


def _is_known(path: Path, by: str) -> bool:
    if _is_internal(path) or has_signature(path, by):
        return True
    if entries := _entries(path):
        return any(e.get("by", "") == by and _describes(e, path) for e in reversed(entries))
    if entries := _entries(path, _TRANSCRIBE_LEDGER_NAME):
        return _checksum(path, path.stat().st_size) in (entry.get("sha256") for entry in entries)
    return is_from_release(path, by)


def is_foreign(path: Path, by: str = "") -> bool:
    """True if writing `path` would destroy something that is not ours. An empty file is nothing."""
    while True:
        try:
            status = path.stat()
            if stat.S_ISREG(status.st_mode) and (status.st_size == 0 or is_own(path, by)):
                return False
            now = path.stat()  # If this differs, another job has just replaced the file.
            if (now.st_ino, now.st_ctime_ns) == (status.st_ino, status.st_ctime_ns):
                return True
        except FileNotFoundError:
            return path.is_symlink()
        except NotADirectoryError:  # The write itself will say so.
            return False


def refuse_foreign(paths: Iterable[Path], fix: str = DEFAULT_FIX, *, by: str = "") -> None:
    """Stop if any of `paths` is foreign. A command calls this before its first write."""
    if foreign := [path for path in dict.fromkeys(paths) if is_foreign(path, by)]:
        writer = f"nunatak {by}".strip()
        others = ", ".join(map(str, foreign[1:4])) + (", ..." if foreign[4:] else "")
        more = f" The same holds for {len(foreign) - 1} more: {others}." if others else ""
        raise ForeignFile(
            f"{foreign[0]} would be replaced, but {writer} did not write it, or it has been "
            f"edited since.{more} {fix}"
        )


def remove_own(path: Path, by: str = "") -> None:
    """Delete `path` if it is ours. Any other file stays."""
    if is_own(path, by):
        path.unlink(missing_ok=True)


@contextmanager
def locked_ledger(folder: Path) -> Iterator[IO[bytes]]:
    """Open a folder's ledger for appending, while no other thread, process or machine does."""
    shared, private = (folder / name for name in _ledger_names())
    is_barred = shared.exists() and not os.access(shared, os.W_OK)
    with (private if is_barred else shared).open("a+b") as ledger:
        with suppress(OSError):  # Some Lustre mounts have no locks.
            fcntl.flock(ledger, fcntl.LOCK_EX)
        try:
            yield ledger
        finally:
            with suppress(OSError):  # Closing is not enough if a forked worker has the file too.
                fcntl.flock(ledger, fcntl.LOCK_UN)


def record(path: Path, content: Path, by: str = "", *, grows: bool = False) -> None:
    """Enter in the ledger that `path` is ours if it holds what the file `content` holds.

    With `grows`, it stays ours as lines are added to it.
    """
    if _is_internal(path) or has_signature(path, by, content):
        return
    if grows and any(e.get("grows") and _describes(e, content) for e in _entries(path)):
        return
    size = content.stat().st_size
    entry: Entry = {"name": path.name, "size": size, "sha256": _checksum(content, size)}
    if by:
        entry["by"] = by
    if grows:
        entry["grows"] = True
    if path.suffix == ".lca":  # Nobody edits features, so a shorter file with this head is damaged.
        entry["head"] = _head(content)
    if entry in _entries(path):
        return
    with locked_ledger(path.parent) as ledger:
        end = ledger.seek(0, os.SEEK_END)
        is_torn = end and os.pread(ledger.fileno(), 1, end - 1) != b"\n"
        ledger.write(b"\n" * bool(is_torn) + json.dumps(entry).encode() + b"\n")
        ledger.flush()
        os.fsync(ledger.fileno())


def adopt(path: Path, by: str = "") -> None:
    """Give a release's file an entry, before that of its successor would make it look edited."""
    if not _entries(path) and is_own(path, by):
        record(path, path, by)
