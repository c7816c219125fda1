"""Remembers the part that each utterance was drawn into, by its audio and by its id and text.

A work folder has one history for each choice of seed and shares. A new work folder for the same
corpus starts from the last one's, since its run may well start from that one's model.
"""

import functools
import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nunatak.data import shar
from nunatak.data.corpus import Split, Utterance
from nunatak.data.cuts import read_manifest
from nunatak.data.workdir import Manifests, WorkDir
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

TRAIN = "train"
_LOSSLESS = (".wav", ".flac", ".aif", ".aiff", ".au", ".caf", ".sph", ".w64")
_PROBE = 2048  # So many samples from the middle of a recording, with its length, identify it.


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
            if len(samples) and samples.min() == samples.max():  # Digital silence tells nothing.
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
        if not self.entries and _was_prepared_with(manifests.folder, split):
            with suppress(UserError):  # Stage 1 did not finish.
                self.entries = list(self._of_manifests(manifests))
        for record in read_records(self._pointer) if not self.entries else ():
            self.source, self.entries = Path(record["path"]).parent, _read(Path(record["path"]))

    def entries_of(self, utterances: Iterable[Utterance]) -> list[Entry]:
        state = functools.cache(file_state)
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

    def _of_manifests(self, recordings: Manifests) -> Iterator[Entry]:
        """Releases up to format 2 kept no history, so their manifests stand for it."""
        supervisions = Manifests(recordings.folder, recordings.corpus, "supervisions")
        for part in recordings.parts():
            sources = {r["id"]: r["sources"] for r in read_manifest(recordings.path(part))}
            role = TRAIN if part.startswith(TRAIN) else part
            utterances = (
                Utterance(
                    part=role,
                    id=s["id"],
                    audio=Path(next((f["source"] for f in sources[s["recording_id"]]), s["id"])),
                    text=s["text"],
                    speaker=s.get("speaker", ""),
                    start=s["start"],
                    end=s["start"] + s["duration"],
                )
                for s in read_manifest(supervisions.path(part))
            )
            yield from (entry._replace(part=role) for entry in self.entries_of(utterances))


def _read(path: Path) -> list[Entry]:
    return [Entry(**record) for record in read_records(path)]


def _was_prepared_with(manifests: Path, split: Split) -> bool:
    """While stage 1 runs, the work folder still remembers the flags of the run before."""
    flags = WorkDir(manifests.parent.parent).remembered()
    with suppress(ValueError):
        return bool(flags) and all(float(flags.get(k) or v) == v for k, v in split.options.items())
    return False
