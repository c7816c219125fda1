"""Transcripts: reading them, and the units in which they are scored."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from nunatak.files import read_lines

Metric = Literal["wer", "cer"]


class Transcript(NamedTuple):
    id: str
    text: str
    source: str  # file:line


def read_transcripts(path: Path) -> Iterator[Transcript]:
    """The lines `ID TEXT` of a file, with any white space between the words."""
    for number, line in read_lines(path):
        if words := line.split():
            yield Transcript(words[0], " ".join(words[1:]), f"{path}:{number}")


def scoring_units(text: str, metric: Metric) -> list[str]:
    return text.split() if metric == "wer" else list("".join(text.split()))
