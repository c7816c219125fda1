"""Reads the features or the audio of an index's cuts, and keeps a small corpus in memory."""

import functools
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from lhotse import LilcomChunkyReader

from nunatak.audio.features import FRAMES_PER_SECOND, Features
from nunatak.data.cuts import Cut, archive_beside, load_features, load_samples
from nunatak.data.index import CutIndex
from nunatak.files import file_state


class _SharedArrays:
    """A cache of one float32 array per cut, shared by the forked workers."""

    def __init__(self, sizes: np.ndarray) -> None:
        self._starts = np.concatenate([[0], np.cumsum(sizes)])
        # Populate all pages now, so that the whole cost shows at start-up and in no worker.
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        memory = mmap.mmap(-1, 12 * len(sizes) + 4 * int(self._starts[-1]), flags)
        self._versions = np.frombuffer(memory, np.int64, len(sizes))
        self._counts = np.frombuffer(memory, np.int32, len(sizes), offset=8 * len(sizes))
        self._values = np.frombuffer(memory, np.float32, offset=12 * len(sizes))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (np.diff(self._starts),)  # a spawned worker starts with none

    def get(self, row: int, version: int) -> np.ndarray | None:
        start, count = self._starts[row], self._counts[row]
        is_current = count and self._versions[row] == version
        return self._values[start : start + count].copy() if is_current else None

    def put(self, row: int, version: int, array: np.ndarray) -> None:
        start, end = self._starts[row : row + 2]
        if array.dtype == np.float32 and array.size <= end - start:
            self._values[start : start + array.size] = array.ravel()
            # Written last, since these publish the entry to the other workers.
            self._counts[row], self._versions[row] = array.size, version


class CutReader:
    """Reads each cut's audio or stored features.

    If the whole corpus fits into `room` bytes, what has been read stays in memory.
    """

    def __init__(self, index: CutIndex, config: Features, audio: bool, room: float) -> None:
        self._index, self._config, self._audio = index, config, audio
        self._kept = None
        if room:
            width = config.sample_rate // FRAMES_PER_SECOND if audio else config.width
            sizes = (index.frames.astype(np.int64) + 1) * width
            self._kept = _SharedArrays(sizes) if 4 * sizes.sum() <= room else None

    def read(self, row: int, cut: Cut) -> np.ndarray:
        """Return mono samples, or stored features (frames, bins)."""
        folder = self._index.folder_of(row)
        version = self._version(cut, folder) if self._kept else 0
        if self._kept and (values := self._kept.get(row, version)) is not None:
            return values if self._audio else values.reshape(-1, self._config.width)
        if self._audio:
            values = load_samples(cut, folder, self._config.sample_rate)
        else:
            values = self._stored_features(cut, folder)
        if self._kept:
            self._kept.put(row, version, values)
        return values

    def _version(self, cut: Cut, folder: Path) -> int:
        """A hash of the file's state, so that a changed or damaged file invalidates the cache."""
        if self._audio:
            sources = cut.get("recording", {}).get("sources") or [{"source": ""}]
            path = os.path.join(folder.parent.parent, sources[0]["source"])
        else:
            path = archive_beside(str(folder), cut.get("features", {}).get("storage_path", ""))
        return hash(file_state(Path(path)) or ())

    def _stored_features(self, cut: Cut, folder: Path) -> np.ndarray:
        """A fast path for stage 1's archives. `load_features` reads the rest and reports errors."""
        stored = cut.get("features", {})
        is_whole = stored.get("duration") == cut["duration"]
        if is_whole and stored.get("storage_type") == LilcomChunkyReader.name:
            with suppress(Exception):
                archive = _archive(str(folder), stored["storage_path"])
                matrix = archive.read(stored["storage_key"])
                if len(matrix) == stored["num_frames"] and np.isfinite(matrix).all():
                    return matrix
        return load_features(cut, folder)


@functools.lru_cache(maxsize=4096)
def _archive(folder: str, stored_path: str) -> LilcomChunkyReader:
    return LilcomChunkyReader(archive_beside(folder, stored_path))
