"""Reads the transcript out of a Praat TextGrid, in its long or its short text form."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import regex

from nunatak.errors import UserError

# Both forms hold the same strings and free-standing numbers. All else is comment.
_VALUE = regex.compile(r'"((?:[^"]|"")*+)"|(?<![^\s=])(-?\d[\d.e+-]*+)(?!\S)|!.*')
# Tiers are taken by their names, in this order. One name may cover several speakers' tiers.
_TRANSCRIPT_TIERS = (r"utt|sentence|transcri|phrase|\btext|\bort", r"word")
_OTHER_TIERS = (
    r"phon|\bmau\b|\bkan\b|\bipa\b|syll|\btones?\b|transl|gloss|\bnotes?\b|comment|\bpos\b"
)
_MAX_OVERLAP = 0.3  # fraction of overlapped speech above which tiers are layers, not speakers


class Interval(NamedTuple):
    """An interval of a tier. Times are in seconds."""

    start: float
    end: float
    line: int
    text: str


def textgrid_intervals(path: Path, lines: Sequence[tuple[int, str]]) -> list[Interval]:
    """The intervals of the tiers that hold the transcript."""
    try:
        tiers = [(name, intervals) for name, intervals in _tiers(_values(lines)) if intervals]
    except (StopIteration, RuntimeError, ValueError):
        raise UserError(
            f"{path}: this is not a whole TextGrid. Save it again in Praat, as a text file."
        ) from None
    names = ", ".join(repr(name) for name, _ in tiers)
    tiers = [tier for tier in tiers if not regex.search(_OTHER_TIERS, tier[0], regex.IGNORECASE)]
    for pattern in (*_TRANSCRIPT_TIERS, ""):
        named = [own for name, own in tiers if regex.search(pattern, name, regex.IGNORECASE)]
        if named and _are_turns(intervals := sorted(itertools.chain(*named))):
            return intervals
    if not names:
        return []
    raise UserError(
        f"{path}: it is not clear which of the tiers {names} is the transcript. Name only that one "
        "'text', or remove the others."
    )


def _are_turns(intervals: Sequence[Interval]) -> bool:
    """Whether sorted intervals are mostly successive turns, not layers of the same speech."""
    ends = itertools.accumulate((each.end for each in intervals), max)
    shared = sum(
        max(0, min(end, i.end) - i.start) for end, i in zip(ends, intervals[1:], strict=False)
    )
    return shared <= _MAX_OVERLAP * sum(each.end - each.start for each in intervals)


def _values(lines: Sequence[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    text, row, place = "\n".join(line for _, line in lines), 0, 0
    for match in _VALUE.finditer(text):
        row, place = row + text.count("\n", place, match.start()), match.start()
        if not match[0].startswith("!"):
            yield lines[row][0], match[2] or match[1].replace('""', '"')


def _tiers(values: Iterator[tuple[int, str]]) -> Iterator[tuple[str, list[Interval]]]:
    def take(count: int) -> list[str]:
        return [next(values)[1] for _ in range(count)]

    _, kind, _, _, tiers = take(5)
    if kind != "TextGrid":
        raise ValueError(kind)
    for _ in range(int(tiers)):
        kind, name, _, _, size = take(5)
        if kind != "IntervalTier":
            take(2 * int(size))  # Each point has a time and a mark.
            continue
        intervals = []
        for _ in range(int(size)):
            start, end = map(float, take(2))
            intervals.append(Interval(start, end, *next(values)))
        yield name, [each for each in intervals if each.text.strip()]
