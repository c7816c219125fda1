"""LJSpeech's layout: `metadata.csv`, with lines `ID|TEXT|NORMALISED TEXT`, and `wavs/ID.wav`."""

import csv
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from nunatak.audio.espeak import Synthesizer
from nunatak.data.text import TranscriptLine
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.logs import progress_bar
from nunatak.prepare.demo import NOISE_LEVEL, append_line, new_sentence
from nunatak.prepare.importers.table import split_cells
from nunatak.reporting.media import Sound

DEMO_RATE = 22050
DEMO_SIZES = {"metadata.csv": 2000, "test.csv": 200}  # sentences in each table
_HEADERS = ("id", "file", "filename", "file_name", "name", "path", "audio", "audio_file", "wav")
# These quotes are as unbalanced as those of LJSpeech. None of these marks is spoken.
_DEMO_FORMS = ("{}", "{}.", "{}.", '"{}.', '{}."')


def _rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each line's file:line and its fields."""
    separator, width = "", 0
    for number, line in read_lines(path):
        if not separator and re.fullmatch("sep=.?", line):  # Excel's separator hint
            continue
        if not separator:
            found = re.search(r"\|", line) or re.search("[\t;,]", line)
            separator = found[0] if found else "|"
        # Only a spreadsheet doubles quotes or quotes an id. In LJSpeech itself, a quote is text.
        is_csv = separator in ",;" or line.startswith('"') or '""' in line
        try:
            fields = split_cells(line, separator) if is_csv else line.split(separator)
        except csv.Error as error:
            raise UserError(
                f"{path}:{number}: not CSV ({error}). Separate fields with |."
            ) from None
        width = width or len(fields)
        if separator in ",;" and len(fields) != width:  # Half a text must not pass for a field.
            raise UserError(
                f"{path}:{number}: the line has {len(fields)} fields, and the first has {width}. "
                "Separate them with |, which no text holds."
            )
        if any(fields := [field.strip() for field in fields]):
            yield f"{path}:{number}", fields


def read_metadata(path: Path) -> list[TranscriptLine]:
    """Return each line's id and its last text, which is the normalised one if there are two."""
    lines, written = [], 0
    for row, (source, (name, *texts)) in enumerate(_rows(path)):
        while len(texts) > 1 and not texts[-1]:
            texts.pop()
        if row == 0 and texts and name.lower() in _HEADERS:
            continue
        if not name or len(texts) not in (1, 2):
            fault = "no id" if not name else f"{len(texts) + 1} fields" if texts else "no |"
            raise UserError(
                f"{source}: the line has {fault}. Write ID|TEXT or ID|TEXT|NORMALISED TEXT, with "
                "no | inside a text."
            )
        name = name.rpartition("/")[2]
        name = name[:-4] if name.lower().endswith(".wav") else name
        lines.append(TranscriptLine(name, texts[-1], source))
        written += len(texts[0])
    if sum(len(line.text) for line in lines) < written / 2:  # Spelling out only lengthens a text.
        raise UserError(
            f"{path}: the third fields, such as {lines[0].text!r}, are too short to be the "
            "normalised text. If they are something else, such as speakers, remove them."
        )
    return lines


def refuse_repeats(lines: Iterable[TranscriptLine]) -> None:
    sources: dict[str, str] = {}
    for line in lines:
        if sources.setdefault(line.id, line.source) != line.source:
            raise UserError(
                f"{line.source}: the id {line.id} is also at {sources[line.id]}. Remove one."
            )


def write_demo(
    corpus_dir: Path, vocabulary: Sequence[str], sizes: Mapping[str, int] = DEMO_SIZES
) -> None:
    """One synthetic voice reads words in free order. No sentence occurs twice, in any table."""
    choose, noise, synthesizer = random.Random(0), np.random.default_rng(0), Synthesizer()
    seen: set[tuple[str, ...]] = set()
    (corpus_dir / "wavs").mkdir(parents=True, exist_ok=True)
    with progress_bar("speaking", sum(sizes.values()), " sentences") as bar:
        for chapter, (table, size) in enumerate(sizes.items(), 1):
            for number in range(1, size + 1):
                words = " ".join(new_sentence(vocabulary, seen, choose))
                speech = synthesizer.speak(words, "en-us+f2", 150, 50, DEMO_RATE, word_gap=4)
                samples = np.pad(0.8 * speech, DEMO_RATE // 20)
                samples += NOISE_LEVEL * noise.standard_normal(len(samples), dtype=np.float32)
                name = f"LJ{chapter:03}-{number:04}"
                text = choose.choice(_DEMO_FORMS).format(words.capitalize())
                append_line(corpus_dir / table, f"{name}|{text}|{text}")
                (corpus_dir / f"wavs/{name}.wav").write_bytes(Sound(samples, DEMO_RATE).to_wav())
                bar.update()
