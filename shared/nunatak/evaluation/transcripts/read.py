"""Detects the format of a transcript file from its content, and reads it or refuses."""

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from nunatak.data.corpus import walk_files
from nunatak.errors import UserError
from nunatak.evaluation.transcripts import nist, records
from nunatak.evaluation.transcripts.entry import Entry, Line, Side, Transcripts, plain_entry
from nunatak.files import read_lines
from nunatak.prepare.importers.formats.jsonl import MAX_TRANSCRIPT_CHARACTERS

PlainForm = Literal["kaldi", "lines"]

MAX_LINES = 4_000_000
# A folder stands for its files of the first of these kinds that it has.
_SUFFIXES = ((".txt", ".jsonl"), (".ctm", ".stm", ".trn"))
_JSON = re.compile(r'(\[\s*)?\{\s*("|$)|\[$')
_RECOGS = re.compile(r"(.+?):\s+(ref|hyp|timestamp_\w+)=(.*)")
# An id has a digit, an underscore or a slash, as a word has not. A file's name is one too.
_ID = re.compile(r"(?=.*[\d_/\\])[\w./\\~][^\s,;|\"<>]*|[^\t]*\.(?i:wav|flac|mp[34]|m4a|ogg|opus)")
_CHANNEL_SUFFIX = re.compile(r"#\d+$")
_TIMES = re.compile(r"(?:\S+\s+){0,4}?(?:[\d:]*\d\.\d+(?:\s+(?:--?>?\s+)?|$)){2}")
_FORMS = (
    "Give Kaldi text (`utt1 HELLO`), trn, STM, CTM, recogs, JSONL, or a table with a header such "
    "as `id,text`. For a sentence on each line and no ids, add --read-as lines. If each line's "
    "first word is its id and the rest its text, add --read-as kaldi."
)


class UnknownForm(UserError):
    """The file could be Kaldi text, but nothing shows that its first words are ids."""


class Reader(NamedTuple):
    """Reads references or hypotheses. `side` selects the text in a file that holds both."""

    side: Side
    column: str | None = None
    form: PlainForm | None = None
    known_ids: Collection[str] = ()  # The other side has these, so they are ids in any shape.

    def read(self, path: Path) -> Transcripts:
        found = self._read_folder(path) if path.is_dir() else self._read_file(path)
        if not found.entries:
            raise UserError(f"{path} lists no utterances. Write an id and its text on each line.")
        if self.column and not found.column:
            raise UserError(f"{path} has no named columns. Leave out --{self.side}-column.")
        places: dict[tuple[object, ...], Entry] = {}
        for entry in found.entries:
            span = (entry.start, entry.end, entry.speaker) if entry.start is not None else ()
            own = span if entry.id.startswith(entry.recording) else ()
            if (other := places.setdefault((entry.id, entry.channel, *own), entry)) is not entry:
                raise UserError(
                    f"{entry.place}: the id {entry.id} is also at {other.place}. Remove one."
                )
        return found

    def _read_folder(self, folder: Path) -> Transcripts:
        every = list(walk_files(folder))
        kinds = ([file for file in every if file.suffix.lower() in kind] for kind in _SUFFIXES)
        files = next(filter(None, kinds), [])
        if self.form == "lines":  # Each file is the text of the recording that it is named for.
            texts = {file: " ".join(line for _, line in _lines(file)) for file in files}
            return Transcripts(folder, [plain_entry(str(f), f.stem, t) for f, t in texts.items()])
        parts = [self._read_file(file) for file in files]
        for part in (part for part in parts if part.rows):
            raise UserError(f"{part.path} has no ids. Add them, or score that file alone.")
        return Transcripts(
            path=folder,
            entries=[entry for part in parts for entry in part.entries],
            is_nist=any(part.is_nist for part in parts),
            column=next((part.column for part in parts if part.column), None),
        )

    def _read_file(self, path: Path) -> Transcripts:
        every = list(_lines(path))
        if self.form == "lines":
            entries = [plain_entry(f"{path}:{n}", str(n), line) for n, line in every if line]
            return Transcripts(path, entries, rows=len(every))
        # NIST's comments begin with ;;
        lines = [(n, line) for n, line in every if line.strip() and not line.startswith(";;")]
        if not lines or self.form == "kaldi":
            return Transcripts(path, _kaldi_entries(path, lines))
        if _JSON.match(lines[0][1]):
            return records.read_records(path, records.json_records(path), self.side, self.column)
        if _RECOGS.fullmatch(lines[0][1]):
            return Transcripts(path, list(_recogs_entries(path, lines, self.side)))
        if header := records.find_header(lines, self.column):
            rows = records.table_records(path, lines, header)
            return records.read_records(path, rows, self.side, self.column)
        if records.lacks_text(lines[0][1]):
            raise UserError(
                f"{path}:{lines[0][0]}: the header names no column of text. Add one named `text`, "
                f"or give --{self.side}-column."
            )
        if _is_timed(path, lines, nist.CTM, ".ctm"):
            return Transcripts(path, nist.read_ctm(path, lines), is_nist=True)
        if _is_timed(path, lines, nist.STM, ".stm"):
            return Transcripts(path, nist.read_stm(path, lines), is_nist=True)
        if _is_trn(lines):
            return Transcripts(path, nist.read_trn(path, lines), is_nist=True)
        if len(first := lines[0][1].split()) == 2 and records.is_header(first, None):
            lines = lines[1:]
        entries = _kaldi_entries(path, lines)
        self._check_kaldi(path, lines, entries)
        return Transcripts(path, entries)

    def _check_kaldi(self, path: Path, lines: Sequence[Line], entries: Sequence[Entry]) -> None:
        """Nearly any text splits into a first word and a rest, so Kaldi text has to show more."""
        for (number, line), entry in zip(lines, entries, strict=True):
            if re.search(r"\t.*\S.*\t.*\S", line[:2000]) or re.match(r"\S+\s*\|.*\|", line):
                raise UserError(
                    f"{path}:{number}: this has over two columns, and no header names them. Add "
                    "one, such as `id`, `speaker` and `text`."
                )
            if entry.id not in self.known_ids and not _ID.fullmatch(
                _CHANNEL_SUFFIX.sub("", entry.id)
            ):
                if 2 * sum(other.id in self.known_ids for other in entries) > len(entries):
                    return
                raise UnknownForm(
                    f"{path}:{number}: the format is not known, since {entry.id[:40]!r} does not "
                    f"look like an id. {_FORMS}"
                )
        if lines and all(_TIMES.match(line) for _, line in lines):
            raise UserError(
                f"{path}:{lines[0][0]}: the lines hold times, but are not STM or CTM. {_FORMS}"
            )


