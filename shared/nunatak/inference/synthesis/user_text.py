"""Synthesis of --text or --text-file."""

import glob
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nunatak.errors import UserError, first_few
from nunatak.files import atomic_write, read_lines
from nunatak.files.draft import replacing
from nunatak.files.ownership import refuse_foreign
from nunatak.inference.synthesis.config import TextConfig
from nunatak.inference.synthesis.voice import Voice
from nunatak.logs import progress_bar

MAX_LINES = 100_000
FAULTS_SHOWN = 10
_BY, _FIX = "synthesize", "Give another --output, or --overwrite true."


@dataclass(frozen=True)
class _Line:
    """One input sentence and its output file."""

    text: str
    place: str  # file:line, for messages
    output: Path


def lines_to_speak(config: TextConfig) -> list[_Line]:
    """Read the sentences, and give each an output file that overwrites none of the user's."""
    lines = _read_lines(config)
    outputs = [line.output for line in lines]
    outputs += [path.with_suffix(".npy") for path in outputs if config.save_mel]
    if not config.overwrite:
        refuse_foreign(outputs, _FIX, by=_BY)
    return lines


def _read_lines(config: TextConfig) -> list[_Line]:
    output = config.output
    if config.text_file is None:
        if config.text is None:
            raise UserError("give the input with --text TEXT or --text-file FILE.")
        if output is None or output.suffix.lower() != ".wav" or output.is_dir():
            raise UserError("with --text, --output must name a WAV file, such as speech.wav.")
        return [_Line(text=config.text, place="--text", output=output)]
    if output is None or output.suffix.lower() == ".wav" or output.is_file():
        raise UserError("with --text-file, --output must name a folder. It gets a file per line.")
    lines: list[_Line] = []
    for number, text in read_lines(config.text_file):
        if len(lines) == MAX_LINES:
            raise UserError(f"{config.text_file} has over {MAX_LINES:,} sentences. Split it.")
        place = f"{config.text_file}:{number}"
        lines.append(_Line(text=text, place=place, output=output / f"{len(lines) + 1:05}.wav"))
    if not lines:
        raise UserError(f"{config.text_file} is empty. Write a sentence on each line.")
    return lines


def _listed(faults: list[str]) -> str:
    return first_few(faults, FAULTS_SHOWN, "\n  ")


def _checked_tokens(voice: Voice, lines: Sequence[_Line]) -> list[list[int]]:
    """Tokenize every line, and report all faults at once, before any file is written."""
    sentences, faults = [], []
    for line in lines:
        try:
            sentences.append(voice.tokens(line.text, line.place))
        except UserError as error:
            faults.append(str(error))
    if len(faults) > 1:
        raise UserError(
            f"{len(faults)} of {len(lines)} lines cannot be spoken:\n  {_listed(faults)}"
        )
    if faults:
        raise UserError(faults[0])
    return sentences


def speak_lines(lines: Sequence[_Line], voice: Voice, config: TextConfig) -> None:
    """Write all outputs atomically, then print the path and text of each that is complete."""
    sentences = _checked_tokens(voice, lines)
    first, cut_off = lines[0].output, {}
    # Remove the outputs of an earlier, longer text, and any stale mel spectrogram.
    stems = ["[0-9]" * 5, str(MAX_LINES)] if config.text_file else [glob.escape(first.stem)]
    stale = [stem + suffix for stem in stems for suffix in (".wav", ".npy")]
    has_bar = len(lines) > 1 and sys.stderr.isatty()
    with (
        replacing(first.parent, stale=stale, by=_BY, fix=_FIX, overwrite=config.overwrite) as draft,
        progress_bar("synthesis", len(lines), " sentences", shown=has_bar) as bar,
    ):
        for number, speech in voice.speak(sentences):
            path = draft / lines[number].output.name
            speech.sound.save(path)
            if config.save_mel:
                with atomic_write(path.with_suffix(".npy")) as file:
                    np.save(file, speech.mel)
            if not speech.stopped:
                cut_off[number] = speech.seconds
            bar.update()
    for number, line in enumerate(lines):
        if number not in cut_off:
            row = f"{line.output}\t{' '.join(line.text.split())}\n"
            sys.stdout.buffer.write(row.encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()
    if cut_off:
        faults = [
            f"{lines[number].place}: {lines[number].output} is cut off at {seconds:.1f} s"
            for number, seconds in sorted(cut_off.items())
        ]
        raise UserError(
            f"the gate did not stop in {len(faults)} of {len(lines)} sentences:\n  "
            f"{_listed(faults)}\n"
            "Try a shorter text, a model that has trained longer, or a higher --max-seconds."
        )
