"""Detects the format of a table or manifest from its content, and reads it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from nunatak.data.corpus import MODEL_LABELLED, Utterance
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.files.disk_list import DiskList
from nunatak.prepare.importers.audio_paths import CorpusFiles
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.formats import faulty
from nunatak.prepare.importers.formats.columns import roles_named
from nunatak.prepare.importers.formats.csv_table import (
    HEADER_LINES,
    SAMPLE_LINES,
    find_header,
    names_its_columns,
    read_table,
    table_layout,
)
from nunatak.prepare.importers.formats.jsonl import json_objects, read_json_lines
from nunatak.prepare.importers.formats.kaldi import read_kaldi
from nunatak.prepare.importers.formats.lhotse import manifest_kind, read_lhotse
from nunatak.prepare.importers.splits import role_of

_KALDI_FILES = ("wav.scp", "text", "segments", "utt2spk", "feats.scp")


def detect_format(path: Path, options: CorpusOptions, files: CorpusFiles) -> tuple[str, bool]:
    """Return a file's format, and whether it seems to list utterances."""
    if path.name in _KALDI_FILES:
        return "kaldi", True
    lines = list(islice(read_lines(path, normalize=False), SAMPLE_LINES))
    if not any(re.match(r'\s*(\[\s*)?(\{\s*("|$)|$)', line) for _, line in lines[:3]):
        header = find_header(lines, options)
        if header and names_its_columns(header, options):
            return "table", True
        with suppress(UserError):  # The error is raised again if the file is read.
            return (
                "headerless" if table_layout(path, lines, options, files).is_row else "table"
            ), True
        return "table", False
    record = next((r for _, r in islice(json_objects(path), HEADER_LINES) if r), {})
    if {"audio", "text"} <= roles_named(list(record), options):
        return "json", True
    kind = manifest_kind(record)
    return kind or "json", kind is not None


def read_listing(path: Path, options: CorpusOptions, files: CorpusFiles) -> DiskList[Utterance]:
    """Read one table or manifest. Ids and parts are "" where it states none."""
    form = detect_format(path, options, files)[0]
    found: Iterable[Utterance]
    if form == "kaldi":
        found = read_kaldi(path.parent, options)
    elif form in ("table", "headerless", "json"):
        found = (read_json_lines if form == "json" else read_table)(path, options, files)
    elif form == "recordings":
        raise UserError(f"{path} holds only recordings. Give the folder with their supervisions.")
    else:
        found = read_lhotse(path, form, options)
    if not (utterances := DiskList(map(_with_role, found))):
        raise UserError(f"{path} lists no utterances. Add some, or remove the file.")
    return utterances


def _with_role(utterance: Utterance) -> Utterance:
    if utterance.part == MODEL_LABELLED:
        return utterance
    if not utterance.part or role_of(utterance.part):
        return utterance._replace(part=role_of(utterance.part))
    cause = f"the split {utterance.part!r} is none of train, dev and test"
    return faulty(utterance.source, cause, utterance.id)
