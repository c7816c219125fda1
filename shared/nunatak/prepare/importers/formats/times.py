"""Reads a table's segment times, in seconds, milliseconds or samples."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nunatak.audio.io import AudioError, AudioInfo, audio_info
from nunatak.data.corpus import StatedLength

Cells = Mapping[str, str]  # A row's cells, by the role of their column.

TIME_ROLES = ("start", "end", "duration")
_MILLISECONDS = ("ms", "msec", "millis", "milliseconds")
_SAMPLES = ("sample", "samples")
_REMEMBERED_FILES = 20_000
_ROUNDING_SECONDS = 0.5  # A stated duration may be rounded to whole seconds.


def parse_seconds(text: str, *, comma_is_decimal: bool = True) -> float:
    """Read `1.5`, `1,5` or `0:01:02.5` as seconds, or raise a ValueError that says why not."""
    if not comma_is_decimal and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the time {text} can be read in two ways; write it with a decimal point")
    try:
        fields = [float(field) for field in text.replace(",", ".").split(":")]
    except ValueError:
        fields = [math.nan]
    if len(fields) > 3 or not all(0 <= field < 1e12 for field in fields):
        raise ValueError(f"{text!r} is no time; write seconds, such as 1.5")
    return sum(field * 60**place for place, field in enumerate(reversed(fields)))


def time_names(names: str) -> str:
    """Combine each of the space-separated column names with each unit suffix."""
    return " ".join(name + unit for name in names.split() for unit in _MILLISECONDS + _SAMPLES)


class SpanReader:
    """Reads the start and the end of each row of one table.

    `columns` has the simplified name of each time column by its role. A name may state a unit.
    """

    def __init__(
        self, columns: Mapping[str, str], rows: Sequence[Cells], *, comma_is_decimal: bool
    ) -> None:
        self._columns = columns
        times = (row.get(role, "") for row in rows for role in columns)
        self._comma_is_decimal = comma_is_decimal or any(
            re.fullmatch(r"0,\d+|\d+,(\d\d?|\d{4,})", time) for time in times
        )
        self._info_of = functools.lru_cache(_REMEMBERED_FILES)(audio_info)
        self._last_starts: dict[str, float] = defaultdict(float)
        for row in rows:
            with suppress(ValueError):  # The fault is listed when its row is read.
                if start := self._number(row, "start"):
                    audio = row.get("audio", "")
                    self._last_starts[audio] = max(self._last_starts[audio], start)

    def read(self, row: Cells, audio: Path) -> tuple[float, float | None]:
        """Return seconds, with None for the audio's end. A ValueError says what is wrong."""
        start, end = self._seconds(row, "start", audio), self._seconds(row, "end", audio)
        if start is None:
            if "start" in self._columns and (end is not None or self._is_segment(row)):
                raise ValueError("the segment has no start; write 0 for the beginning of the audio")
            return 0.0, end
        if end is not None:
            unit = self._unit(end - start, row, audio)
            return start / unit, end / unit
        if duration := self._seconds(row, "duration", audio):
            return start, start + duration
        if (self._number(row, "start") or 0) < self._last_starts.get(row["audio"], 0):
            raise ValueError("the segment has no end, and a later one of the same audio follows")
        return start, None

    def stated_length(self, row: Cells, audio: Path, *, is_nemo: bool) -> StatedLength | None:
        """Return the duration of a row with no start and no end, for stage 1 to check."""
        if row.get("start") or row.get("end") or not row.get("duration"):
            return None
        with suppress(ValueError):  # Such a row can do without its duration.
            if seconds := self._seconds(row, "duration", audio):
                # Where no row is a segment, the length may have been cut to whole seconds.
                is_whole = seconds.is_integer() and not is_nemo and "start" not in self._columns
                return StatedLength(seconds, _ROUNDING_SECONDS * (1 + is_whole), is_nemo)
        return None

    def _is_segment(self, row: Cells) -> bool:
        """Whether a row with an empty start cell is still meant as a segment of its audio."""
        return "start" in row and (bool(row.get("duration")) or row["audio"] in self._last_starts)

    def _number(self, row: Cells, role: str) -> float | None:
        text = row.get(role)
        return parse_seconds(text, comma_is_decimal=self._comma_is_decimal) if text else None

    def _seconds(self, row: Cells, role: str, audio: Path) -> float | None:
        """Read a time in the unit that its column's name states, or else as seconds."""
        if (number := self._number(row, role)) is None:
            return None
        if self._columns[role].endswith(_SAMPLES):
            return number / self._info(audio).sample_rate
        return number / 1000 if self._columns[role].endswith(_MILLISECONDS) else number

    def _unit(self, length: float, row: Cells, audio: Path) -> int:
        """Return the units per second of a segment's start and end.

        SpeechBrain's tables count them in samples, and only the duration in seconds shows it.
        """
        duration = 0.0
        with suppress(ValueError):  # With a start and an end, a row can do without its duration.
            duration = self._seconds(row, "duration", audio) or 0.0
        if not duration or length < 100 * duration:
            return 1
        unit = 1000 if length < 3000 * duration else self._info(audio).sample_rate
        if abs(length / unit - duration) > min(_ROUNDING_SECONDS, duration / 3):
            raise ValueError(
                f"from start to end is {length:g}, which is not the duration of {duration:g} s in "
                "seconds, in milliseconds or in samples of this audio"
            )
        return unit

    def _info(self, audio: Path) -> AudioInfo:
        try:
            return self._info_of(audio)
        except AudioError as error:
            raise ValueError(f"{error.cause}, {audio}") from None
