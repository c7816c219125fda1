"""An output folder in which a command replaces only what it wrote itself, and nobody has edited."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from nunatak.errors import UserError
from nunatak.files import atomic_write, read_records

# In the output folder: the checksum of each file written there, so that a rerun knows its own.
LEDGER_NAME = ".nunatak-transcribed.jsonl"


def recording_names(paths: Sequence[str]) -> dict[str, str]:
    """Name each file by its stem, or by its path below the common folder if the stem is shared."""
    places = {path: Path(os.path.abspath(path)) for path in paths}

    def key(place: Path) -> str:  # A CTM file, or a disk that ignores case, sees it so.
        return "_".join(place.stem.split()).casefold()

    stems = Counter(map(key, set(places.values())))
    clashing = {place for place in places.values() if stems[key(place)] > 1}
    root = os.path.commonpath([place.parent for place in clashing] or [Path()])
    return {
        path: str(place.relative_to(root)) if place in clashing else place.stem
        for path, place in places.items()
    }


def _ledger_entry(name: str, data: bytes) -> dict[str, str]:
    return {"name": name, "sha256": hashlib.sha256(data).hexdigest()}


def refuse_foreign_files(folder: Path, names: Sequence[str], command: str) -> None:
    """Stop if an output would replace a file that is not this command's own, unedited."""
    written = {json.dumps(entry) for entry in read_records(folder / LEDGER_NAME)}
    foreign = [
        folder / name
        for name in names
        if (folder / name).is_file()
        and json.dumps(_ledger_entry(name, (folder / name).read_bytes())) not in written
    ]
    if foreign:
        more = f" The same holds for {len(foreign) - 1} more." if len(foreign) > 1 else ""
        raise UserError(
            f"{foreign[0]} would be replaced, but {command} did not write it, or it has been "
            f"edited since.{more} Give another --output-dir, or --overwrite true."
        )


def write_own_file(folder: Path, name: str, text: str) -> None:
    data = text.encode(errors="surrogateescape")  # A name keeps its bytes, in any locale.
    with atomic_write(folder / name, overwrite=True) as file:
        # The entry comes first, so that an interruption leaves no file without one.
        with (folder / LEDGER_NAME).open("a") as ledger:
            print(json.dumps(_ledger_entry(name, data)), file=ledger)
        file.write(data)
