"""Reading files of transcripts, with an id and a text on each line."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nunatak.files import read_lines
from nunatak.text.scoring import Metric as Metric


class TranscriptLine(NamedTuple):
    id: str
    text: str
    source: str  # file:line


Transcript = TranscriptLine  # Its name in the first release.


def read_transcripts(path: Path) -> Iterator[TranscriptLine]:
    """The lines `ID TEXT` of a file, with any white space between the words."""
    for number, line in read_lines(path):
        if words := line.split():
            yield TranscriptLine(words[0], " ".join(words[1:]), f"{path}:{number}")
