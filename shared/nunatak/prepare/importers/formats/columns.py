"""Turns the rows of a table, or the objects of a JSONL manifest, into utterances."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from nunatak.data.corpus import Utterance
from nunatak.errors import UserError
from nunatak.files.disk_list import DiskList
from nunatak.prepare.importers.audio_paths import AudioFinder, CorpusFiles
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.formats import faulty
from nunatak.prepare.importers.formats.times import TIME_ROLES, SpanReader, time_names
from nunatak.prepare.importers.table import Row

# Each role has groups of names. A later group counts only if no name of an earlier one is there.
_USUAL_NAMES = {
    "audio": (
        "audiofilepath audiopath audiofile audiofilename wavpath wavfile wavfilename filepath path",
        "audio wav file filename clip recording",
    ),
    "text": ("text sentence transcript transcription txt", "normalizedtext words wrd label"),
    "speaker": ("speaker speakerid spk spkid clientid", "speakername"),
    "id": ("id uttid utteranceid key segmentid", "utt"),
    "part": ("split", "subset partition set"),
    "start": (
        "start offset starttime begin begintime startms offsetms",
        time_names("start offset starttime begin begintime"),
    ),
    "end": ("end endtime stop endms", time_names("end endtime stop stoptime")),
    "duration": ("duration dur durationms", time_names("duration dur")),
}


def _plain(name: str) -> str:
    """Normalise a column name, so that `Start (s)`, `start_sec` and `START` are equal."""
    return re.sub(r"[\W_]", "", re.sub(r"[\W_](s|secs?|seconds)\W*$", "", name.lower()))


def _candidates(role: str, names: Sequence[str], options: CorpusOptions) -> list[str]:
    if chosen := getattr(options, f"{role}_column", None):
        if chosen.isdecimal() and chosen not in names:
            return list(names[int(chosen) - 1 : int(chosen)])
        exact = [name for name in names if name == chosen]
        return exact or [name for name in names if _plain(name) == _plain(chosen)]
    groups = ([n for n in names if _plain(n) in group.split()] for group in _USUAL_NAMES[role])
    return next(filter(None, groups), [])


def column_of(role: str, names: Sequence[str]) -> str:
    return _candidates(role, names, CorpusOptions())[0]


def roles_named(names: Sequence[str], options: CorpusOptions) -> set[str]:
    return {role for role in _USUAL_NAMES if _candidates(role, names, options)}


def choose_columns(names: Sequence[str], place: str, options: CorpusOptions) -> dict[str, str]:
    """Return the column of each role that has one. `place` is the header's file:line."""
    columns = {}
    for role in _USUAL_NAMES:
        found, has_flag = _candidates(role, names, options), hasattr(options, f"{role}_column")
        fix = f"Name it with --{role}-column" if has_flag else "Rename all but one"
        if len(found) > 1:
            fix = fix if len(set(found)) > 1 else "Rename all but one"
            raise UserError(
                f"{place}: the {role} could be in {' or '.join(map(repr, found))}. {fix}."
            )
        if found:
            columns[role] = found[0]
        elif role in ("audio", "text") or getattr(options, f"{role}_column", None):
            listed = ", ".join(name[:40] for name in names[:20])
            raise UserError(f"{place}: there is no {role} column among: {listed}. {fix}.")
    if "raw_text" in names and columns["text"] == "normalized_text":
        columns["raw_text"] = "raw_text"  # VoxPopuli leaves some of the normalised ones empty.
    if {"start", "end", "score", "channel"} <= {*names}:
        # `nunatak align` wrote this. In other tables the channel may count from 1, or be a name.
        columns["channel"] = "channel"
    return columns


def to_utterances(
    path: Path,
    rows: Iterable[Row],
    columns: Mapping[str, str],
    files: CorpusFiles,
    *,
    comma_is_decimal: bool,
) -> Iterator[Utterance]:
    """Make an utterance of each row. `columns` gives the column of each role."""
    cells, origins = DiskList[dict[str, str]](), DiskList[tuple[int, str]]()
    for row in rows:
        cells.append({role: row.cells[n].strip() for role, n in columns.items() if n in row.cells})
        origins.append((row.line, row.fault))
    time_columns = {role: _plain(columns[role]) for role in TIME_ROLES if role in columns}
    spans = SpanReader(time_columns, cells, comma_is_decimal=comma_is_decimal)
    find = AudioFinder(path, DiskList(cell.get("audio", "") for cell in cells), files)
    for (line, fault), cell in zip(origins, cells, strict=True):
        source, name = f"{path}:{line}", cell.get("id", "")
        try:
            if fault or not cell.get("audio"):
                raise ValueError(fault or "no audio file is named")
            audio = find.one(cell["audio"], cell.get("part", ""))
            start, end = spans.read(cell, audio)
            stated = spans.stated_length(cell, audio, is_nemo=columns["audio"] == "audio_filepath")
        except ValueError as error:
            yield faulty(source, str(error), name)._replace(part=cell.get("part", ""))
            continue
        yield Utterance(
            part=cell.get("part", ""),
            id=name,
            audio=audio,
            text=cell.get("text") or cell.get("raw_text", ""),
            speaker=cell.get("speaker", ""),
            source=source,
            start=start,
            end=end,
            channel=int(cell["channel"]) if cell.get("channel", "").isdecimal() else None,
            stated=stated,
        )