def _lines(path: Path) -> Iterator[Line]:
    """Blank lines too. A tab at the end stays, since it separates an id from its empty text."""
    for number, line in read_lines(path, spaces="", longest=MAX_TRANSCRIPT_CHARACTERS):
        if number > MAX_LINES:
            raise UserError(f"{path} has over {MAX_LINES:,} lines. Score it in parts.")
        yield number, line.strip(" \r\n")


def _is_timed(path: Path, lines: Sequence[Line], form: re.Pattern[str], suffix: str) -> bool:
    """Kaldi text may hold whole numbers where times would be, but not after a channel's name."""
    is_named = suffix in map(str.lower, path.suffixes)
    matches = [match for _, line in lines[:1000] if (match := form.fullmatch(line))]
    if 2 * len(matches) < len(lines[:1000]):
        return False
    if form is nist.CTM and ".stm" in map(str.lower, path.suffixes):
        return False
    return is_named or any(
        "." in match["start"] + match["end"]
        or (match["channel"] in ("A", "B", "0", "1", "2") and re.search(r"[^\W\d]", match["text"]))
        for match in matches
    )


def _is_trn(lines: Sequence[Line]) -> bool:
    """A line of Kaldi text may end in a word in parentheses, as `utt1 WELL (laughs)` does."""
    ids = [match["id"] for _, line in lines if (match := nist.TRN.fullmatch(line))]
    is_kaldi = all(_ID.fullmatch(line.split()[0]) for _, line in lines)
    if is_kaldi and not any(map(_ID.fullmatch, ids)):
        return False
    return 2 * len(ids) >= len(lines) + is_kaldi


def _kaldi_entries(path: Path, lines: Sequence[Line]) -> list[Entry]:
    """Where every line has a tab, an id is all before it, and may hold spaces."""
    separator = "\t" if all("\t" in line.lstrip() or " " not in line for _, line in lines) else None
    rows = ((number, [*line.lstrip().split(separator, 1), ""]) for number, line in lines)
    return [plain_entry(f"{path}:{number}", cells[0].strip(), cells[1]) for number, cells in rows]


def _recogs_entries(path: Path, lines: Sequence[Line], side: Side) -> Iterator[Entry]:
    for number, line in lines:
        match = _RECOGS.fullmatch(line)
        try:
            if match is None:
                raise ValueError
            if match[2] == side:
                is_list = re.match(r"""\[(['"\]]|\w+\()""", match[3])
                text = " ".join(ast.literal_eval(match[3])) if is_list else match[3]
                yield plain_entry(f"{path}:{number}", match[1], text)
        except (ValueError, SyntaxError, TypeError):
            raise UserError(
                f"{path}:{number}: this is no line of a recogs file, such as `ID: hyp=['A', 'B']`. "
                "Correct or remove it."
            ) from None
