"""Replaces several files of a folder together, so that it never mixes old results with new."""

import fcntl
import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nunatak.files import read_records, sync, write_text, writing_to
from nunatak.files.ownership import (
    DEFAULT_FIX,
    DRAFT_PREFIX,
    adopt,
    is_foreign,
    is_own,
    locked_ledger,
    record,
    refuse_foreign,
)

_JOURNAL = "renames.json"  # While this is in a scratch folder, its commit has not finished.


@contextmanager
def replacing(
    folder: Path,
    *,
    stale: Iterable[str] = (),
    by: str = "",
    fix: str = DEFAULT_FIX,
    overwrite: bool = False,
) -> Iterator[Path]:
    """Yield an empty draft folder. If the block succeeds, all its files move into `folder`.

    Files of ours that match the glob patterns `stale`, and are not in the draft, are then removed.
    If anything fails, or a foreign file is in the way, `folder` stays as it was. After a kill, the
    next call restores it before it yields, so read inside the block what the draft builds on.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with _scratch(folder) as scratch:
        draft = scratch / "new"
        try:
            with writing_to(folder):
                draft.mkdir()
                yield draft
                moves = {folder / p.relative_to(draft): p for p in sorted(draft.rglob("*"))}
                moves = {path: new for path, new in moves.items() if new.is_file()}
                if not overwrite:
                    # A foreign file with the very content is not in the way, and stays foreign.
                    moves = {p: new for p, new in moves.items() if not _is_twin(p, new, by)}
                refuse_foreign([p for p in moves if not (overwrite and p.is_file())], fix, by=by)
                _commit(folder, moves, stale, scratch, by)
        except OSError as error:
            if error.filename and Path(error.filename).is_relative_to(draft):
                error.filename = str(folder / Path(error.filename).relative_to(draft))
            raise


def _is_twin(path: Path, new: Path, by: str) -> bool:
    return is_foreign(path, by) and path.is_file() and filecmp.cmp(path, new, shallow=False)


def _commit(
    folder: Path, moves: dict[Path, Path], stale: Iterable[str], scratch: Path, by: str
) -> None:
    for path in moves:
        adopt(path, by)
    for path, new in moves.items():
        sync(new)
        path.parent.mkdir(parents=True, exist_ok=True)
        record(path, new, by)
    with locked_ledger(folder):
        # All old files leave before a new one comes, so not even a kill can leave a mixture.
        matches = {path for pattern in stale for path in folder.glob(pattern)} - moves.keys()
        old = [*(path for path in matches if is_own(path, by)), *filter(os.path.lexists, moves)]
        renames = [(path, scratch / f"old-{number}") for number, path in enumerate(old)]
        renames += [(new, path) for path, new in moves.items()]
        names = [[str(path.relative_to(folder)) for path in pair] for pair in renames]
        write_text(scratch / _JOURNAL, json.dumps({"by": by, "renames": names}))
        for source, target in renames:
            source.rename(target)
        for parent in {path.parent for path in moves}:
            sync(parent)
        (scratch / _JOURNAL).unlink()


def _undo(scratch: Path) -> None:
    """Take back the renames of a commit that did not finish, if there was one."""
    folder = scratch.parent
    for journal in read_records(scratch / _JOURNAL):
        with locked_ledger(folder):
            for names in reversed(journal["renames"]):
                source, target = (folder / name for name in names)
                # After a kill, the user may have put a file of their own in either place.
                is_ours = target.parent == scratch or is_own(target, journal["by"])
                if is_ours and os.path.lexists(target) and not os.path.lexists(source):
                    target.rename(source)
        (scratch / _JOURNAL).unlink()


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """A hidden folder that is locked while in use, so that a killed process's can be cleared."""
    for lock in folder.glob(f"{DRAFT_PREFIX}*/lock"):
        with suppress(OSError):
            with lock.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _undo(lock.parent)
            shutil.rmtree(lock.parent)
    try:
        scratch = folder / Path(tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=folder)).name
    except OSError as error:
        error.filename = str(folder)
        raise
    try:
        with (scratch / "unlocked").open("wb") as file:
            with suppress(OSError):  # Some Lustre mounts have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            (scratch / "unlocked").rename(scratch / "lock")
            try:
                yield scratch
            finally:
                _undo(scratch)
    finally:
        if not (scratch / _JOURNAL).exists():  # Otherwise it still holds old files.
            shutil.rmtree(scratch, ignore_errors=True)
