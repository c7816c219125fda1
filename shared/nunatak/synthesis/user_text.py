"""Speaks the text that a user gives, on the command line or in a file."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nunatak.errors import UserError
from nunatak.files import atomic_write, read_lines
from nunatak.logs import progress_bar
from nunatak.synthesis.config import TextConfig
from nunatak.synthesis.voice import Voice

logger = logging.getLogger(__name__)

MOST_LINES = 100_000
FAULTS_SHOWN = 10


@dataclass(frozen=True)
class _Line:
    """One sentence to speak, with where it came from and the file that it goes to."""

    text: str
    place: str  # Messages name the line by this.
    output: Path


def lines_to_speak(config: TextConfig) -> list[_Line]:
    """Read the sentences, and give each its output file."""
    output = config.output
    if config.text_file is None:
        if config.text is None:
            raise UserError("give what to say with --text TEXT or --text-file FILE.")
        if output is None or output.suffix.lower() != ".wav" or output.is_dir():
            raise UserError("with --text, --output must name a WAV file, such as speech.wav.")
        return [_Line(text=config.text, place="--text", output=output)]
    if output is None or output.suffix.lower() == ".wav" or output.is_file():
        raise UserError("with --text-file, --output must name a folder. It gets a file a line.")
    lines: list[_Line] = []
    for number, text in read_lines(config.text_file):
        if len(lines) == MOST_LINES:
            raise UserError(f"{config.text_file} has over {MOST_LINES:,} sentences. Split it.")
        place = f"{config.text_file}:{number}"
        lines.append(_Line(text=text, place=place, output=output / f"{len(lines) + 1:05}.wav"))
    if not lines:
        raise UserError(f"{config.text_file} is empty. Write a sentence on each line.")
    return lines


def _checked_tokens(voice: Voice, lines: Sequence[_Line]) -> list[list[int]]:
    """Tokenize every line, and report all faults at once, before any file is written."""
    sentences, faults = [], []
    for line in lines:
        try:
            sentences.append(voice.tokens(line.text, line.place))
        except UserError as error:
            faults.append(str(error))
    if len(faults) > 1:
        shown = "\n  ".join(faults[:FAULTS_SHOWN] + (["..."] if faults[FAULTS_SHOWN:] else []))
        raise UserError(f"{len(faults)} of {len(lines)} lines cannot be spoken:\n  {shown}")
    if faults:
        raise UserError(faults[0])
    return sentences


def speak_lines(lines: Sequence[_Line], voice: Voice, *, save_mel: bool) -> None:
    """Write each line's speech, then print each file's path and text."""
    sentences = _checked_tokens(voice, lines)
    has_bar = len(lines) > 1 and sys.stderr.isatty()
    with progress_bar("speaking", len(lines), " sentences", shown=has_bar) as bar:
        for number, speech in voice.speak(sentences):
            line = lines[number]
            speech.sound.save(line.output)
            if save_mel:
                with atomic_write(line.output.with_suffix(".npy")) as file:
                    np.save(file, speech.mel)
            if not speech.stopped:
                logger.warning(
                    f"{line.place}: the gate did not stop, so the speech is cut off at "
                    f"{speech.seconds:.1f} s. Try a shorter text, a model that has trained longer, "
                    "or a higher --max-seconds."
                )
            bar.update()
    for line in lines:
        row = f"{line.output}\t{' '.join(line.text.split())}\n"
        sys.stdout.buffer.write(row.encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()
