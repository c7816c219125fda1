"""JSONL manifests, such as NeMo's and WeNet's."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from nunatak.data.corpus import Utterance
from nunatak.errors import UserError
from nunatak.files import MAX_LINE_CHARACTERS, read_lines
from nunatak.prepare.importers.audio_paths import CorpusFiles
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.formats.columns import Row, choose_columns, to_utterances

NOT_JSON = "not a JSON object; write one on each line"
# `nunatak transcribe` writes one line per recording, of about 0.7 million characters per hour.
MAX_TRANSCRIPT_CHARACTERS = 50_000_000
# Numbers stay as they are written, so that a transcript such as 1.50 does too.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)


def json_objects(
    path: Path, longest: int = MAX_LINE_CHARACTERS
) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield each line's number and its object, or None if it holds none. A JSON list works too."""
    lines = read_lines(path, normalize=False, longest=longest)
    for count, (number, line) in enumerate(lines):
        if not count and (line.lstrip()[:1] == "[" or line.strip() == "{"):
            yield from _spread_objects(path, list(chain([(number, line)], lines)))
            return
        try:
            record = _DECODER.decode(line.removesuffix(","))
        except (ValueError, RecursionError):
            record = None
        yield number, record if isinstance(record, dict) else None


def _spread_objects(
    path: Path, lines: list[tuple[int, str]]
) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield the objects of a JSON list, or objects that are indented over several lines."""
    text, position, row = "\n".join(line for _, line in lines), 0, 0
    while position < len(text):
        if text[position] in "[], \t\n":
            end = position + 1
        else:
            try:
                record, end = _DECODER.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                number = lines[getattr(error, "lineno", row + 1) - 1][0]
                raise UserError(f"{path}:{number}: {NOT_JSON}.") from None
            yield lines[row][0], record if isinstance(record, dict) else None
        row, position = row + text.count("\n", position, end), end


def is_transcript(record: dict[str, Any]) -> bool:
    """Whether `nunatak transcribe` wrote this object, so that its text is a pseudo-label."""
    return record.keys() >= {"path", "words", "fallback"}


def read_json_lines(path: Path, options: CorpusOptions, files: CorpusFiles) -> Iterator[Utterance]:
    names = list(dict.fromkeys(name for _, record in json_objects(path) for name in record or ()))
    place = f"{path}:{next((line for line, _ in json_objects(path)), 1)}"
    if not names:
        raise UserError(f"{place}: {NOT_JSON}.")
    columns = choose_columns(names, place, options)

    def row(line: int, record: dict[str, Any] | None) -> Row:
        if record is None:
            return Row(line=line, cells={}, fault=NOT_JSON)
        if is_transcript(record):
            cause = "a pseudo-label is among other rows; move it to a .jsonl file of its own"
            return Row(line=line, cells={}, fault=cause)
        if columns["text"] not in record:  # unlike an empty transcript
            return Row(line=line, cells={}, fault=f"the object has no {columns['text']}")
        cells = {name: record[name] for name in columns.values() if record.get(name) is not None}
        if isinstance(audio := cells.get(columns["audio"]), dict):  # Hugging Face's Audio
            cells[columns["audio"]] = audio.get("path")
        for name, value in cells.items():
            if not isinstance(value, str) or "\0" in value or not _is_text(value):
                return Row(line=line, cells={}, fault=f"{name} is neither text nor a number")
        return Row(line=line, cells=cells)

    rows = (row(line, record) for line, record in json_objects(path))
    return to_utterances(path, rows, columns, files, comma_is_decimal=False)


def _is_text(value: str) -> bool:
    """JSON can escape a lone surrogate, which UTF-8 cannot encode."""
    return value.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in value)
