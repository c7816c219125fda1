"""Groups timed words into the cues of subtitles, and writes those as SRT or WebVTT."""

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from nunatak.text.words import count_unspaced_letters

_CUE_WIDTH = 42  # The characters in a line of subtitles. An unspaced letter counts as two.
_CUE_SECONDS, _CUE_PAUSE = 6.0, 0.8
_CUE_HOLD = 0.5  # Seconds past the last token, which CTC emits in a frame or two.


class TimedText(Protocol):
    """A word, or anything else that has a text and its times in seconds."""

    @property
    def text(self) -> str: ...

    @property
    def start(self) -> float: ...

    @property
    def end(self) -> float: ...


class Cue(NamedTuple):
    """One line of subtitles. Times are in seconds."""

    text: str
    start: float
    end: float


def make_cues(words: Sequence[TimedText], text: str) -> Iterator[Cue]:
    """Runs of the words, with the single spaces that their `text` has between them."""
    cue, place = None, 0
    for word in words:
        is_joined = place > 0 and text.startswith(word.text, place)
        place += len(word.text) if is_joined or not place else len(word.text) + 1
        if cue is not None:
            longer = cue.text + word.text if is_joined else f"{cue.text} {word.text}"
            if (
                word.start - cue.end <= _CUE_PAUSE
                and word.end - cue.start <= _CUE_SECONDS
                and len(longer) + count_unspaced_letters(longer) <= _CUE_WIDTH
            ):
                cue = Cue(longer, cue.start, word.end)
                continue
            yield cue
        cue = Cue(word.text, word.start, word.end)
    if cue is not None:
        yield cue


def side_by_side(cues: Mapping[int | None, Sequence[Cue]]) -> list[Cue]:
    """The cues of all channels in the order of time. Among several, each names its channel."""
    label = "[Channel {}]\n" if len(cues) > 1 else ""
    named = [cue._replace(text=label.format(c) + cue.text) for c in cues for cue in cues[c]]
    return sorted(named, key=lambda cue: cue.start)


def _timings(cues: Sequence[Cue], duration: float, point: str) -> Iterator[tuple[str, str]]:
    def clock(seconds: float) -> str:
        ms = round(seconds * 1000)
        return (
            f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}"
        )

    limits = [cue.start for cue in cues[1:]] + [duration]
    for cue, limit in zip(cues, limits, strict=False):
        end = max(cue.end, min(cue.end + _CUE_HOLD, limit))  # Two channels may speak at once.
        yield f"{clock(cue.start)} --> {clock(end)}", cue.text


def as_srt(cues: Sequence[Cue], duration: float) -> str:
    numbered = enumerate(_timings(cues, duration, ","), 1)
    return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in numbered)


def as_vtt(cues: Sequence[Cue], duration: float) -> str:
    timed = _timings(cues, duration, ".")
    return "WEBVTT\n\n" + "".join(f"{t}\n{html.escape(text, quote=False)}\n\n" for t, text in timed)
