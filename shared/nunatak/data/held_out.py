"""Finds leaks: training cuts that share audio with dev or test. Used by stage 1 and by training.

Two cuts share audio if they overlap in one file, or if their acoustic fingerprints match.
"""

import functools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from nunatak.data.corpus import DataModule
from nunatak.data.cut_fingerprints import fingerprints_of
from nunatak.data.cuts import Cut, read_manifest
from nunatak.data.fingerprint import VERSION, FingerprintIndex
from nunatak.data.index import CutIndex, index_folder
from nunatak.files import content_hash, digest, json_line, locked, read_records, write_text
from nunatak.logs import progress_bar

LEAST_OVERLAP = 0.05  # In seconds. Neighbouring segments overlap by less if times are rounded.
_BLOCK = 1000  # cuts compared at once
_SPEED_COPY = re.compile(r"_sp\d\.\d+$")  # icefall's suffix for a speed-perturbed cut

Leaks = dict[int, str]  # training row -> id of a held-out cut with the same audio


def held_out_parts(module: DataModule, prepared: Sequence[str]) -> list[str]:
    """Return the parts that can be scored, unless the recipe trains on them."""
    named = [part for part in prepared if part.startswith(("dev", "valid", "test"))]
    scored = {*named, *module.valid_parts(prepared), *module.test_parts(prepared)}
    return sorted(scored - {*module.train_parts(prepared)})


def file_identity(path: Path | str) -> object:
    """Return a value that is the same for all links to a file."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.normpath(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def _tracks(cut: Cut, folder: Path) -> Iterator[tuple[object, int]]:
    """Yield the file and the number of each channel that a cut uses."""
    channels = cut.get("channel", 0)
    for source in cut.get("recording", {}).get("sources", ()):
        file = file_identity(os.path.join(folder.parent.parent, source["source"]))
        for place, channel in enumerate(source["channels"]):
            if channel in (channels if isinstance(channels, list) else [channels]):
                yield file, place


def _blocks(rows: Iterable[tuple[int, Cut]]) -> Iterator[dict[int, Cut]]:
    rest = iter(rows)
    while block := dict(islice(rest, _BLOCK)):
        yield block


class HeldOutAudio:
    """The audio of held-out cuts. Each group of cuts comes with the folder of its manifest."""

    def __init__(self, groups: Iterable[tuple[Iterable[Cut], Path]], num_jobs: int = 1) -> None:
        self.has_read_all, self._num_jobs = True, num_jobs
        self._spans: dict[object, list[tuple[float, float, str]]] = defaultdict(list)
        self._ids: list[str] = []
        fingerprints = []
        for cuts, folder in groups:
            for block in _blocks(enumerate(cuts)):
                fingerprints += self._fingerprints(list(block.values()), folder)
                for cut in block.values():
                    self._ids.append(cut["id"])
                    for track in _tracks(cut, folder):
                        span = cut["start"], cut["start"] + cut["duration"], cut["id"]
                        self._spans[track].append(span)
        self._index = FingerprintIndex(fingerprints)

    def _fingerprints(self, cuts: Sequence[Cut], folder: Path) -> list[np.ndarray]:
        found = fingerprints_of(cuts, folder, self._num_jobs)
        self.has_read_all &= all(bits is not None for bits in found)
        return [np.zeros(0, np.uint32) if bits is None else bits for bits in found]

    def _overlapping(self, cut: Cut, folder: Path) -> str | None:
        for track in _tracks(cut, folder):
            for start, end, name in self._spans.get(track, ()):
                shared = min(end, cut["start"] + cut["duration"]) - max(start, cut["start"])
                if shared > LEAST_OVERLAP:
                    return name
        return None

    def leaks(self, cuts: Iterable[Cut], folder: Path) -> Leaks:
        """Find those of `cuts` that hold any of this audio, and their speed-perturbed copies."""
        leaks: Leaks = {}
        by_id, copies = {}, []

        def originals() -> Iterator[tuple[int, Cut]]:
            for row, cut in enumerate(cuts):
                if _SPEED_COPY.search(cut["id"]) and cut.get("recording", {}).get("transforms"):
                    copies.append((row, _SPEED_COPY.sub("", cut["id"])))
                else:
                    yield row, cut

        with progress_bar("looking for held-out audio", None, " cuts", delay=5) as bar:
            for block in _blocks(originals()):
                matches = self._index.find(self._fingerprints(list(block.values()), folder))
                for number, (row, cut) in enumerate(block.items()):
                    if number in matches:
                        leaks[row] = by_id[cut["id"]] = self._ids[matches[number]]
                    elif name := self._overlapping(cut, folder):
                        leaks[row] = by_id[cut["id"]] = name
                bar.update(len(block))
        return leaks | {row: by_id[name] for row, name in copies if name in by_id}


def _cache_path(manifest: Path, held_out: Sequence[Path]) -> Path:
    key = digest(VERSION, content_hash(manifest), sorted(map(content_hash, held_out)))
    return index_folder(manifest.parent) / f"held-out-{key}.json"


def remember_leaks(manifest: Path, held_out: Sequence[Path], leaks: Mapping[int, str]) -> None:
    """Record the result for a training manifest, so that training need not search again."""
    path, record = _cache_path(manifest, held_out), {"leaks": [*map(list, leaks.items())]}
    if read_records(path) != [record]:
        write_text(path, json_line(record))


def without_held_out(cuts: CutIndex, held_out: Sequence[Path]) -> tuple[CutIndex, dict[str, str]]:
    """Leave out the cuts that share audio with the manifests `held_out`.

    Return the rest, and for the id of each cut that is left out, that of a held-out cut.
    """

    @functools.cache
    def audio(manifests: tuple[Path, ...]) -> HeldOutAudio:
        return HeldOutAudio((read_manifest(path), path.parent) for path in manifests)

    def leaks_of(manifest: Path) -> Leaks:
        # A recipe that divides one manifest between training and validation does so by itself.
        others = tuple(path for path in held_out if not path.samefile(manifest))
        if not others:
            return {}
        path = _cache_path(manifest, others)
        with locked(path.with_name(".held-out.lock"), wait_seconds=math.inf, busy=""):
            if records := read_records(path):  # Stage 1, an earlier run or another rank wrote it.
                return dict(records[0]["leaks"])
            leaks = audio(others).leaks(read_manifest(manifest), manifest.parent)
            if audio(others).has_read_all:
                remember_leaks(manifest, others, leaks)
            return leaks

    leaks = {manifest: leaks_of(manifest) for manifest in dict.fromkeys(cuts.manifests)}
    found = cuts.rows_of(leaks)
    kept = cuts.select(np.setdiff1d(np.arange(len(cuts)), list(found))) if found else cuts
    return kept, {cuts[row]["id"]: name for row, name in found.items()}
