"""Replaces several files of a folder together, so that it never mixes old results with new."""

import fcntl
import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nunatak.files import sync, writing_to
from nunatak.files.ownership import (
    DEFAULT_FIX,
    DRAFT_PREFIX,
    adopt,
    is_own,
    locked_ledger,
    record,
    refuse_foreign,
)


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
    If anything fails, or a foreign file is in the way, `folder` stays as it was.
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
                old = {p for pattern in stale for p in folder.glob(pattern) if p not in moves}
                removals = [path for path in old if is_own(path, by)]
                if not overwrite:
                    # A foreign file with the very content is not in the way, and stays foreign.
                    moves = {p: new for p, new in moves.items() if not _is_twin(p, new, by)}
                refuse_foreign([p for p in moves if not (overwrite and p.is_file())], fix, by=by)
                _commit(folder, moves, removals, scratch, by)
        except OSError as error:
            if error.filename and Path(error.filename).is_relative_to(draft):
                error.filename = str(folder / Path(error.filename).relative_to(draft))
            raise


def _is_twin(path: Path, new: Path, by: str) -> bool:
    return path.is_file() and not is_own(path, by) and filecmp.cmp(path, new, shallow=False)


def _commit(
    folder: Path, moves: dict[Path, Path], removals: Sequence[Path], scratch: Path, by: str
) -> None:
    for path in [*moves, *removals]:
        adopt(path, by)
    for path, new in moves.items():
        sync(new)
        path.parent.mkdir(parents=True, exist_ok=True)
        record(path, new, by)
    with locked_ledger(folder), ExitStack() as undo:
        # All old files leave before a new one comes, so not even a kill can leave a mixture.
        for number, path in enumerate(filter(os.path.lexists, [*removals, *moves])):
            undo.callback(_restore, path, aside := scratch / f"old-{number}")
            shutil.move(path, aside)  # A subfolder may be a link to another disk.
        for path, new in moves.items():
            undo.callback(path.unlink, missing_ok=True)
            shutil.move(new, path)
        undo.pop_all()
    for parent in {path.parent for path in moves}:
        sync(parent)


def _restore(path: Path, aside: Path) -> None:
    if not os.path.lexists(path):
        shutil.move(aside, path)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """A hidden folder that is locked while in use, so that a killed process's can be removed."""
    for lock in folder.glob(f"{DRAFT_PREFIX}*/lock"):
        with suppress(OSError), lock.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    try:
        scratch = Path(tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=folder))
    except OSError as error:
        error.filename = str(folder)
        raise
    try:
        with (scratch / "unlocked").open("wb") as file:
            with suppress(OSError):  # Some Lustre mounts have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            (scratch / "unlocked").rename(scratch / "lock")
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
