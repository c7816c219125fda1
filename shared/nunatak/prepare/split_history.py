"""The split that each utterance was assigned to, keyed by its audio and by its id and text.

A work folder has one history for each choice of seed and shares. A new work folder for the same
corpus starts from the last one's, since its run may well start from that one's model.
"""

import functools
import hashlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nunatak.data import shar
from nunatak.data.corpus import Split, Utterance
from nunatak.data.workdir import Manifests
from nunatak.errors import UserError
from nunatak.files import (
    cache_folder,
    content_hash,
    digest,
    file_state,
    json_line,
    read_records,
    write_text,
)
from nunatak.prepare.migrations import split_of_manifests

TRAIN = "train"
_LOSSLESS = (".wav", ".flac", ".aif", ".aiff", ".au", ".caf", ".sph", ".w64")
_PROBE = 2048  # Samples from the middle of a recording that, with its length, identify it.


class Entry(NamedTuple):
    """An utterance in the history."""

    name: str  # a hash of its id and its text
    file: str  # a hash of its file's path, size and date
    audio: str  # a hash of its file's content
    start: float
    end: float | None
    channel: int | None
    speaker: str
    part: str = ""

    @property
    def span(self) -> tuple[object, ...]:
        return self.audio, self.start, self.end, self.channel


def _content(path: Path) -> str:
    """Hash lossless audio by its samples, whatever the container, and other audio by its bytes."""
    import soundfile  # FFmpeg takes ten times as long to open a file.

    if path.suffix.lower() in _LOSSLESS:
        with suppress(RuntimeError, UnicodeError), soundfile.SoundFile(path) as file:
            file.seek(max(0, file.frames - _PROBE) // 2)
            samples = file.read(_PROBE, "float32")
            if len(samples) and samples.min() == samples.max():  # Digital silence is not unique.
                file.seek(0)
                samples = file.read(dtype="float32")
            if len(samples):
                return digest(file.samplerate, file.frames, hashlib.sha256(samples).hexdigest())
    with suppress(UserError):  # Stage 1 lists the file among its faults.
        return content_hash(path)[:16]
    return str(path)


class SplitHistory:
    """The entries of all earlier draws. `source` is the folder that they come from."""

    def __init__(self, manifests: Manifests, corpus: Path, split: Split) -> None:
        name = f"{manifests.corpus}_split-{digest(split.options)}"
        self._path = manifests.folder / f".{name}.jsonl"
        self._pointer = cache_folder("splits") / f"{name}-{digest(corpus)}.json"
        self.source, self.entries = manifests.folder, _read(self._path)
        self._contents = {entry.file: entry.audio for entry in self.entries}
        self._saved = list(self.entries)
        with suppress(UserError, ValueError):  # Stage 1 did not finish, or a flag is no number.
            if not self.entries and (drawn := list(split_of_manifests(manifests, split))):
                pairs = zip(self.entries_of(drawn), drawn, strict=True)
                self.entries = [entry._replace(part=utterance.part) for entry, utterance in pairs]
        for record in read_records(self._pointer) if not self.entries else ():
            self.source, self.entries = Path(record["path"]).parent, _read(Path(record["path"]))

    def entries_of(self, utterances: Iterable[Utterance]) -> list[Entry]:
        state = functools.lru_cache(file_state)  # A recording's segments mostly come in a row.
        entries = []
        for u in utterances:
            place = shar.first_place(u.in_shar) if u.in_shar else ""
            file = digest(str(u.audio), state(u.audio), place)
            if file not in self._contents:
                self._contents[file] = shar.member_hash(place) if place else _content(u.audio)
            name, audio = digest(u.id, u.text), self._contents[file]
            entries.append(Entry(name, file, audio, u.start, u.end, u.channel, u.speaker))
        return entries

    def parts_of(self, entries: Sequence[Entry], parts: Collection[str]) -> list[str]:
        """Return the part that each entry had before, if it is one of `parts`, and else ""."""
        earlier = [entry for entry in self.entries if entry.part in parts]
        earlier.sort(key=lambda entry: entry.part == TRAIN)  # Where two disagree, train wins.
        by_name, by_span = {e.name: e.part for e in earlier}, {e.span: e.part for e in earlier}
        return [by_name.get(entry.name) or by_span.get(entry.span, "") for entry in entries]

    def add(self, entries: Iterable[Entry]) -> None:
        latest = {(entry.name, entry.span): entry for entry in (*self.entries, *entries)}
        self.entries = list(latest.values())

    def save(self) -> None:
        if self.entries != self._saved:
            write_text(self._path, "".join(json_line(entry._asdict()) for entry in self.entries))
        if read_records(self._pointer) != [record := {"path": str(self._path)}]:
            with suppress(OSError):  # Without a cache, only this folder knows its split.
                write_text(self._pointer, json_line(record))


def _read(path: Path) -> list[Entry]:
    return [Entry(**record) for record in read_records(path)]
