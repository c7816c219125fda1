"""CSV and TSV tables, as spreadsheets save them and as people type them."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nunatak.data.corpus import Utterance
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.files.disk_list import DiskList
from nunatak.prepare.importers.audio_paths import AudioFinder, CorpusFiles
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.formats.columns import (
    choose_columns,
    column_of,
    roles_named,
    to_utterances,
)
from nunatak.prepare.importers.formats.headerless import infer_header, speaker_in_id
from nunatak.prepare.importers.table import (
    FILE_NAME,
    SEPARATORS,
    Header,
    Line,
    read_rows,
    split_header,
)

HEADER_LINES = 30  # number of lines searched for the header
SAMPLE_LINES = 200  # number of lines from which a missing header is inferred
_LONGEST_NAME, _LONGEST_PATH = 60, 1000  # characters


def find_header(lines: Sequence[Line], options: CorpusOptions) -> Header | None:
    """Find the first line that names the audio and the text, or else the one that comes closest."""
    best, best_score = None, (False, False, False, 1)
    for number, text in lines[:HEADER_LINES]:
        for delimiter in options.separators(SEPARATORS):
            try:
                names = split_header(text, delimiter)
            except csv.Error:
                continue
            is_row = bool(FILE_NAME.search(text))
            header = Header(line=number, delimiter=delimiter, names=names, is_row=is_row)
            if names_its_columns(header, options):
                return header
            # The closest line may name the audio by an id. Otherwise the error lists its columns.
            has_roles = bool(roles_named(names, CorpusOptions()))
            score = (len(names) > 1, not is_row, has_roles, sum(map(bool, names)))
            if score[0] and score > best_score and (best is None or score[:3] > best_score[:3]):
                best, best_score = header, score
    return best


def names_its_columns(header: Header, options: CorpusOptions) -> bool:
    """Column numbers match any line, so with them a header needs a known column name too."""
    if not {"audio", "text"} <= roles_named(header.names, options):
        return False
    is_numbered = all((c or "").isdecimal() for c in (options.audio_column, options.text_column))
    is_header = not header.is_row and bool(roles_named(header.names, CorpusOptions()))
    return not is_numbered or (is_header and all(len(n) < _LONGEST_NAME for n in header.names))


def table_layout(
    path: Path, lines: Sequence[Line], options: CorpusOptions, files: CorpusFiles
) -> Header:
    """Return the table's header, or what stands in for it, with the column of each role."""
    lines = lines[:SAMPLE_LINES]

    def names_audio(cells: Sequence[str]) -> int:
        cells = [cell for cell in cells if cell and len(cell) < _LONGEST_PATH]
        return sum(map(AudioFinder(path, cells, files).names_recording, cells))

    header = find_header(lines, options)
    if not (header and names_its_columns(header, options)):
        if lines and (inferred := infer_header(path, lines, options, names_audio)):
            return inferred
        if header is None or header.is_row or not roles_named(header.names, CorpusOptions()):
            raise UserError(
                f"{path}:{header.line if header else 1}: this is no table with a header, such as "
                f"`path,text`, and no column names recordings below {files.root}. Unpack the audio "
                "there, add a header, or give --audio-column 1 --text-column 2 and --separator."
            )
    place = f"{path}:{header.line}"
    roles = roles_named(header.names, options)
    if roles & {"audio", "id", "text"} == {"id", "text"} and not options.audio_column:
        name = column_of("id", header.names)  # VoxPopuli's recordings are named by their ids.
        rows = read_rows(lines, header)
        if names_audio([row.cells.get(name, "").strip() for row in rows]):
            options = replace(options, audio_column=name)
    return header._replace(columns=choose_columns(header.names, place, options))


def read_table(path: Path, options: CorpusOptions, files: CorpusFiles) -> Iterator[Utterance]:
    lines = DiskList(read_lines(path, normalize=False))
    header = table_layout(path, lines, options, files)
    assert header.columns
    rows = read_rows(lines, header)
    found = to_utterances(
        path, rows, header.columns, files, comma_is_decimal=header.delimiter == ";"
    )
    if header.is_inferred and "speaker" not in header.columns:
        found = (u._replace(speaker=speaker_in_id(u.audio.stem)) for u in found)
    return found
