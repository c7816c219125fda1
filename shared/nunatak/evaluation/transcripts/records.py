"""Transcripts with named fields: JSON manifests, and tables with a header."""

import csv
import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from nunatak.errors import UserError
from nunatak.evaluation.transcripts.entry import (
    Entry,
    Line,
    Side,
    TimedWord,
    Transcripts,
    plain_entry,
    without_marks,
)
from nunatak.prepare.importers.formats.jsonl import (
    MAX_TRANSCRIPT_CHARACTERS,
    NOT_JSON,
    json_objects,
)
from nunatak.prepare.importers.table import Header, read_rows, split_header

Record = Mapping[str, Any]

_HEADER_LINES = 30  # Any lines above the header are a title.
_MAX_LINES_PER_ROW = 2000  # A quoted cell may hold the transcript of a long recording.
# A pattern for the names of each field, less case, spaces and underscores. An earlier one wins.
_FIELDS = {
    "id": "id (utt|utterance|cut|seg|segment|sample|clip)id key utt utterance",
    "recording": "recordingid recording path audio(file)?(path|name)? wav(path|file(name)?)? "
    "file(path|name|id)? audioid name",
    "channel": "channel",
    "start": "offset (start|begin)(time)?",
    "end": "(end|stop)(time)?",
    "duration": "duration",
    "speaker": "(speaker|spk|spkr|client)(id|name)?",
    "ref": "ref(erence)?s?(text|transcript|transcription)? (ground)?truth gold target(text)?",
    "hyp": "(hyp|hypo|hypothesis|hypotheses|pred|predicted|predictions?|recogni[sz]ed|asr)"
    "(text|str|sentence|transcript|transcription|output)?",
    "text": "text sentence transcript transcription txt wrd",
    # Known fields that cannot be mistaken for the hypothesis.
    "other": "(source|target)?lang(uage)? locale gender sex age accents? split set dataset type "
    "notes? comments? remarks? "
    "model words segments tokens alignment nbest error features supervisions custom",
}


@functools.cache
def _field(name: str) -> tuple[str, int] | None:
    """The field that a key or a column stands for, and the rank of its name."""
    plain = re.sub(r"[\W_]", "", name.lower())
    for field, patterns in _FIELDS.items():
        for rank, pattern in enumerate(patterns.split()):
            if re.fullmatch(pattern, plain):
                return field, rank
    return None


def _named(names: Iterable[str], field: str) -> list[str]:
    ranks = {name: found[1] for name in names if (found := _field(name)) and found[0] == field}
    return sorted(ranks, key=ranks.__getitem__)


def is_header(names: Sequence[str], column: str | None) -> bool:
    """True if the names are those of a text and of an id, or of two texts."""
    texts = {*_named(names, "text"), *_named(names, "ref"), *_named(names, "hyp")}
    texts |= {column} & set(names) if column else set()
    return bool(texts and (_named(names, "id") or _named(names, "recording") or len(texts) > 1))


def lacks_text(line: str) -> bool:
    """True for a header that names an id and other known fields, none of which is a text."""
    fields = {(_field(name) or ("",))[0] for name in re.split(r"[\t,;|]", line)}
    has_id = not fields.isdisjoint({"id", "recording"})
    return has_id and len(fields) > 1 and fields.isdisjoint({"", "text", "ref", "hyp"})


def find_header(lines: Sequence[Line], column: str | None) -> Header | None:
    for (number, line), delimiter in product(lines[:_HEADER_LINES], "\t,;|"):
        with suppress(csv.Error):
            if is_header(names := split_header(line, delimiter), column):
                return Header(number, delimiter, names)
    return None


def table_records(
    path: Path, lines: Sequence[Line], header: Header
) -> Iterator[tuple[int, Record]]:
    names = header.names
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}:{header.line}: two columns are named {twice[0]}. Rename one.")
    for row in read_rows(lines, header, _MAX_LINES_PER_ROW):
        if row.fault or len(row.cells) < len({*names}) - 1:  # An empty text may lack its delimiter.
            cause = row.fault or "it has fewer cells than the header"
            raise UserError(f"{path}:{row.line}: this row cannot be read: {cause}.")
        yield row.line, {name: row.cells.get(name, "").strip() for name in names}


def json_records(path: Path) -> Iterator[tuple[int, Record]]:
    for number, record in json_objects(path, MAX_TRANSCRIPT_CHARACTERS):
        if record is None:
            raise UserError(f"{path}:{number}: {NOT_JSON}.")
        yield number, record


def read_records(
    path: Path, records: Iterable[tuple[int, Record]], side: Side, column: str | None
) -> Transcripts:
    """The whole file has its text in one column: `column`, or the one that is named for `side`."""
    rows = [(f"{path}:{number}", _flat(record)) for number, record in records]
    if not rows:
        return Transcripts(path, [])
    every = [part for _, record in rows for part in _supervisions(record) or [record]]
    column = _text_column(path, every, side, column)
    has_ids = any(_named(record, "id") or _named(record, "recording") for _, record in rows)
    entries = [
        _entry(place, record if has_ids else {**record, "id": str(row)}, column, side)
        for row, (place, record) in enumerate(rows, 1)
        if not (record.get("error") and "fallback" in record)  # `transcribe` failed on this file.
    ]
    return Transcripts(path, entries, column=column, rows=None if has_ids else len(rows))


