"""Splits the lines of a table into cells."""

import csv
import re
from collections.abc import Mapping
from typing import NamedTuple

from nunatak.files import MAX_LINE_CHARACTERS

SEPARATORS = "\t|;,"  # Of those that fit equally well, the first is taken.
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
    columns: Mapping[str, str] | None = None  # by role, where the names alone do not give them
    ends_in_text: bool = False  # True if the last cell takes the rest of the line.


def split_cells(text: str, delimiter: str, width: int = 0) -> list[str]:
    """Split one row. Raise csv.Error if a quote is left open or stands inside a quoted cell.

    Spaces part words too, so they make at most `width` cells, if that is given.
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
