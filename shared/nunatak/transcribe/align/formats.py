"""The files that `nunatak align` writes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import regex

from nunatak.transcribe.align.alignment import Alignment, LeftOut
from nunatak.transcribe.align.text import as_written
from nunatak.transcribe.subtitles import Cue, as_srt, as_vtt, make_cues
from nunatak.transcribe.transcript import Transcript, Word

SEGMENT_COLUMNS = ("id", "path", "start", "end", "text", "score", "unchecked")
LEFT_OUT_COLUMNS = ("text_file", *LeftOut._fields)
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


def recording_files(alignment: Alignment, name: str) -> dict[str, str]:
    """The word times and the subtitles of one recording, by their file's suffix."""
    cues = list(_cues(alignment))
    words = tuple(
        Word("_".join(_OUTER_PUNCTUATION.sub("", w.text).split()), w.start, w.end, w.confidence)
        for run in alignment.matching.runs()
        for w in _timed(alignment, run)
    )
    return {
        "ctm": Transcript(None, words=words).to_ctm(name),
        "srt": as_srt(cues, alignment.duration),
        "vtt": as_vtt(cues, alignment.duration),
    }


def segment_rows(alignment: Alignment, name: str, audio: Path) -> Iterator[tuple[object, ...]]:
    """Rows under `SEGMENT_COLUMNS`. `unchecked` counts the words that the model cannot write."""
    for segment in alignment.segments:
        own = slice(segment.words.start, segment.words.stop)
        yield (
            f"{'_'.join(name.replace('/', '-').split())}-{round(1000 * segment.start):08}",
            audio,
            segment.start,
            segment.end,
            as_written(alignment.words[own]),
            round(segment.score, 3),
            int((alignment.matching.sizes[own] == 0).sum()),
        )
