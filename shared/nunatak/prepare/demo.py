"""Makes synthetic speech with eSpeak NG, for corpora that need no download."""

import io
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from nunatak.audio.espeak import Synthesizer
from nunatak.files import writing_to
from nunatak.logs import progress_bar

VOICES = ("m1", "m3", "m7", "f1", "f2", "f4")
PART_SIZES = {"train": 1500, "dev": 100, "test": 150}  # sentences
SENTENCE_WORDS = (3, 6)
NOISE_LEVEL = 1e-3  # No microphone gives digital silence.


class DemoUtterance(NamedTuple):
    """One spoken sentence of a demo corpus."""

    part: str  # train, dev or test
    speaker: int  # Each part has speaker numbers of its own, though the voices are shared.
    number: int  # The sentences of each part are numbered from 0.
    words: tuple[str, ...]
    samples: np.ndarray
    sample_rate: int

    def save(self, path: Path, **format: Any) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        encoded = io.BytesIO()  # Writing to a file, soundfile would hide the error of a full disk.
        soundfile.write(
            encoded, self.samples, self.sample_rate, **{"format": path.suffix[1:], **format}
        )
        with writing_to(path):
            path.write_bytes(encoded.getvalue())


def new_sentence(
    vocabulary: Sequence[str], seen: set[tuple[str, ...]], choose: random.Random
) -> tuple[str, ...]:
    """Draw a sentence of random words that `seen` does not hold, and add it there."""
    words: tuple[str, ...] = ()
    while not words or words in seen:
        words = tuple(choose.choices(vocabulary, k=choose.randint(*SENTENCE_WORDS)))
    seen.add(words)
    return words


def demo_utterances(
    language: str,
    vocabulary: Sequence[str],
    *,
    separator: str = " ",
    sample_rate: int = 16000,
    sizes: Mapping[str, int] = PART_SIZES,
) -> Iterator[DemoUtterance]:
    """Yield spoken sentences of random words. No sentence occurs twice, in any part."""
    choose, noise = random.Random(0), np.random.default_rng(0)
    synthesizer = Synthesizer()
    seen: set[tuple[str, ...]] = set()
    with progress_bar("speaking", sum(sizes.values()), " sentences") as bar:
        for part_number, (part, size) in enumerate(sizes.items()):
            for number in range(size):
                words = new_sentence(vocabulary, seen, choose)
                voice = number % len(VOICES)
                speech = synthesizer.speak(
                    separator.join(words).lower(),  # It would spell out words in capitals.
                    f"{language}+{VOICES[voice]}",
                    choose.randint(150, 190),
                    choose.randint(40, 60),
                    sample_rate,
                )
                pauses = [round(choose.uniform(0.02, 0.15) * sample_rate) for _ in range(2)]
                samples = np.pad(speech * choose.uniform(0.4, 0.9), pauses)
                samples += NOISE_LEVEL * noise.standard_normal(len(samples), dtype=np.float32)
                speaker = part_number * len(VOICES) + voice + 1
                yield DemoUtterance(
                    part=part,
                    speaker=speaker,
                    number=number,
                    words=words,
                    samples=samples,
                    sample_rate=sample_rate,
                )
                bar.update()


def append_line(path: Path, line: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing_to(path), path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")
