"""The two tables of an output folder, which hold all recordings that were ever aligned into it."""

import csv
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nunatak.files import as_table, locked
from nunatak.files.draft import replacing
from nunatak.files.ownership import refuse_foreign
from nunatak.inference.transcribe.config import OVERWRITE_FIX
from nunatak.inference.transcribe.names import recording_names

SEGMENTS_NAME, LEFT_OUT_NAME = "segments.csv", "left-out.tsv"
_SEGMENT_COLUMNS = ("id", "path", "start", "end", "text", "score", "unchecked", "channel")
# `ids` names the recording as talk-*. With its path here, stage 1 would see a table of utterances.
_LEFT_OUT_COLUMNS = ("text_file", "cause", "line", "start", "end", "passage", "ids", "channel")
NOT_ALIGNED = "not aligned"
_ID_END = re.compile(r"(#\d+)?-(\d{8}|\*)$")

Row = Mapping[str, object]


class Result(NamedTuple):
    """What one recording adds to the folder. One that failed has no files."""

    audio: Path
    text: Path | None
    files: Mapping[str, str]  # file name -> content
    segments: Sequence[Row]
    left_out: Sequence[Row]

    @classmethod
    def failed(cls, audio: Path, text: Path | None, why: str) -> "Result":
        return cls(audio, text, {}, [], [{"cause": NOT_ALIGNED, "passage": why}])


def id_prefix(name: str) -> str:
    return "_".join(name.replace("/", "-").split())


def _read(path: Path, columns: Sequence[str], delimiter: str) -> list[dict[str, str]]:
    """The rows of a table of ours. Another file, which --overwrite replaces, has none."""
    if not path.is_file():
        return []
    csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        rows = csv.DictReader(file, delimiter=delimiter)
        return list(rows) if set(columns[:6]) <= set(rows.fieldnames or ()) else []


def _as_text(rows: Sequence[Row], columns: Sequence[str], delimiter: str) -> str:
    return as_table([columns, *([row.get(name) for name in columns] for row in rows)], delimiter)


def _prefix_of(row: Row) -> str:
    return _ID_END.sub("", str(row.get("id") or row.get("ids") or "")).strip().casefold()


class OutputFolder:
    """A recording that is aligned again replaces its own rows, and no other's."""

    def __init__(self, path: Path, recordings: Sequence[Path], *, overwrite: bool) -> None:
        self._path, self._overwrite = path, overwrite
        self.names = dict(self._names(recordings))

    def _names(self, recordings: Sequence[Path]) -> Iterator[tuple[Path, str]]:
        """Each keeps the name that it has here, and takes none that another has."""
        rows = _read(self._path / SEGMENTS_NAME, _SEGMENT_COLUMNS, ",")
        paths = {_prefix_of(row): row["path"] or "" for row in rows}
        # A recording that is gone has probably moved, so its name is free.
        owners = {name: os.path.realpath(p) for name, p in paths.items() if os.path.exists(p)}
        for path, usual in recording_names(list(map(str, recordings))).items():
            audio, real = Path(path), os.path.realpath(path)
            names = [usual, *(str(audio.relative_to(parent)) for parent in audio.parents[1:])]
            keys = {name: id_prefix(name).casefold() for name in [*names, audio.stem, audio.name]}
            own = [name for name, key in keys.items() if owners.get(key) == real]
            name = next(iter(own or [name for name in names if keys[name] not in owners]))
            owners[keys[name]] = real
            yield audio, name

    def outputs(self) -> list[Path]:
        own = [f"{name}.{kind}" for name in self.names.values() for kind in ("ctm", "srt", "vtt")]
        return [self._path / name for name in (*own, SEGMENTS_NAME, LEFT_OUT_NAME)]

    def refuse_foreign_files(self) -> None:
        if not self._overwrite:
            refuse_foreign(self.outputs(), OVERWRITE_FIX, by="align")

    def add(self, results: Sequence[Result]) -> None:
        """Write the recordings' files and both tables together, or not at all."""
        busy = f"another nunatak align is writing to {self._path}. Run this one again."
        with (
            locked(self._path / ".nunatak-align.lock", wait_seconds=600, busy=busy),
            replacing(
                self._path, by="align", fix=OVERWRITE_FIX, overwrite=self._overwrite
            ) as draft,
        ):
            files = {name: text for result in results for name, text in result.files.items()}
            for name, text in (files | self._tables(results)).items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(text.encode(errors="surrogateescape"))

    def _tables(self, results: Sequence[Result]) -> dict[str, str]:
        prefixes = [id_prefix(self.names.get(each.audio, each.audio.stem)) for each in results]
        tried = {prefix.casefold() for prefix in prefixes}
        aligned = {p.casefold() for p, each in zip(prefixes, results, strict=True) if each.files}
        texts = {str(each.text) for each in results if each.files}
        earlier = _read(self._path / SEGMENTS_NAME, _SEGMENT_COLUMNS, ",")
        segments: list[Row] = [row for row in earlier if _prefix_of(row) not in aligned]
        left_out: list[Row] = [
            row
            for row in _read(self._path / LEFT_OUT_NAME, _LEFT_OUT_COLUMNS, "\t")
            if _prefix_of(row) not in (tried if row["cause"] == NOT_ALIGNED else aligned)
            and (row.get("ids") or row["text_file"] not in texts)  # Format 2 names only the text.
        ]
        for prefix, result in zip(prefixes, results, strict=True):
            source = {"text_file": result.text, "ids": f"{prefix}-*"}
            segments += ({**row, "path": result.audio} for row in result.segments)
            left_out += ({**row, **source} for row in result.left_out)
        return {
            SEGMENTS_NAME: _as_text(segments, _SEGMENT_COLUMNS, ","),
            LEFT_OUT_NAME: _as_text(left_out, _LEFT_OUT_COLUMNS, "\t"),
        }
