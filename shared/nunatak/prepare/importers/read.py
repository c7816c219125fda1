"""Reads a user's corpus as utterances, each with a part and an id of its own."""

import functools
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from nunatak.data.corpus import Utterance
from nunatak.files.disk_dict import DiskDict
from nunatak.files.disk_list import DiskList
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.folder import read_corpus
from nunatak.prepare.importers.splits import assign_parts

MAX_TEXT_CHARACTERS = 20_000


def read_user_corpus(
    corpus: Path, options: CorpusOptions, normalize: Callable[[str], str]
) -> Sequence[Utterance]:
    """Return every utterance. Nothing is left out: one that cannot be used carries its fault."""
    utterances = _named(read_corpus(corpus, options))
    first_places = DiskDict[str]()
    is_all_held_out = options.dev_share + options.test_share == 1

    def fault(utterance: Utterance) -> str:
        key = f"{utterance.part} {utterance.id}"
        if key in first_places:
            return f"the id is also at {first_places[key]}"
        first_places[key] = utterance.source
        if not utterance.command and not os.path.isfile(utterance.audio):
            return f"the audio file is missing, {utterance.audio}"
        if utterance.text is None:
            return "the audio has no transcript"
        if len(utterance.text) > MAX_TEXT_CHARACTERS:
            limit = f"over the limit of {MAX_TEXT_CHARACTERS:,} characters"
            return f"the transcript is {limit}; cut it up with nunatak align"
        # An empty reference is valid for scoring: every hypothesis word is an insertion.
        is_scored = utterance.part.startswith(("dev", "test")) or is_all_held_out
        return "" if is_scored or normalize(utterance.text) else "the transcript is empty"

    return assign_parts(
        DiskList(u._replace(fault=u.fault or fault(u)) for u in utterances), options
    )


def _as_id(name: str) -> str:
    """Replace white space, which separates the columns of result files."""
    name = name.encode(errors="replace").decode()  # A file name may be any bytes.
    return "_".join(unicodedata.normalize("NFC", name).split())


def _named(utterances: Sequence[Utterance]) -> Iterator[Utterance]:
    """An utterance with no id takes its file's name, with the folders if that is not enough."""

    def files() -> Iterator[Path]:
        return (u.audio for u in utterances if not (u.fault or u.command))

    by_stem, shared = DiskDict[str](), set()
    for path in files():
        if by_stem.setdefault(path.stem, str(path)) != str(path):
            shared.add(path.stem)
    root = functools.reduce(lambda *two: Path(os.path.commonpath(two)), files()) if shared else ""

    def recording_name(path: Path) -> str:
        return "-".join(path.relative_to(root).parts) if path.stem in shared else path.stem

    for u in utterances:
        if not u.fault:
            recording = u.recording or recording_name(u.audio)
            if u.channel is not None and not u.id:  # Two channels may speak at the same time.
                u = u._replace(id=f"{recording}-{u.channel}-{round(1000 * u.start):08}")
            if u.start or u.end is not None:
                name = u.id or f"{recording}-{round(1000 * u.start):08}"
                u = u._replace(id=name, recording=_as_id(recording))
            else:
                u = u._replace(id=u.id or recording, recording="")
        yield u._replace(id=_as_id(u.id))
