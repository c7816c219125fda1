"""CSV and TSV tables, as spreadsheets save them and as people type them."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nunatak.data.corpus import Utterance
from nunatak.errors import UserError
from nunatak.files import MAX_LINE_CHARACTERS, read_lines
from nunatak.prepare.importers.columns import Row, choose_columns, roles_named, to_utterances
from nunatak.prepare.importers.config import CorpusOptions

HEADER_LINES = 30  # The header must be among the first so many lines.
_DELIMITERS = "\t,;|"
_MOST_LINES_IN_A_ROW = 50
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# A cell that ends like a file's name tells a row from a header, and from the rest of a sentence.
FILE_NAME = re.compile(r"""[^\s.]\.(?:[a-z][a-z\d]{1,3}|[A-Z][A-Z\d]{1,3})(?=["']? *[\t,;|]|"?$)""")

Line = tuple[int, str]


class Header(NamedTuple):
    """The line of a table that names its columns, and the character that parts its cells."""

    line: int
    delimiter: str
    names: list[str]
    is_row: bool = False  # True if the table has no header, and this is its first row.


def split_cells(text: str, delimiter: str) -> list[str]:
    """Split one row. Raise csv.Error if a quote is left open or stands inside a quoted cell."""
    if delimiter in ",;":
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        text = re.sub(rf'(?<!["{delimiter} ])" +(?={delimiter})', '"', text)
        return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=True))
    # Common Voice and LJSpeech escape nothing, so there a quote counts only around a whole cell.
    return [
        quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell
        for cell in text.split(delimiter)
    ]


def find_header(lines: Sequence[Line], options: CorpusOptions) -> Header | None:
    """Find the first line that names the audio and the text, or else the one that comes closest."""
    best, best_score = None, (False, False, False, 1)
    is_numbered = all((c or "").isdecimal() for c in (options.audio_column, options.text_column))
    for number, text in lines[:HEADER_LINES]:
        for delimiter in _DELIMITERS:
            try:
                names = [name.strip() for name in split_cells(text, delimiter)]
            except csv.Error:
                continue
            roles, is_row = roles_named(names, options), bool(FILE_NAME.search(text))
            if {"audio", "text"} <= roles:
                if is_numbered and (is_row or not roles_named(names, CorpusOptions())):
                    numbers = [str(n + 1) for n in range(len(names))]
                    return Header(line=number, delimiter=delimiter, names=numbers, is_row=True)
                return Header(line=number, delimiter=delimiter, names=names)
            # The closest line is only for the error, which lists the columns that there are.
            score = (len(names) > 1, not is_row, bool(roles), sum(map(bool, names)))
            if score[0] and score > best_score and (best is None or score[:3] > best_score[:3]):
                best = Header(line=number, delimiter=delimiter, names=names, is_row=is_row)
                best_score = score
    return best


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
            cells = split_cells(text, header.delimiter)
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


def read_table(path: Path, options: CorpusOptions) -> list[Utterance]:
    lines = list(read_lines(path, normalize=False))
    header = find_header(lines, options)
    if header is None or (header.is_row and header.names[0] != "1"):
        raise UserError(
            f"{path}:{header.line if header else 1}: this is no table with a header, such as "
            "`path,text`. Add one, or number the columns: --audio-column 1 --text-column 2."
        )
    while not header.names[-1]:  # Spreadsheets save empty columns too.
        header.names.pop()
    columns = choose_columns(header.names, f"{path}:{header.line}", options)
    first_row = header.line if header.is_row else header.line + 1
    body = [(number, text) for number, text in lines if number >= first_row]
    rows = list(_rows(body, header))
    return to_utterances(path, rows, columns, comma_is_decimal=header.delimiter == ";")
