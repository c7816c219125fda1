"""The record into which every transcript format is read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from nunatak.text.alignment import Item

Side = Literal["ref", "hyp"]
Line = tuple[int, str]

# Sentence-boundary and silence symbols that decoders write, and that are not scored.
_MARKS = re.compile(r"<(?:/?s|sil|eps|[sbe]os|sos/eos|\|[^<>|\s]*\|)>|!SIL\b", re.IGNORECASE)
_CONTROL = re.compile(r"\x1b\[[\d;]*m|\0")  # ANSI colour codes, and an escaped NUL from JSON


class TimedWord(NamedTuple):
    middle: float  # in seconds
    items: Sequence[Item]


@dataclass(frozen=True, kw_only=True, slots=True)
class Entry:
    """The text of an utterance, of a segment of a recording, or of a whole recording."""

    place: str  # file:line
    id: str  # Segments that have no id of their own share their recording's.
    items: Sequence[Item]  # A string may hold several words, not yet normalised.
    recording: str
    channel: str | None = None  # NIST's label, so the first is 1 or A.
    start: float | None = None  # in seconds
    end: float | None = None
    speaker: str | None = None
    words: Sequence[TimedWord] | None = None
    is_ignored: bool = False  # STM's IGNORE_TIME_SEGMENT_IN_SCORING
    supervisions: Sequence["Entry"] = ()  # of a lhotse cut


class Transcripts(NamedTuple):
    """The entries of a file or a folder."""

    path: Path
    entries: Sequence[Entry]
    is_nist: bool = False
    column: str | None = None  # the JSON key or table column of the text
    rows: int | None = None  # number of rows, if the file has no ids and row numbers stand in


def without_marks(text: str) -> str:
    return _MARKS.sub(" ", _CONTROL.sub("", text))


def plain_entry(place: str, name: str, text: str, speaker: str | None = None) -> Entry:
    """An utterance with no times. `nunatak transcribe` names a second channel `call.wav#1`."""
    of_channel = re.fullmatch(r"(.+\.\w+)#(\d{1,2})", name)
    return Entry(
        place=place,
        id=name,
        items=[without_marks(text)],
        recording=of_channel[1] if of_channel else name,
        channel=str(int(of_channel[2]) + 1) if of_channel else None,
        speaker=speaker,
    )
