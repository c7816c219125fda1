"""prepare.sh's --exclude: a list of training utterances to leave out, such as an audit's."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from nunatak.data.corpus import DataModule
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.prepare.faults import EXCLUDED, faults_file, read_faults
from nunatak.prepare.parts import Part

logger = logging.getLogger(__name__)


def exclude(by_part: Mapping[str, Part], listing: Path) -> None:
    """Mark the training utterances whose ids begin the lines of `listing`.

    The corpus is split already, so dev and test stay as they were, and results stay comparable.
    """
    lines = []
    for number, line in read_lines(listing):
        # An id holds no space, but it may hold the comma at which a spreadsheet ends a cell.
        first = line.split()[0]
        quoted = re.match(r'"(.+?)"', first)
        lines.append((number, [first, quoted[1] if quoted else re.split("[,;]", first)[0]]))
    named = {name for _, names in lines for name in names}
    found_in = {part: {u.id for u in own if u.id in named} for part, own in by_part.items()}
    training = [part for part in by_part if part.startswith("train")]
    known = {name for part in training for name in found_in[part]}
    held_out = set[str]().union(*found_in.values()) - known
    listed, unknown = set(), []
    for number, names in lines:
        if found := [name for name in names if name in known]:
            listed.add(found[0])
        elif held_out.intersection(names):
            raise UserError(
                f"{listing}:{number}: {names[1]} is in dev or test, and leaving it out would "
                "change the score. Remove it from this list, and mend its label in the corpus."
            )
        elif names[1].lower() not in ("id", "") and not names[0].startswith("#"):
            unknown.append(f"{listing}:{number}: {names[1]}")
    if unknown and not listed:
        raise UserError(
            f"{unknown[0]} is no id of this corpus, nor is any other in the list. Begin each line "
            "with an id, or give --exclude '' to use no list."
        )
    if unknown:
        logger.warning(
            "%s is no id of this corpus; the list has %d such.", unknown[0], len(unknown)
        )
    for part in training:
        by_part[part].excluded = listed


def excluded_so_far(work: WorkDir, module: DataModule) -> list[tuple[str, str]]:
    """The id and the part of each utterance that the folder's last --exclude left out."""
    parts = Manifests(work.fbank, module.corpus).parts()
    files = [faults_file(work.manifests, module.corpus, part) for part in parts]
    return [(f.id, f.part) for path in files for f in read_faults(path) if f.cause == EXCLUDED]
