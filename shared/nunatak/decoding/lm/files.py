"""The listing in `data/lm`, which records the ARPA files that stage 2 chose."""

from pathlib import Path
from typing import NamedTuple

from nunatak.errors import UserError
from nunatak.files import json_line, read_records, write_text

_LISTING = "lm.json"


class LmFiles(NamedTuple):
    """The model that a search uses, and a second one for the methods that rescore."""

    first: Path
    rescoring: Path | None = None


def write_listing(lm_dir: Path, files: LmFiles | None) -> None:
    """Record the choice. None means no model, even if the folder still holds an earlier one.

    A file inside the folder is listed by its name, so that the work folder can move.
    """
    roles = files._asdict() if files else {}
    record = {
        role: path.name if path.parent == lm_dir else str(path)
        for role, path in roles.items()
        if path
    }
    if read_records(lm_dir / _LISTING) != [record]:
        write_text(lm_dir / _LISTING, json_line(record))


def find_models(lm_dir: Path) -> LmFiles | None:
    """Stage 2's choice, or else the folder's only ARPA file, as in icefall's `data/lm`."""
    for record in read_records(lm_dir / _LISTING):
        if not record:
            return None
        if "first" in record:
            return LmFiles(*(lm_dir / record[role] for role in LmFiles._fields if role in record))
    found = sorted([*lm_dir.glob("*.arpa"), *lm_dir.glob("*.arpa.gz")])
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise UserError(f"{lm_dir} holds several models ({names}). Choose one with --lm.")
    return LmFiles(found[0]) if found else None
