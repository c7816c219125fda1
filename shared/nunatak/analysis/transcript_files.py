"""Reads references or hypotheses, in the forms in which recognisers and corpora write them."""

import ast
import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Literal

from nunatak.data.corpus import walk_files
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.prepare.importers.detect import MAX_UTTERANCES
from nunatak.prepare.importers.jsonl import MAX_TRANSCRIPT_CHARACTERS, NOT_JSON, json_objects
from nunatak.prepare.importers.table import HEADER_LINES, Line

Side = Literal["ref", "hyp"]
Entry = tuple[int, str, str]  # This is a line's number, an utterance's id and its text.

_RECOGS = re.compile(r"(.+?):\s+(ref|hyp|timestamp_\w+)=(.*)")
_TRN = re.compile(r"(.*)\(([^()\s]+)\)\s*")
_ALTERNATIVES = re.compile(r"\{[^{}]* / [^{}]*\}")
# Keys and columns have these names, less case, spaces and underscores. An earlier name wins.
_PLAIN_TEXT = "text sentence transcript transcription txt"
_NAMES = {
    "id": "id uttid utteranceid cutid key utt path audiofilepath audio wav file filename".split(),  # noqa: SIM905
    "ref": f"ref reference {_PLAIN_TEXT}".split(),
    "hyp": f"hyp hypothesis predtext prediction {_PLAIN_TEXT}".split(),
}


def read_transcripts(path: Path, side: Side) -> dict[str, str]:
    """Return each id's text. A folder stands for its files, as `transcribe --output-dir` has them.

    `side` chooses between the two texts of a file that holds references and hypotheses.
    """
    files = [path]
    if path.is_dir():
        files = [file for file in walk_files(path) if file.suffix in (".txt", ".jsonl")]
    texts: dict[str, str] = {}
    places: dict[str, str] = {}
    for file in files:
        for number, name, text in _entries(file, side):
            if name in texts:
                raise UserError(
                    f"{file}:{number}: the id {name} is also at {places[name]}. Remove one."
                )
            texts[name], places[name] = text, f"{file}:{number}"
    if not texts:
        raise UserError(f"{path} lists no utterances. Write an id and its text on each line.")
    return texts


def _entries(path: Path, side: Side) -> Iterator[Entry]:
    lines = []
    # A tab at the end stays, since it parts an id that has spaces from its empty text.
    for number, line in read_lines(path, spaces=" \r\n", longest=MAX_TRANSCRIPT_CHARACTERS):
        if line.strip() and not line.startswith(";;"):  # That begins a comment in NIST's files.
            lines.append((number, line.lstrip(" ")))
        if len(lines) > 2 * MAX_UTTERANCES:
            raise UserError(f"{path} has over {2 * MAX_UTTERANCES:,} lines. Score it in parts.")
    if not lines:
        return iter(())
    if re.match(r'(\[\s*)?\{\s*("|$)|\[$', lines[0][1]):
        return (
            _of_record(path, *found, side)
            for found in json_objects(path, MAX_TRANSCRIPT_CHARACTERS)
        )
    if _RECOGS.fullmatch(lines[0][1]):
        return _of_recogs(path, lines, side)
    for (place, (_, line)), delimiter in product(enumerate(lines[:HEADER_LINES]), "\t,;|"):
        header = next(csv.reader([line[:1000]], delimiter=delimiter, skipinitialspace=True))
        if _key(header, "id") and _key(header, side):  # Any lines above it are a title.
            return _of_table(path, lines[place:], delimiter, side)
    if 2 * sum(bool(_TRN.fullmatch(line)) for _, line in lines) > len(lines):
        return _of_trn(path, lines)
    separator = "\t" if all("\t" in line for _, line in lines) else None
    rows = ((number, [*line.split(separator, 1), ""]) for number, line in lines)
    return ((number, cells[0].strip(), cells[1]) for number, cells in rows)


def _key(keys: Sequence[str], role: str) -> str | None:
    plain = {re.sub(r"[\W_]", "", key.lower()): key for key in keys}
    return next((plain[name] for name in _NAMES[role] if name in plain), None)


def _of_record(path: Path, number: int, record: Mapping[str, Any] | None, side: Side) -> Entry:
    if record is None:
        raise UserError(f"{path}:{number}: {NOT_JSON}.")
    id_key, text_key = _key(list(record), "id"), _key(list(record), side)
    try:
        if "supervisions" in record:  # This is a cut of lhotse's.
            text = " ".join(each["text"] for each in record["supervisions"])
        elif "hypotheses" in record:  # This is an n-best list of decode.py's.
            text = record["hypotheses"][0]["text"]
        else:
            text = record[text_key or ""] or ""
        return (
            number,
            record[id_key or ""].strip(),
            text if isinstance(text, str) else " ".join(text),
        )
    except (KeyError, IndexError, TypeError, AttributeError):
        raise UserError(
            f"{path}:{number}: this has no id or no text. Name them `id` and `text`, as in "
            '{"id": "a1", "text": "HELLO"}.'
        ) from None


def _of_table(path: Path, lines: Sequence[Line], delimiter: str, side: Side) -> Iterator[Entry]:
    # In files with tabs, a quote is mostly just a part of the text.
    quoting: Any = (
        csv.QUOTE_NONE if delimiter == "\t" and lines[0][1][0] != '"' else csv.QUOTE_MINIMAL
    )
    texts = (f"{line}\n" for _, line in lines)
    rows = csv.reader(
        texts, delimiter=delimiter, skipinitialspace=True, quoting=quoting, strict=True
    )
    try:
        names = next(rows)
        for cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error("it has more cells than the header")
            if any(cell.strip() for cell in cells):
                record = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
                yield _of_record(path, lines[rows.line_num - 1][0], record, side)
    except csv.Error as error:
        raise UserError(
            f"{path}:{lines[rows.line_num - 1][0]}: this row cannot be read ({error}). Put text "
            f'that holds {delimiter!r} in quotes, and write a " inside them as "".'
        ) from None


def _of_recogs(path: Path, lines: Sequence[Line], side: Side) -> Iterator[Entry]:
    for number, line in lines:
        match = _RECOGS.fullmatch(line)
        try:
            if match is None:
                raise ValueError
            if match[2] == side:
                is_list = match[3].startswith("[")
                yield (
                    number,
                    match[1],
                    " ".join(ast.literal_eval(match[3])) if is_list else match[3],
                )
        except (ValueError, SyntaxError, TypeError):
            raise UserError(
                f"{path}:{number}: this is no line of a recogs file, such as `ID: hyp=['A', 'B']`. "
                "Mend or remove it."
            ) from None


def _of_trn(path: Path, lines: Sequence[Line]) -> Iterator[Entry]:
    for number, line in lines:
        match = _TRN.fullmatch(line)
        if match is None:
            raise UserError(
                f"{path}:{number}: this line lacks the `(ID)` that ends the others. Add it."
            )
        if _ALTERNATIVES.search(match[1]):
            raise UserError(f"{path}:{number}: alternatives in braces are not scored. Choose one.")
        yield number, match[2], match[1]
