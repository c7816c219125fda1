"""CSV and TSV syntax, shared by the corpus importers and `nunatak score`."""

import csv
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nunatak.files import MAX_LINE_CHARACTERS

SEPARATORS = "\t|;,"  # in order of preference
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# A cell with a file extension marks a data row, as opposed to a header or a continuation line.
FILE_NAME = re.compile(r"""[^\s.]\.(?:[a-z][a-z\d]{1,3}|[A-Z][A-Z\d]{1,3})(?=["']? *[\t,;|]|"?$)""")

Line = tuple[int, str]


class Header(NamedTuple):
    """A table's header line, with its delimiter and column names."""

    line: int
    delimiter: str
    names: list[str]
    is_row: bool = False  # True if the table has no header, and this is its first row.
    columns: Mapping[str, str] | None = None  # role -> column name
    ends_in_text: bool = False  # True if the last cell takes the rest of the line.

    @property
    def is_inferred(self) -> bool:
        """True if the columns are only numbered, and `line` is the first row."""
        return self.is_row and self.names[0] == "1"


class Row(NamedTuple):
    """One row of a table: its line number, and its cells by column name or else its fault."""

    line: int
    cells: Mapping[str, str]
    fault: str = ""


def split_cells(text: str, delimiter: str, width: int = 0) -> list[str]:
    """Split one row. Raise csv.Error if a quote is left open or stands inside a quoted cell.

    A space delimiter also separates words, so it gives at most `width` cells.
    """
    if delimiter == " ":
        return text.split(maxsplit=width - 1)
    if delimiter in ",;":
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        text = re.sub(rf'(?<!["{delimiter} ])" +(?={delimiter})', '"', text)
        return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=True))
    # Common Voice and LJSpeech escape nothing, so there a quote counts only around a whole cell.
    return [
        quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell
        for cell in text.split(delimiter)
    ]


def split_header(text: str, delimiter: str) -> list[str]:
    """The column names, less the empty columns that spreadsheets save after the last one."""
    names = [name.strip() for name in split_cells(text, delimiter)]
    while names and not names[-1]:
        names.pop()
    return names


def _row_at(
    lines: Sequence[Line], first: int, header: Header, max_lines: int
) -> tuple[list[str] | None, int]:
    """Return the cells of the row that begins at `first`, and the index of its last line.

    A quoted cell may span lines. The cells are None if the row's quotes do not pair up.
    """
    text, alone = lines[first][1], None
    for last in range(first, min(len(lines), first + max_lines)):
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


def read_rows(lines: Sequence[Line], header: Header, max_lines: int = 50) -> Iterator[Row]:
    """The rows below the header, less blank ones and its repeats. A row may span `max_lines`."""
    width = len(header.names)
    position = bisect_left(lines, (header.line + (not header.is_inferred), ""))
    while position < len(lines):
        number = lines[position][0]
        cells, position = _row_at(lines, position, header, max_lines)
        position += 1
        if header.ends_in_text and (cells is None or len(cells) > width):
            cells = lines[position - 1][1].split(header.delimiter, width - 1)
        if cells is None:
            yield Row(number, {}, 'the quotes do not pair up; write a " inside a quoted cell as ""')
        elif any(cell.strip() for cell in cells[width:]):
            cause = f"{len(cells)} cells under {width} column names"
            yield Row(number, {}, f"{cause}; put text that holds {header.delimiter!r} in quotes")
        elif any(filled := [cell.strip() for cell in cells]) and filled[:width] != header.names:
            yield Row(number, dict(zip(header.names, cells, strict=False)))
