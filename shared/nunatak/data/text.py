"""Reading files of transcripts, with an id and a text on each line."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nunatak.files import read_lines


class TranscriptLine(NamedTuple):
    id: str
    text: str
    source: str  # file:line


def read_transcripts(path: Path) -> Iterator[TranscriptLine]:
    """Read Kaldi-style `ID TEXT` lines, with any white space between the words."""
    for number, line in read_lines(path):
        if words := line.split():
            yield TranscriptLine(words[0], " ".join(words[1:]), f"{path}:{number}")
