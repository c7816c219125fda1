"""LJSpeech's layout: `metadata.csv`, with lines `ID|TEXT|NORMALISED TEXT`, and `wavs/ID.wav`."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from nunatak.data.demo import NOISE_LEVEL, append_line, new_sentence
from nunatak.data.espeak import Synthesizer
from nunatak.data.text import Transcript
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.logs import progress_bar
from nunatak.media import Sound

DEMO_RATE = 22050
DEMO_SIZES = {"metadata.csv": 2000, "test.csv": 200}  # sentences
_HEADERS = ("id", "file", "filename", "file_name", "name", "path", "audio", "audio_file", "wav")
# Quotes as unbalanced as those of LJSpeech. None of these marks is heard.
_DEMO_FORMS = ("{}", "{}.", "{}.", '"{}.', '{}."')


def read_metadata(path: Path) -> Iterator[Transcript]:
    """Each line's id and its last text. A quote is text here, and never joins fields or lines."""
    separator = ""
    for number, line in read_lines(path):
        is_first, separator = not separator, separator or ("|" if "|" in line else "\t")
        name, *texts = (field.strip() for field in line.split(separator))
        while len(texts) > 1 and not texts[-1]:
            texts.pop()
        if not (name or any(texts)) or (is_first and texts and name.lower() in _HEADERS):
            continue
        if not name or len(texts) not in (1, 2):
            fault = "no id" if not name else f"{len(texts) + 1} fields" if texts else "no |"
            raise UserError(
                f"{path}:{number}: the line has {fault}. Write ID|TEXT or ID|TEXT|NORMALISED TEXT, "
                "with no | inside a text."
            )
        name = name.rpartition("/")[2]
        name = name[:-4] if name.lower().endswith(".wav") else name
        yield Transcript(name, texts[-1], f"{path}:{number}")


def refuse_repeats(lines: Iterable[Transcript]) -> None:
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
    with progress_bar("speaking", sum(sizes.values()), " sentences") as bar:
        for chapter, (table, size) in enumerate(sizes.items(), 1):
            for number in range(1, size + 1):
                words = " ".join(new_sentence(vocabulary, seen, choose))
                speech = synthesizer.speak(words, "en-us", 150, 50, DEMO_RATE)
                samples = np.pad(0.8 * speech, DEMO_RATE // 20)
                samples += NOISE_LEVEL * noise.standard_normal(len(samples), dtype=np.float32)
                name = f"LJ{chapter:03}-{number:04}"
                text = choose.choice(_DEMO_FORMS).format(words.capitalize())
                append_line(corpus_dir / table, f"{name}|{text}|{text}")
                (corpus_dir / "wavs").mkdir(exist_ok=True)
                (corpus_dir / f"wavs/{name}.wav").write_bytes(Sound(samples, DEMO_RATE).to_wav())
                bar.update()
