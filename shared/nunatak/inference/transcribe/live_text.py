"""The text, the words and the utterances of a stream, built up as its tokens settle."""

from collections.abc import Sequence

from nunatak.decoding.hypothesis import TimedToken
from nunatak.decoding.search import Progress
from nunatak.decoding.timing.words import AlignedWord, words_of_timed
from nunatak.inference.transcribe.transcript import Partial, Transcript, Utterance, Word
from nunatak.text.tokenizer import Tokenizer

_OPEN_TOKENS = 32  # about how many tokens each step decodes to text again


def in_seconds(word: AlignedWord, frame_seconds: float, first_frame: int = 0) -> Word:
    """The word as a transcript shows it. Its frames count from `first_frame`."""
    start, end = (round((first_frame + n) * frame_seconds, 3) for n in (word.start, word.end))
    return Word(word.text, start, end, round(word.confidence, 4))


class LiveText:
    """Keeps older tokens as finished text, so that a step's cost does not grow with the stream."""

    def __init__(self, tokenizer: Tokenizer, frame_seconds: float, pause_seconds: float) -> None:
        self._tokenizer, self._frame_seconds = tokenizer, frame_seconds
        self._pause_frames = max(1, round(pause_seconds / frame_seconds))
        self._closed_text = ""  # with any space before the open tokens
        self._closed_words: tuple[Word, ...] = ()
        self._open: list[TimedToken] = []
        self._text, self._tentative = "", ""
        self._words: tuple[Word, ...] = ()
        self._utterances: tuple[Utterance, ...] = ()
        self._utterance_start: int | None = None  # a frame, or None during a pause
        self._finished_length = 0  # characters of the text that belong to finished utterances
        self._reported = 0  # finished utterances at the last `partial`

    def _decode(self, timed: Sequence[TimedToken]) -> str:
        return self._tokenizer.decode(each.token for each in timed)

    def _seconds(self, frame: int) -> float:
        return round(frame * self._frame_seconds, 3)

    def _timed_words(self, timed: Sequence[TimedToken]) -> tuple[Word, ...]:
        words = words_of_timed(timed, self._tokenizer)
        return tuple(in_seconds(word, self._frame_seconds) for word in words)

    def update(self, progress: Progress) -> None:
        for timed in progress.settled:
            if self._open and self._open[-1].start == timed.start:
                self._open.pop()
            else:
                self._end_utterance_before(timed.start)
            self._open.append(timed)
            if self._utterance_start is None:
                self._utterance_start = timed.start
        self._end_utterance_before(progress.settled_frames)
        if progress.settled:
            self._close_older_tokens()
            self._text = self._settled_text()
            self._words = self._closed_words + self._timed_words(self._open)
        self._tentative = ""
        if progress.tentative:
            guess = self._decode([*self._open, *progress.tentative])
            self._tentative = guess[len(self._text) - len(self._closed_text) :]

    def _settled_text(self) -> str:
        return self._closed_text + self._decode(self._open)

    def _end_utterance_before(self, frame: int) -> None:
        """Mark an endpoint, if a pause lies between the last token and `frame`."""
        if self._utterance_start is None or frame - self._open[-1].end < self._pause_frames:
            return
        text = self._settled_text()
        if utterance := text[self._finished_length :].strip():
            start, end = self._seconds(self._utterance_start), self._seconds(self._open[-1].end)
            self._utterances += (Utterance(utterance, start, end),)
        self._utterance_start, self._finished_length = None, len(text)

    def _close_older_tokens(self) -> None:
        """Cut the open tokens before the latest word at which a cut changes no text or time."""
        tokens = self._open
        if len(tokens) < _OPEN_TOKENS:
            return
        text, words = self._decode(tokens), self._timed_words(tokens)
        starts = {word.start for word in words[1:]}
        for cut in reversed(range(len(tokens))):
            if self._seconds(tokens[cut].start) not in starts:
                continue
            rest, closed = self._decode(tokens[cut:]), self._timed_words(tokens[:cut])
            if rest and text.endswith(rest) and closed + self._timed_words(tokens[cut:]) == words:
                self._closed_text += text.removesuffix(rest)
                self._closed_words += closed
                self._open = tokens[cut:]
                return

    def partial(self, duration: float) -> Partial:
        is_endpoint, self._reported = len(self._utterances) > self._reported, len(self._utterances)
        return Partial(
            text=self._text,
            tentative=self._tentative,
            words=self._words,
            utterances=self._utterances,
            current=self._text[self._finished_length :].lstrip(),
            is_endpoint=is_endpoint,
            duration=round(duration, 3),
        )

    def transcript(
        self, endings: Sequence[Sequence[TimedToken]], duration: float, nbest: int
    ) -> Transcript:
        """The whole text, given the search's n-best endings."""
        texts = [self._closed_text + self._decode([*self._open, *ending]) for ending in endings]
        self.update(Progress(endings[0], (), settled_frames=2**62))
        duration = round(duration, 3)
        return Transcript(
            path=None,
            text=texts[0],
            duration=duration,
            words=tuple(word.ending_by(duration) for word in self._words),
            nbest=tuple(dict.fromkeys(texts))[:nbest],
        )
