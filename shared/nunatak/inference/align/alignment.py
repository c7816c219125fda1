"""A recording's aligned text: its words with their times, its utterances, and what is left out."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nunatak.audio.pauses import MARGIN, SHORT_PAUSE, cut_at_pauses
from nunatak.inference.align.inputs.text import as_written
from nunatak.inference.align.matching import Matching
from nunatak.inference.transcribe.config import AlignConfig

_QUIET_SECONDS = 0.1  # A boundary goes in the middle of the quietest window of this length.


class Segment(NamedTuple):
    """An utterance to train on. Times are in seconds."""

    words: range
    start: float
    end: float
    score: float  # See `Alignment.score`.


class LeftOut(NamedTuple):
    """A passage that no segment holds. Text has no times if it was not spoken."""

    cause: str
    line: int | None
    start: float | None
    end: float | None
    passage: str


class Alignment:
    """Segments the matched passages. A segment with a low score counts as unmatched.

    `powers` is the signal power per frame, and `duration` is the recording's, in seconds.
    """

    def __init__(
        self,
        matching: Matching,
        powers: np.ndarray,
        duration: float,
        config: AlignConfig,
    ) -> None:
        self.matching, self.words, self.duration = matching, matching.words, duration
        self._frame_seconds = frame_seconds = matching.frame_seconds
        width = max(1, round(_QUIET_SECONDS / frame_seconds))
        powers = np.pad(powers, (0, max(0, len(matching.is_speech) + width - len(powers))), "edge")
        self._powers = np.convolve(powers, np.ones(width), "same")
        self._is_busy = matching.is_speech.copy()
        for start, end in zip(matching.starts.tolist(), matching.ends.tolist(), strict=True):
            self._is_busy[start:end] = True
        self._spoken_starts = matching.starts[matching.starts >= 0]
        self._spoken_ends = matching.ends[matching.starts >= 0]
        self._unwritten_starts = np.flatnonzero(matching.is_unwritten)
        self._unwritten_ends = self._unwritten_starts + 1

        found = [each for run in matching.runs() for each in self._segments(run, config)]
        self.segments = []
        for segment in found:
            if segment.score < config.min_score:
                matching.drop(segment.words)
            elif 0 < segment.end - segment.start <= config.max_seconds:
                self.segments.append(segment)
        for run in matching.runs():
            if self.score(run) < config.min_score:  # No segment could be cut from this one.
                matching.drop(run)

    def seconds(self, frame: float) -> float:
        return round(min(float(frame) * self._frame_seconds, self.duration), 3)

    def score(self, words: range) -> float:
        """Confidence in [0, 1]: the per-token likelihood ratio against the greedy path."""
        own = slice(words.start, words.stop)
        tokens = self.matching.sizes[own].sum()
        return math.exp(-self.matching.costs[own].sum() / tokens) if tokens else 0.0

    def summary(self) -> str:
        kept = sum(len(segment.words) for segment in self.segments)
        minutes = sum(segment.end - segment.start for segment in self.segments) / 60
        return (
            f"{len(self.segments)} segments hold {kept} of {len(self.matching.written)} words, in "
            f"{minutes:.1f} of {self.duration / 60:.1f} minutes"
        )

    def _pause(self, start: int, end: int) -> range:
        """The longest run of non-speech frames in this range."""
        if not self._is_busy[start:end].any():
            return range(start, end)
        busy = [start - 1, *(start + np.flatnonzero(self._is_busy[start:end])).tolist(), end]
        return max((range(a + 1, b) for a, b in itertools.pairwise(busy)), key=len)

    def _pauses(self, run: range) -> list[range]:
        """The pause before each of the words, and the one after the last."""
        starts, ends = self.matching.starts[run], self.matching.ends[run]
        earlier, later = [0], [len(self._is_busy)]
        for frames in (self._spoken_ends, self._unwritten_ends):
            place = frames.searchsorted(starts[0], "right")
            earlier += frames[max(0, place - 1) : place].tolist()
        for frames in (self._spoken_starts, self._unwritten_starts):
            later += frames[frames.searchsorted(ends[-1]) :][:1].tolist()
        lows, highs = [max(earlier), *ends.tolist()], [*starts.tolist(), min(later)]
        return list(map(self._pause, lows, highs))

    def _segments(self, run: range, config: AlignConfig) -> Iterator[Segment]:
        pauses = self._pauses(run)
        # A passage that begins or ends in continuous speech is trimmed to its nearest pause.
        clean = [
            place
            for place, pause in enumerate(pauses)
            if len(pause) * self._frame_seconds >= SHORT_PAUSE
            or run.start + place == 0
            or self.words[run.start + place - 1].ends_sentence
        ]
        if len(clean) < 2:
            return
        run, pauses = run[clean[0] : clean[-1]], pauses[clean[0] : clean[-1] + 1]
        pieces = cut_at_pauses(
            starts=np.array([pause.stop for pause in pauses[:-1]]) * self._frame_seconds,
            ends=np.array([pause.start for pause in pauses[1:]]) * self._frame_seconds,
            max_seconds=config.max_seconds,
            ends_sentence=[self.words[word].ends_sentence for word in run],
        )
        for piece in pieces:
            words = run[piece.start : piece.stop]
            start = self._cut(pauses[piece.start], is_start=True)
            end = self._cut(pauses[piece.stop], is_start=False)
            yield Segment(words=words, start=start, end=end, score=self.score(words))

    def _cut(self, pause: range, *, is_start: bool) -> float:
        """A low-energy point in the pause. Segments on both sides of a short pause share it."""
        margin = int(MARGIN / self._frame_seconds)
        if len(pause) > 2 * margin:
            frames = pause[-margin : -margin // 2] if is_start else pause[margin // 2 : margin]
        elif pause.start == 0 or pause.stop == len(self._is_busy):
            return self.seconds(max(0, pause.stop - margin) if is_start else pause.start + margin)
        else:
            spare = max(len(pause) // 4, len(pause) - margin)
            frames = range(pause.start + spare, pause.stop - spare + 1)
        return self.seconds(frames[int(self._powers[frames.start : frames.stop].argmin())])

    def spoken(self) -> np.ndarray:
        """Mark those of the written words that were found."""
        is_spoken = np.zeros(len(self.matching.written), bool)
        is_spoken[self.matching.numbers] = self.matching.starts >= 0
        return is_spoken

    def left_out(self, is_elsewhere: np.ndarray | bool = False) -> Iterator[LeftOut]:
        """The text that no segment holds, and then the speech that no text explains.

        `is_elsewhere` marks the written words that another channel accounts for.
        """
        matching, written = self.matching, self.matching.written
        unspoken = np.where(is_elsewhere, "", "not spoken")
        causes = np.where(self.spoken(), "no pause to cut at", unspoken).astype(object)
        for segment in self.segments:
            causes[matching.numbers[segment.words]] = ""
        for cause, group in itertools.groupby(range(len(causes)), causes.__getitem__):
            if cause:
                numbers, start, end = list(group), None, None
                if cause != "not spoken":
                    first, last = matching.numbers.searchsorted([numbers[0], numbers[-1]])
                    start, end = map(self.seconds, (matching.starts[first], matching.ends[last]))
                passage = as_written([written[number] for number in numbers])
                yield LeftOut(cause, written[numbers[0]].line, start, end, passage)
        yield from self._unwritten()

    def _unwritten(self) -> Iterator[LeftOut]:
        matching = self.matching
        frames = np.flatnonzero(matching.is_unwritten)
        words_before = matching.starts[matching.starts >= 0].searchsorted(frames)
        for stretch in np.split(frames, np.flatnonzero(np.diff(words_before)) + 1):
            if len(stretch):
                first, end = int(stretch[0]), int(stretch[-1]) + 1
                yield LeftOut(
                    cause="not written",
                    line=None,
                    start=self.seconds(first),
                    end=self.seconds(end),
                    passage=matching.greedy_text(range(first, end)),
                )
