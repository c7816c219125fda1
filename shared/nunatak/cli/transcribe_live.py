"""`nunatak transcribe -`: text as audio arrives on standard input."""

import logging
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace

from nunatak.audio.channels import Channel, ChannelComparison, take_channel
from nunatak.audio.pipe import Packet
from nunatak.errors import UserError
from nunatak.inference.transcribe.recognizer import Recognizer
from nunatak.inference.transcribe.transcript import Partial, Transcript

logger = logging.getLogger(__name__)


class _Lines:
    """Writes the text as it settles, with a line for each utterance. Nothing is taken back.

    Among several channels, each line begins with its own, and the others wait until it ends.
    """

    def __init__(self) -> None:
        self._finished: dict[Channel, int] = {}  # utterances written, by channel
        self._open: Channel | None = None  # the channel of the unfinished line
        self._written = ""  # that line so far

    def show(self, partials: Mapping[Channel, Partial]) -> None:
        added = ""
        while (channel := self._next(partials)) is not None:
            partial, count = partials[channel], self._finished.get(channel, 0)
            if self._open is None and len(partials) > 1:
                added += f"#{channel}\t"
            if count == len(partial.utterances):
                added += partial.current.removeprefix(self._written)
                self._open, self._written = channel, partial.current
                break
            added += f"{partial.utterances[count].text.removeprefix(self._written)}\n"
            self._finished[channel], self._open, self._written = count + 1, None, ""
        if added:
            sys.stdout.buffer.write(added.encode())
            sys.stdout.buffer.flush()

    def _next(self, partials: Mapping[Channel, Partial]) -> Channel | None:
        if self._open is not None:
            return self._open
        starts = {}
        for channel, partial in partials.items():
            if waiting := partial.utterances[self._finished.get(channel, 0) :]:
                starts[channel] = waiting[0].start
            elif partial.current:
                starts[channel] = partial.duration
        return min(starts, key=starts.__getitem__, default=None)


class _Call:
    """A stream for each channel, since one that has been silent so far may yet speak."""

    def __init__(
        self, recognizer: Recognizer, first: Packet, wanted: Channel | None, pause_seconds: float
    ) -> None:
        count, rate = len(first.samples), first.sample_rate
        if wanted is None and (count == 1 or first.is_surround):
            wanted = "mix"
        channels: Iterable[Channel] = range(count) if wanted is None else [wanted]
        self._recognizer, self._wanted = recognizer, wanted
        self._streams = {c: recognizer.stream(rate, pause_seconds=pause_seconds) for c in channels}
        self._comparison = ChannelComparison(rate, count) if wanted is None else None

    def accept(self, packet: Packet) -> dict[Channel, Partial]:
        """Return the partial results of the channels that are known to hold speech of their own."""
        for channel, stream in self._streams.items():
            stream.feed(take_channel(packet.samples, channel, "standard input"))
        if self._comparison:
            before = list(self._comparison.followed)
            self._comparison.follow(packet.samples)
            if len(before) == 1 < len(self._comparison.followed):
                logger.info("\nThe channels differ. The text so far is channel %d's.", before[0])
        return self._step(self._comparison.followed if self._comparison else self._streams)

    def _step(self, shown: Iterable[Channel]) -> dict[Channel, Partial]:
        results = dict(
            zip(self._streams, self._recognizer.step(self._streams.values()), strict=True)
        )
        return {channel: results[channel] for channel in shown}

    def finish(self) -> tuple[dict[Channel, Partial], Transcript]:
        """The last of the text to show, and the transcript."""
        results = {c: replace(each.finish(), path="-") for c, each in self._streams.items()}
        shown = chosen = list(self._streams)
        if self._comparison:
            shown = [*(self._comparison.distinct(self._comparison.followed) or [0])]
            chosen = [*(sorted(self._comparison.distinct()) or [0])]
        parts = {channel: results[channel] for channel in chosen}
        return self._step(shown), Transcript.of_channels(parts, is_picked=self._wanted is not None)


def transcribe_live(
    recognizer: Recognizer,
    packets: Iterable[Packet],
    channel: Channel | None,
    pause_seconds: float,
    *,
    shows_text: bool,
) -> tuple[Transcript | None, Exception | None]:
    """Return the transcript, if any audio came, and the error at which the input broke off."""
    recognizer.stream()  # Refuse a model that cannot stream, before any audio is awaited.
    call, lines, fault = None, _Lines(), None
    try:
        for packet in packets:
            begun = call or _Call(recognizer, packet, channel, pause_seconds)
            partials, call = begun.accept(packet), begun
            if shows_text:
                lines.show(partials)
    except (UserError, OSError) as error:
        fault = error
    if call is None:
        return None, fault
    partials, transcript = call.finish()
    if shows_text:
        lines.show(partials)
    return transcript, fault
