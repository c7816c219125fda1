"""The text of a recording, and the formats in which it is written."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from nunatak.errors import UserError
from nunatak.inference.transcribe.subtitles import as_srt, make_cues, side_by_side

_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})
NO_WORD_TIMES = (
    "CTM and SRT need word times. This decoding method has none, and the model has no CTC output "
    "for forced alignment. Use --format text or jsonl."
)


@dataclass(frozen=True)
class Word:
    """A word, or a character of an unspaced script such as Chinese. Times are in seconds."""

    text: str
    start: float
    end: float
    confidence: float  # The minimum of its tokens' peak probabilities, from 0 to 1.

    def ending_by(self, duration: float) -> "Word":
        """The word clipped to its recording. A causal model may emit the last after the end."""
        latest_start = max(0.0, round(duration - 0.001, 3))
        return replace(self, start=min(self.start, latest_start), end=min(self.end, duration))


@dataclass(frozen=True)
class Utterance:
    """A stream's text between two endpoints. Times are in seconds."""

    text: str
    start: float
    end: float


@dataclass(frozen=True, kw_only=True)
class Partial:
    """A stream's partial result."""

    text: str  # It only ever grows at its end, where its last word may still be incomplete.
    tentative: str  # a beam search's best hypothesis after `text`, which may change
    words: tuple[Word, ...]  # the words of `text`
    utterances: tuple[Utterance, ...]  # those that have reached an endpoint
    current: str  # the part of `text` after them
    is_endpoint: bool  # True if an utterance has ended since the stream's last result.
    duration: float  # seconds of audio received


@dataclass(frozen=True)
class Transcript:
    """What was recognised in one recording, or the reason why nothing was."""

    path: str | None  # None for an array
    text: str = ""
    duration: float = 0.0  # In seconds.
    words: tuple[Word, ...] = ()
    nbest: tuple[str, ...] = ()  # The option `nbest` fills it, best first.
    fallback: bool = False  # True if a graph had no path somewhere, so greedy text stands there.
    error: str | None = None  # Why there is no text.
    channel: int | None = None  # It counts from 0, and is None for the recording as a whole.
    # Channels that hold different speech have a transcript each. `text` then has a line for each.
    channels: tuple["Transcript", ...] = ()
    has_word_times: bool = True  # If False, `words` is empty, and CTM and SRT are refused.
    language: str | None = None  # A multilingual model gives its code.

    @staticmethod
    def of_channels(parts: Mapping[Any, "Transcript"], *, is_picked: bool) -> "Transcript":
        """Join the transcripts of one recording, whose keys are channels or "mix"."""
        for channel, part in parts.items():
            if part.error or channel == "mix":
                return part
            if len(parts) == 1:
                return replace(part, channel=channel) if is_picked else part
        channels = tuple(replace(part, channel=channel) for channel, part in parts.items())
        return Transcript(
            path=channels[0].path,
            text="\n".join(each.text for each in channels),
            duration=channels[0].duration,
            words=tuple(word for each in channels for word in each.words),
            fallback=any(each.fallback for each in channels),
            channels=channels,
            has_word_times=channels[0].has_word_times,
        )

    def to_text(self) -> str:
        path = (self.path or "").translate(_ESCAPES)
        if self.channels:
            return "".join(f"{path}#{each.channel}\t{each.text}\n" for each in self.channels)
        return f"{path}\t{self.text}\n"

    def to_jsonl(self) -> str:
        if self.channels:
            return "".join(each.to_jsonl() for each in self.channels)
        unset = {
            "nbest": not self.nbest,
            "error": self.error is None,
            "language": not self.language,
        }
        unset |= {"channel": self.channel is None, "channels": True, "has_word_times": True}
        record = {name: value for name, value in asdict(self).items() if not unset.get(name)}
        # The bytes of a name that is not UTF-8 become JSON's escapes.
        return (
            json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"
        )

    def to_ctm(self, recording: str) -> str:
        if not self.has_word_times:
            raise UserError(NO_WORD_TIMES)
        if self.channels:
            return "".join(each.to_ctm(recording) for each in self.channels)
        name, channel = "_".join(recording.split()), (self.channel or 0) + 1  # NIST counts from 1.
        return "".join(
            f"{name} {channel} {w.start:.3f} {w.end - w.start:.3f} {w.text} {w.confidence:.3f}\n"
            for w in self.words
        )

    def to_srt(self) -> str:
        if not self.has_word_times:
            raise UserError(NO_WORD_TIMES)
        cues = {t.channel: list(make_cues(t.words, t.text)) for t in self.channels or [self]}
        return as_srt(side_by_side(cues), self.duration)
