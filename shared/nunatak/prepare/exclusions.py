"""prepare.sh's --exclude: a list of training utterances to leave out, such as an audit's."""

import logging
import re
from pathlib import Path

from nunatak.data.corpus import DataModule, Utterance
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.prepare.faults import EXCLUDED, faults_file, read_faults

logger = logging.getLogger(__name__)


def exclude(by_part: dict[str, list[Utterance]], listing: Path) -> None:
    """Mark the training utterances whose ids begin the lines of `listing`.

    The corpus is split already, so dev and test stay as they were, and results stay comparable.
    """
    training = [part for part in by_part if part.startswith("train")]
    known = {utterance.id for part in training for utterance in by_part[part]}
    held_out = {u.id for utterances in by_part.values() for u in utterances} - known
    listed, unknown = set(), []
    for number, line in read_lines(listing):
        # An id holds no space, but it may hold the comma at which a spreadsheet ends a cell.
        first = line.split()[0]
        quoted = re.match(r'"(.+?)"', first)
        names = [first, quoted[1] if quoted else re.split("[,;]", first)[0]]
        if found := [name for name in names if name in known]:
            listed.add(found[0])
        elif held_out.intersection(names):
            raise UserError(
                f"{listing}:{number}: {names[1]} is in dev or test, and leaving it out would "
                "change the score. Remove it from this list, and mend its label in the corpus."
            )
        elif names[1].lower() not in ("id", "") and not first.startswith("#"):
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
        by_part[part] = [u._replace(fault=EXCLUDED) if u.id in listed else u for u in by_part[part]]


def excluded_so_far(work: WorkDir, module: DataModule) -> list[tuple[str, str]]:
    """The id and the part of each utterance that the folder's last --exclude left out."""
    parts = Manifests(work.fbank, module.corpus).parts()
    files = [faults_file(work.manifests, module.corpus, part) for part in parts]
    return [(f.id, f.part) for path in files for f in read_faults(path) if f.cause == EXCLUDED]
