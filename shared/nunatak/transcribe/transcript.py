"""The text of a recording, and the formats in which it is written."""

import json
from dataclasses import asdict, dataclass, replace

from nunatak.transcribe.subtitles import as_srt, make_cues

_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})


@dataclass(frozen=True)
class Word:
    """A word, or a character of an unspaced script such as Chinese. Times are in seconds."""

    text: str
    start: float
    end: float
    confidence: float  # The least of its tokens' peak probabilities, from 0 to 1.

    def ending_by(self, duration: float) -> "Word":
        """The word within its recording. A causal model may give out the last one after the end."""
        latest_start = max(0.0, round(duration - 0.001, 3))
        return replace(self, start=min(self.start, latest_start), end=min(self.end, duration))


@dataclass(frozen=True)
class Utterance:
    """What a stream heard between two pauses. Times are in seconds."""

    text: str
    start: float
    end: float


@dataclass(frozen=True, kw_only=True)
class Partial:
    """What a stream has heard so far."""

    text: str  # It only ever grows at its end, where its last word may still be incomplete.
    tentative: str  # This is a beam search's guess at what follows `text`, and may change.
    words: tuple[Word, ...]  # These are the words of `text`.
    utterances: tuple[Utterance, ...]  # These have ended in a pause.
    current: str  # This is the part of `text` that follows them.
    is_endpoint: bool  # True if an utterance has ended since the stream's last result.
    duration: float  # The stream has received so many seconds.


@dataclass(frozen=True)
class Transcript:
    """What was recognised in one recording, or the reason why nothing was."""

    path: str | None  # It is None for an array.
    text: str = ""
    duration: float = 0.0  # In seconds.
    words: tuple[Word, ...] = ()
    nbest: tuple[str, ...] = ()  # The option `nbest` fills it, best first.
    fallback: bool = False  # True if a graph had no path somewhere, so greedy text stands there.
    error: str | None = None  # Why there is no text.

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
        return as_srt(list(make_cues(self.words, self.text)), self.duration)
