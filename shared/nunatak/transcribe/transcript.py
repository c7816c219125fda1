"""The text of a recording, and the formats in which it is written."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

_CUE_CHARACTERS = 42  # a line of subtitles; half as many for scripts without spaces
_CUE_SECONDS, _CUE_PAUSE = 6.0, 0.8
_CUE_HOLD = 0.5  # seconds past the last token, which CTC emits in a frame or two
_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})


@dataclass(frozen=True)
class Word:
    """A word, or a character if the model writes no spaces. Times are in seconds."""

    text: str
    start: float
    end: float
    confidence: float  # the least of its tokens' peak probabilities, 0 to 1


@dataclass(frozen=True)
class Transcript:
    path: str | None  # None for an array
    text: str = ""
    duration: float = 0.0  # seconds
    words: tuple[Word, ...] = ()
    nbest: tuple[str, ...] = ()  # with the option `nbest`, best first
    fallback: bool = False  # a graph had no path somewhere, and the greedy text stands there
    error: str | None = None  # why there is no text

    def to_text(self) -> str:
        return f"{(self.path or '').translate(_ESCAPES)}\t{self.text}\n"

    def to_jsonl(self) -> str:
        unset = {"nbest": not self.nbest, "error": self.error is None}
        record = {name: value for name, value in asdict(self).items() if not unset.get(name)}
        # The bytes of a name that is not UTF-8 become JSON's escapes.
        return (
            json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"
        )

    def to_ctm(self, recording: str) -> str:
        name = "_".join(recording.split())
        return "".join(
            f"{name} 1 {w.start:.3f} {w.end - w.start:.3f} {w.text} {w.confidence:.3f}\n"
            for w in self.words
        )

    def to_srt(self) -> str:
        is_unspaced = len(self.words) > 1 and " " not in self.text
        space, most = ("", _CUE_CHARACTERS // 2) if is_unspaced else (" ", _CUE_CHARACTERS)
        cues = list(self._cues(space, most))
        limits = [cue[0].start for cue in cues[1:]] + [self.duration]
        return "".join(
            f"{i + 1}\n{_clock(cue[0].start)} --> {_clock(min(cue[-1].end + _CUE_HOLD, limits[i]))}"
            f"\n{space.join(word.text for word in cue)}\n\n"
            for i, cue in enumerate(cues)
        )

    def _cues(self, space: str, most: int) -> Iterator[list[Word]]:
        cue: list[Word] = []
        for word in self.words:
            if cue and (
                word.start - cue[-1].end > _CUE_PAUSE
                or word.end - cue[0].start > _CUE_SECONDS
                or len(space.join(w.text for w in (*cue, word))) > most
            ):
                yield cue
                cue = []
            cue.append(word)
        if cue:
            yield cue


def _clock(seconds: float) -> str:
    ms = round(seconds * 1000)
    return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02},{ms % 1000:03}"
