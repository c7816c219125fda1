"""CSV and TSV tables, as spreadsheets save them and as people type them."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nunatak.data.corpus import Utterance
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.prepare.importers.cells import FILE_NAME, SEPARATORS, Header, Line, split_cells
from nunatak.prepare.importers.columns import (
    Row,
    choose_columns,
    column_of,
    roles_named,
    to_utterances,
)
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.corpus_files import CorpusFiles
from nunatak.prepare.importers.headerless import infer_header, speaker_in_id
from nunatak.prepare.importers.paths import AudioFinder

HEADER_LINES = 30  # The header must be among the first so many lines.
SAMPLE_LINES = 200  # A table with no header is judged from so many lines.
_MOST_LINES_IN_A_ROW = 50
_LONGEST_NAME, _LONGEST_PATH = 60, 1000  # These are in characters.


def find_header(lines: Sequence[Line], options: CorpusOptions) -> Header | None:
    """Find the first line that names the audio and the text, or else the one that comes closest."""
    best, best_score = None, (False, False, False, 1)
    for number, text in lines[:HEADER_LINES]:
        for delimiter in options.separators(SEPARATORS):
            try:
                names = [name.strip() for name in split_cells(text, delimiter)]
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
    """Any line has the columns that flags give by number, so it needs a usual name too."""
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
    while not header.names[-1]:  # Spreadsheets save empty columns too.
        header.names.pop()
    place = f"{path}:{header.line}"
    roles = roles_named(header.names, options)
    if roles & {"audio", "id", "text"} == {"id", "text"} and not options.audio_column:
        name = column_of("id", header.names)  # VoxPopuli's recordings are named by their ids.
        rows = _rows([line for line in lines if line[0] > header.line], header)
        if names_audio([row.cells.get(name, "").strip() for row in rows]):
            options = replace(options, audio_column=name)
    return header._replace(columns=choose_columns(header.names, place, options))


def _row_at(lines: Sequence[Line], first: int, header: Header) -> tuple[list[str] | None, int]:
    """Return the cells of the row that begins at `first`, and the index of its last line.

    A quoted cell may span lines. The cells are None if the row's quotes do not pair up.
    """
    text, alone = lines[first][1], None
    for last in range(first, min(len(lines), first + _MOST_LINES_IN_A_ROW)):
        if last > first:
            # A row of its own must not vanish into a quote that was left open.
            text = f"{text}\n{lines[last][1]}"
            if sum(bool(FILE_NAME.search(line)) for _, line in lines[first : last + 1]) > 1:
                break
            if header.delimiter not in ",;" and text.count(header.delimiter) >= len(header.names):
                break
        try:
            cells = split_cells(text, header.delimiter, len(header.names))
        except csv.Error:
            continue
        if header.delimiter in ",;" or not (cells[-1][:1] == '"' and cells[-1].count('"') % 2):
            return cells, last
        alone = alone or cells
    return alone, first


def _rows(lines: Sequence[Line], header: Header) -> Iterator[Row]:
    position = 0
    while position < len(lines):
        number = lines[position][0]
        cells, position = _row_at(lines, position, header)
        position += 1
        if header.ends_in_text and (cells is None or len(cells) > len(header.names)):
            cells = lines[position - 1][1].split(header.delimiter, len(header.names) - 1)
        if cells is None:
            yield Row(
                line=number,
                cells={},
                fault='the quotes do not pair up; write a " inside a quoted cell as ""',
            )
        elif any(cell.strip() for cell in cells[len(header.names) :]):
            cause = f"{len(cells)} cells under {len(header.names)} column names"
            yield Row(
                line=number,
                cells={},
                fault=f"{cause}; put text that holds {header.delimiter!r} in quotes",
            )
        elif any(filled := [cell.strip() for cell in cells]) and filled != header.names:
            yield Row(line=number, cells=dict(zip(header.names, cells, strict=False)))


def read_table(path: Path, options: CorpusOptions, files: CorpusFiles) -> list[Utterance]:
    lines = list(read_lines(path, normalize=False))
    header = table_layout(path, lines, options, files)
    assert header.columns
    first_row = header.line if header.is_row and header.names[0] == "1" else header.line + 1
    rows = list(_rows([line for line in lines if line[0] >= first_row], header))
    found = to_utterances(
        path, rows, header.columns, files, comma_is_decimal=header.delimiter == ";"
    )
    if first_row == header.line and "speaker" not in header.columns:
        found = [u._replace(speaker=speaker_in_id(u.audio.stem)) for u in found]
    return found
