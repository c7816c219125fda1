"""The audio of dev and test, on which a model's own labels must never be trained."""

import functools
import math
import os
from collections import defaultdict
from pathlib import Path


class HeldOutAudio:
    """Stretches of files, in seconds. An end of None is the file's. Links count as their files."""

    def __init__(self) -> None:
        self._real_path = functools.cache(os.path.realpath)
        self._spans: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def add(self, audio: Path, start: float, end: float | None) -> None:
        self._spans[self._real_path(audio)].append((start, end or math.inf))

    def overlaps(self, audio: Path, start: float, end: float | None) -> bool:
        spans = self._spans.get(self._real_path(audio), ())
        return any(low < (end or math.inf) and start < high for low, high in spans)
