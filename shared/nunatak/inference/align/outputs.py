"""The files that `nunatak align` writes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import regex

from nunatak.inference.align.alignment import Alignment
from nunatak.inference.align.inputs.text import as_written
from nunatak.inference.align.tables import Row, id_prefix
from nunatak.inference.transcribe.subtitles import Cue, as_srt, as_vtt, make_cues, side_by_side
from nunatak.inference.transcribe.transcript import Transcript, Word

Channels = Mapping[int | None, Alignment]  # None stands for the recording as a whole.

_MARK = r"[\p{P}\s--[%&#@§]]"
_OUTER_PUNCTUATION = regex.compile(rf"^(?:(?![-.]\d){_MARK})+|{_MARK}+$", regex.V1)


def _timed(alignment: Alignment, words: Sequence[int]) -> list[Word]:
    matching = alignment.matching
    return [
        Word(
            text=alignment.words[word].text,
            start=alignment.seconds(matching.starts[word]),
            end=alignment.seconds(matching.ends[word]),
            confidence=alignment.score(range(word, word + 1)),
        ).ending_by(alignment.duration)
        for word in words
    ]


def _cues(alignment: Alignment) -> Iterator[Cue]:
    """A cue never spans the end of a sentence, or a passage that is left out."""
    words = alignment.words
    for run in alignment.matching.runs():
        first = run.start
        for last in run:
            if words[last].ends_sentence or last == run[-1]:
                text = as_written(words[first : last + 1])
                yield from make_cues(_timed(alignment, range(first, last + 1)), text)
                first = last + 1


def _transcript(alignment: Alignment, channel: int | None) -> Transcript:
    words = tuple(
        Word("_".join(_OUTER_PUNCTUATION.sub("", w.text).split()), w.start, w.end, w.confidence)
        for run in alignment.matching.runs()
        for w in _timed(alignment, run)
    )
    return Transcript(None, words=words, channel=channel)


def recording_files(channels: Channels, name: str) -> dict[str, str]:
    """The word times and the subtitles of one recording, by their file's name."""
    cues = side_by_side({c: own for c, each in channels.items() if (own := list(_cues(each)))})
    duration = max(each.duration for each in channels.values())
    return {
        f"{name}.ctm": "".join(_transcript(each, c).to_ctm(name) for c, each in channels.items()),
        f"{name}.srt": as_srt(cues, duration),
        f"{name}.vtt": as_vtt(cues, duration),
    }


def segment_rows(channels: Channels, name: str) -> Iterator[Row]:
    """`unchecked` counts the numbers and abbreviations, which the model could not score."""
    for channel, alignment in channels.items():
        prefix = id_prefix(name) + f"#{channel}" * (len(channels) > 1)
        for segment in alignment.segments:
            own = slice(segment.words.start, segment.words.stop)
            yield {
                "id": f"{prefix}-{round(1000 * segment.start):08}",
                "start": segment.start,
                "end": segment.end,
                "text": as_written(alignment.words[own]),
                "score": round(segment.score, 3),
                "unchecked": int((alignment.matching.sizes[own] == 0).sum()),
                "channel": channel,
            }


def left_out_rows(channels: Channels) -> Iterator[Row]:
    """Text that is spoken on no channel is listed once."""
    is_spoken = np.any([each.spoken() for each in channels.values()], axis=0)
    for place, (channel, alignment) in enumerate(channels.items()):
        for passage in alignment.left_out(is_spoken | (place > 0)):
            yield {**passage._asdict(), "channel": None if passage.start is None else channel}
