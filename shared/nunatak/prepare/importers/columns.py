"""From the rows of a table, or the objects of a JSONL manifest, to utterances."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nunatak.data.corpus import Utterance
from nunatak.errors import UserError
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.paths import AudioFinder, faulty, parse_seconds

# For each role, groups of names. A later group counts only if no earlier one is there.
_USUAL_NAMES = {
    "audio": (
        "audiofilepath audiopath audiofile audiofilename wavpath wavfile wavfilename filepath path",
        "audio wav file filename clip recording",
    ),
    "text": ("text sentence transcript transcription txt", "normalizedtext words wrd label"),
    "speaker": ("speaker speakerid spk spkid clientid", "speakername"),
    "id": ("id uttid utteranceid key segmentid", "utt"),
    "part": ("split", "subset partition set"),
    "start": ("start offset starttime begin begintime startms offsetms",),
    "end": ("end endtime stop endms",),
    "duration": ("duration dur durationms",),
}


class Row(NamedTuple):
    line: int
    cells: Mapping[str, str]  # by column name
    fault: str = ""


def _plain(name: str) -> str:
    """`Start (s)`, `start_sec` and `START` are one name."""
    return re.sub(r"[\W_]", "", re.sub(r"[\W_](s|secs?|seconds)\W*$", "", name.lower()))


def _candidates(role: str, names: Sequence[str], options: CorpusOptions) -> list[str]:
    if chosen := getattr(options, f"{role}_column", None):
        if chosen.isdecimal() and chosen not in names:
            return list(names[int(chosen) - 1 : int(chosen)])
        exact = [name for name in names if name == chosen]
        return exact or [name for name in names if _plain(name) == _plain(chosen)]
    groups = ([n for n in names if _plain(n) in group.split()] for group in _USUAL_NAMES[role])
    return next(filter(None, groups), [])


def roles_named(names: Sequence[str], options: CorpusOptions) -> set[str]:
    return {role for role in _USUAL_NAMES if _candidates(role, names, options)}


def choose_columns(names: Sequence[str], place: str, options: CorpusOptions) -> dict[str, str]:
    """The column of each role that has one. `place` is the header's file:line."""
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
    return columns


def to_utterances(
    path: Path, rows: Sequence[Row], columns: Mapping[str, str], *, comma_is_decimal: bool
) -> list[Utterance]:
    def cell(row: Row, role: str) -> str:
        return row.cells.get(columns[role], "").strip() if role in columns else ""

    times = (cell(row, role) for row in rows for role in ("start", "end", "duration"))
    comma_is_decimal |= any(re.fullmatch(r"0,\d+|\d+,(\d\d?|\d{4,})", time) for time in times)

    def seconds(row: Row, role: str) -> float | None:
        if not (text := cell(row, role)):
            return None
        unit = 1000 if _plain(columns[role]).endswith("ms") else 1
        return parse_seconds(text, comma_is_decimal=comma_is_decimal) / unit

    find = AudioFinder(path, [cell(row, "audio") for row in rows])
    utterances = []
    for row in rows:
        source, name = f"{path}:{row.line}", cell(row, "id")
        try:
            if row.fault or not cell(row, "audio"):
                raise ValueError(row.fault or "no audio file is named")
            start, end = seconds(row, "start"), seconds(row, "end")
            # Without a start, a duration only describes the file, and is often rounded.
            if start is not None and end is None and (duration := seconds(row, "duration")):
                end = start + duration
        except ValueError as error:
            utterances.append(faulty(source, str(error), name))
            continue
        audio, text, speaker = find(cell(row, "audio")), cell(row, "text"), cell(row, "speaker")
        utterances.append(
            Utterance(cell(row, "part"), name, audio, text, speaker, source, start or 0.0, end)
        )
    return utterances
