"""Infers the delimiter and the column roles of a table that has no header."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from pathlib import Path

from nunatak.errors import UserError
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.formats.columns import roles_named
from nunatak.prepare.importers.table import FILE_NAME, SEPARATORS, Header, Line, split_cells

Column = Sequence[str]
NamesAudio = Callable[[Column], int]  # counts the cells that name a recording

_NUMBER = re.compile(r"[\d.,:]+")
_TIMES_THEN_TEXT = re.compile(r"(\S+ +){0,2}\d+[.:]\d\S* +\d+[.:]\d")  # as in STM and CTM
# These ids begin with the speaker: MLS, LibriSpeech, Google's corpora on OpenSLR, and AISHELL.
_SPEAKER_IN_ID = re.compile(
    r"(\d+)_\d+_\d{6}|(\d+)-\d+-\d{4}|([a-z]{3}_\d{4,5})_\d{8,}|BAC009(S\d{4})W\d{4}"
)


def speaker_in_id(name: str) -> str:
    match = _SPEAKER_IN_ID.fullmatch(name)
    return match[match.lastindex or 0] if match else ""


def _split(lines: Sequence[Line], separator: str) -> tuple[dict[int, list[str]], int]:
    """Return the cells of each line that has several, and the number that a row should have."""
    rows = {}
    for number, text in lines:
        try:
            cells = [cell.strip() for cell in split_cells(text, separator, 2)]
        except csv.Error:
            continue
        while cells and not cells[-1]:
            cells.pop()
        if len(cells) > 1:
            rows[number] = cells
    counts = Counter(map(len, rows.values()))
    # A comma or a colon is also part of the text, where it adds cells to some of the rows.
    width = (
        min(counts, default=0)
        if separator in ",:"
        else max(counts, key=counts.__getitem__, default=0)
    )
    return rows, width


def infer_header(
    path: Path, lines: Sequence[Line], options: CorpusOptions, names_audio: NamesAudio
) -> Header | None:
    """Return None if no column names recordings, or if a header stands above them."""
    given = {
        role: int(number) - 1
        for role in ("audio", "text", "speaker")
        if (number := getattr(options, f"{role}_column") or "").isdecimal()
    }
    candidates = []
    for separator in options.separators(f"{SEPARATORS} :"):
        rows, width = _split(lines, separator)
        evenness = sum(len(cells) == width for cells in rows.values())
        for index in [given["audio"]] if "audio" in given else range(width):
            column = [cells[index] for cells in rows.values() if index < len(cells)]
            has_suffix = any(map(FILE_NAME.search, column))
            fit = names_audio(column), has_suffix, evenness if "audio" in given else 0
            if column and max(given.values(), default=0) < max(map(len, rows.values())):
                candidates.append((fit, separator, index))
    fit, separator, audio = max(candidates, key=lambda c: c[0], default=((0, False, 0), "", 0))
    if not (fit[0] or (candidates and {"audio", "text"} <= given.keys())):
        return None

    rows, _ = _split(lines, separator)
    found = (number for number, cells in rows.items() if names_audio(cells[audio : audio + 1]))
    first = next(found, lines[0][0])
    if any(roles_named(cells, CorpusOptions()) for n, cells in rows.items() if n < first):
        return None
    body, width = _split([line for line in lines if line[0] >= first], separator)
    # Of the lines above, a title has fewer cells. A row whose audio is missing must be reported.
    first = min(n for n, cells in rows.items() if n >= first or len(cells) >= width)
    if "text" in given:
        width = max(width, max(given.values()) + 1)
        width = max(width, *map(len, body.values())) if given["text"] < width - 1 else width
        return _header(first, separator, width, {"audio": audio} | given)
    table = [cells + [""] * width for cells in body.values()]
    columns = {index: [cells[index] for cells in table] for index in range(width) if index != audio}
    if separator in ",:":
        columns[width - 1] = [", ".join(cells[width - 1 :]) for cells in body.values()]
    columns = {p: c for p, c in columns.items() if any(c) and p not in {audio, *given.values()}}
    roles = _text_and_speaker(f"{path}:{first}", audio, columns, path.name)
    header = _header(first, separator, width, {"audio": audio} | roles | given)
    return header._replace(ends_in_text=separator in ",:" and roles["text"] == width - 1)


def _header(line: int, separator: str, width: int, roles: dict[str, int]) -> Header:
    names = [str(index + 1) for index in range(max(width, max(roles.values()) + 1))]
    columns = {role: names[index] for role, index in roles.items()}
    return Header(line=line, delimiter=separator, names=names, is_row=True, columns=columns)


def _text_and_speaker(
    place: str, audio: int, columns: Mapping[int, Column], file_name: str
) -> dict[str, int]:
    """Assign roles to the non-audio columns, indexed from 0, or refuse to guess."""
    if file_name == "utt_spk_text.tsv" and columns.keys() == {1, 2}:
        return {"speaker": 1, "text": 2}
    numbers = [
        p for p, cells in columns.items() if all(map(_NUMBER.fullmatch, filter(None, cells)))
    ]
    if audio == 1 and columns.keys() == {0, 2, 3, 4, 5, 6} and numbers == [0, 5]:
        return {"text": 3}  # FLEURS: id, file, raw text, text, characters, samples and gender
    if len(numbers) > 1 or any(all(map(_TIMES_THEN_TEXT.match, c)) for c in columns.values()):
        raise UserError(
            f"{place}: the table has no header, and numbers that may be times. Add a header, such "
            "as `path,start,end,text`, or number the columns: --audio-column 1 --text-column 2."
        )
    texts = [p for p, cells in columns.items() if p not in numbers and "://" not in cells[0]]
    roles = {}
    if len(texts) == 2 and _are_similar(*map(columns.__getitem__, texts)):
        # In LJSpeech's layout the second text is the first with its numbers spelled out.
        roles["raw_text"] = texts.pop(0)
    elif len(texts) > 1:
        sentences = [p for p in texts if any(" " in c or not c.isascii() for c in columns[p])]
        words = [p for p in texts if p not in sentences and "".join(columns[p]).isalpha()]
        # Names of speakers have spaces too, but they repeat more than a column of words does.
        variety = max((len({*columns[p]}) for p in words), default=0)
        texts = [p for p in sentences if 2 * len({*columns[p]}) > variety] or texts
    if len(texts) != 1:
        options = " or ".join(str(p + 1) for p in texts)
        cause = f"the text could be in column {options}" if texts else "no column holds words"
        raise UserError(
            f"{place}: the table has no header, and {cause}. Add a header, or number the columns: "
            f"--audio-column {audio + 1} --text-column {(texts or [1])[-1] + 1}."
        )
    roles["text"] = texts[0]
    for between in range(audio + 1, texts[0]):
        cells = columns.get(between, ())
        if between not in roles.values() and len({*cells}) < len(cells):
            roles["speaker"] = between
    return roles


def _are_similar(first: Column, second: Column) -> bool:
    pairs = [(a.casefold(), b.casefold()) for a, b in zip(first, second, strict=True) if a and b]
    ratios = [SequenceMatcher(None, a[:150], b[:150]).ratio() for a, b in pairs]
    return sum(ratios) > 0.55 * len(ratios)
