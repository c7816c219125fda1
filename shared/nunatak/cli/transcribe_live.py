"""`nunatak transcribe -`: text as audio arrives on standard input."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from nunatak.audio.pipe import piped_packets
from nunatak.errors import UserError
from nunatak.transcribe.recognizer import Recognizer
from nunatak.transcribe.stream import Stream
from nunatak.transcribe.transcript import Partial, Transcript


class _Lines:
    """Writes the text as it settles, with a line for each utterance. Nothing is taken back."""

    def __init__(self) -> None:
        self._lines, self._written = 0, ""  # This is what the unfinished line holds.

    def show(self, partial: Partial) -> None:
        added = ""
        for utterance in partial.utterances[self._lines :]:
            added, self._written = f"{added}{utterance.text.removeprefix(self._written)}\n", ""
        added += partial.current.removeprefix(self._written)
        self._lines, self._written = len(partial.utterances), partial.current
        if added:
            sys.stdout.buffer.write(added.encode())
            sys.stdout.buffer.flush()


@contextmanager
def _interruptions() -> Iterator[list[int]]:
    """Ctrl-C ends a recording, so it must not break into a step. A second one stops at once."""
    seen: list[int] = []

    def note(number: int, _frame: object) -> None:
        seen.append(number)
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield seen
    finally:
        signal.signal(signal.SIGINT, before)


def transcribe_standard_input(
    recognizer: Recognizer, raw_rate: int | None, pause_seconds: float, *, shows_text: bool
) -> Transcript:
    """Follow standard input until it ends, or until Ctrl-C."""
    recognizer.stream()  # This refuses a model that cannot stream, before any audio is awaited.
    stream: Stream | None = None
    lines = _Lines()
    try:
        with _interruptions() as interrupted:
            for samples, rate in piped_packets(raw_rate):
                stream = stream or recognizer.stream(rate, pause_seconds=pause_seconds)
                partial = stream.accept(samples)
                if shows_text:
                    lines.show(partial)
                if interrupted:
                    break
    finally:  # If the input breaks off, what was heard until then is still shown.
        if stream and shows_text:
            stream.finish()
            lines.show(recognizer.step([stream])[0])
    if stream is None:
        raise UserError("standard input held no audio. Check the command that feeds it.")
    return replace(stream.finish(), path="-")