def _flat(record: Record) -> Record:
    """lhotse keeps a user's own fields under `custom`."""
    return {**record["custom"], **record} if isinstance(record.get("custom"), dict) else record


def _supervisions(cut: Record) -> list[Record]:
    """A lhotse cut's supervisions. A single one inherits the cut's custom fields."""
    found = cut.get("supervisions")
    parts = [_flat(p) for p in found if isinstance(p, dict)] if isinstance(found, list) else []
    if len(parts) == 1:
        return [{**{name: cut[name] for name in cut if name != "supervisions"}, **parts[0]}]
    return parts


def _has_words(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_words, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not re.fullmatch(r"[-+\d.,:%\s]*(e[-+]?\d+)?", value)


def _text_column(path: Path, records: Sequence[Record], side: Side, column: str | None) -> str:
    names = list(dict.fromkeys(name for record in records for name in record))
    found = [column] if column in names else [] if column else _named(names, side)
    if not found and not column and (found := _named(names, "text")) and side == "hyp":
        # `text` is often the reference, beside a hypothesis under a name of the system's own.
        unknown = (name for name in names if not _field(name))
        found += [name for name in unknown if any(_has_words(r.get(name)) for r in records)]
    texts = "references" if side == "ref" else "hypotheses"
    if not found:
        raise UserError(
            f"{path} has no {column or f'column of {texts}'}, but {', '.join(names[:20])}. Name "
            f"the one with the {texts}: --{side}-column NAME."
        )
    if any(record.get(name) != record.get(found[0]) for name in found[1:] for record in records):
        raise UserError(
            f"{path}: the {texts} could be in {' or '.join(found[:20])}. Choose with "
            f"--{side}-column NAME."
        )
    return found[0]


def _value(record: Record, field: str) -> str | None:
    for name in _named(record, field):
        value = record[name]
        if isinstance(value, dict):  # lhotse's recording, or Hugging Face's audio
            value = value.get("id") or value.get("path")
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, str) and value.strip():
            return value.strip()
    return None


def _seconds(record: Record, field: str) -> float | None:
    """None unless the field is a number of seconds, with a decimal point or comma."""
    try:
        seconds = float((_value(record, field) or "").replace(",", "."))
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) else None


def _text(place: str, record: Record, column: str, side: Side) -> str:
    if column not in record:
        raise UserError(
            f'{place}: this has no {column}, as others have. Add it, as "" if there are no words.'
        )
    text = record[column] or ""
    if isinstance(text, list) and isinstance(text[0], dict):  # decode.py's n-best list
        text = text[0].get("text")
    elif isinstance(text, list) and all(isinstance(w, str) and " " not in w for w in text[1:]):
        text = " ".join(map(str, text))
    if not isinstance(text, str):
        raise UserError(
            f"{place}: {column} is neither text nor a list of words. Choose another with "
            f"--{side}-column NAME."
        )
    return text


def _entry(place: str, record: Record, column: str, side: Side, offset: float = 0) -> Entry:
    own_id, recording = _value(record, "id"), _value(record, "recording")
    if not (name := own_id or recording):
        raise UserError(f"{place}: this has no id, as others have. Add it.")
    start, end, duration = (_seconds(record, field) for field in ("start", "end", "duration"))
    if start is None and duration is not None and "audio_filepath" in record:
        start = 0.0  # NeMo leaves out an offset of zero.
    if start is not None:
        end = start + duration if end is None and duration is not None else end
        start, end = start + offset, end and end + offset
    channel = _value(record, "channel")
    if channel and re.fullmatch("[0-9]{1,2}", channel):
        name = own_id or f"{name}#{channel}"
        channel = str(int(channel) + 1)
    parts = [
        _entry(place, {"recording_id": recording, **part}, column, side, start or 0)
        for part in _supervisions(record)
    ]
    parts.sort(key=lambda part: part.start or 0)
    is_cut = parts or record.get("supervisions") == []
    entry = plain_entry(place, name, "" if is_cut else _text(place, record, column, side))
    speakers = {part.speaker for part in parts} or {_value(record, "speaker")}
    return replace(
        entry,
        items=[item for part in parts for item in part.items] or entry.items,
        recording=recording or entry.recording,
        channel=channel or entry.channel,
        start=start,
        end=end,
        speaker=speakers.pop() if len(speakers) == 1 else recording,
        words=_timed_words(record, column) if start is None else None,
        supervisions=parts,
    )


def _timed_words(record: Record, column: str) -> list[TimedWord] | None:
    """The word times that `nunatak transcribe` writes, unless its text has been edited since."""
    try:
        words = [((float(w["start"]) + float(w["end"])) / 2, w["text"]) for w in record["words"]]
        if "".join(text for _, text in words) != "".join(record[column].split()):
            return None
    except (KeyError, TypeError, ValueError, AttributeError):
        return None
    return [TimedWord(middle, [without_marks(text)]) for middle, text in words]
