#!/usr/bin/env python3
"""Benchmark forced alignment on concatenated LibriSpeech utterances, with a corrupted transcript.

Some sentences are deleted, and foreign ones from the training set are inserted. With --hours,
the model's output and the text are repeated, to time the alignment alone on that length of audio.
"""

import itertools
import multiprocessing
import random
import resource
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import soundfile
import torch

from nunatak.audio.io import read_audio
from nunatak.audio.windows import file_sound
from nunatak.config import Settings, option, parse_flags
from nunatak.errors import report_errors
from nunatak.files import digest
from nunatak.inference.align.aligner import Aligner
from nunatak.inference.align.alignment import Alignment
from nunatak.inference.align.emissions import Emissions, WindowedEncoder
from nunatak.inference.align.inputs.text import read_written
from nunatak.inference.align.matching import Matching
from nunatak.inference.transcribe.config import ALIGNER_GROUPS, AlignConfig

RATE = 16000
TOLERANCE = 0.2  # Maximum seconds between a cut boundary and a pause or a join.


@dataclass(frozen=True)
class Options:
    """The benchmark."""

    corpus_dir: Path = option(
        Path("LibriSpeech"), "LibriSpeech folder with dev-clean and train-clean-5."
    )
    cache_dir: Path = option(Path("cache"), "Cache for the recording and the model's output.")
    checkpoint: Path = option(Path("facebook/wav2vec2-base-960h"), "The CTC model.")
    half: Literal["tuning", "held-out"] = option("held-out", "Which half of the speakers to use.")
    fault_share: float = option(0.05, "Fraction of sentences to delete. As many are inserted.")
    seeds: int = option(5, "Number of differently corrupted transcripts.", at_least=0)
    hours: tuple[float, ...] = option((), "Hours of audio for an extra timing run.")


class Sentence(NamedTuple):
    """A line of the text, and the seconds that it spans in the recording unless it is foreign."""

    text: str
    span: tuple[float, float] | None


def transcripts(folder: Path) -> list[tuple[Path, str]]:
    files = sorted(folder.rglob("*.trans.txt"))
    rows = [(file, line.split()) for file in files for line in file.read_text().splitlines()]
    return [
        (f.with_name(f"{row[0]}.flac"), " ".join(row[1:]).capitalize() + ".") for f, row in rows
    ]


def join_recording(options: Options, path: Path) -> tuple[list[Sentence], np.ndarray]:
    """Write the recording. Return its sentences, and the times of all true pauses and joins.

    A pause is at least 0.1 s that lie in the lowest third of an utterance's range of levels in dB.
    """
    rows = transcripts(options.corpus_dir / "dev-clean")
    speakers = sorted({audio.parts[-3] for audio, _ in rows})[options.half == "held-out" :: 2]
    sentences, quiet, start = [], [], 0.0
    with soundfile.SoundFile(path, "w", RATE, 1) as recording:
        for audio, text in (row for row in rows if row[0].parts[-3] in speakers):
            samples = read_audio(audio, RATE)
            recording.write(samples)
            frames = samples[: len(samples) // 160 * 160].reshape(-1, 160)
            levels = np.log10(np.square(frames).mean(axis=1) + 1e-10)
            low, high = np.percentile(levels, [2, 98])
            is_pause = np.convolve(levels < low + (high - low) / 3, np.ones(10), "valid") == 10
            end = start + len(samples) / RATE
            quiet += [start, *(start + np.flatnonzero(np.convolve(is_pause, np.ones(10))) / 100)]
            sentences.append(Sentence(text, (start, end)))
            start = end
    return sentences, np.array([*quiet, start])


def with_faults(spoken: list[Sentence], options: Options, seed: int) -> list[Sentence]:
    rng, count = random.Random(seed), round(options.fault_share * len(spoken))
    removed = set(rng.sample(spoken, count))
    text = [sentence for sentence in spoken if sentence not in removed]
    for _, foreign in rng.sample(transcripts(options.corpus_dir / "train-clean-5"), count):
        words = foreign.rstrip(".").split()[: len(rng.choice(spoken).text.split())]
        text.insert(rng.randrange(len(text) + 1), Sentence(" ".join(words) + ".", None))
    return text


def align(
    aligner: Aligner, stored: dict, text: list[Sentence], path: Path, copies: int = 1
) -> Alignment:
    path.write_text("".join(f"{sentence.text}\n" for sentence in text) * copies)
    words, seconds = read_written(path), aligner.model.frame_seconds
    stretches = itertools.chain(*[stored["log_probs"].split(400)] * copies)
    emissions = Emissions.from_log_probs(stretches, aligner.speller.is_silent)
    powers = np.tile(np.resize(stored["powers"].numpy(), len(stored["log_probs"])), copies)
    matching = Matching(emissions, words, aligner.speller, seconds)
    return Alignment(matching, powers, len(emissions) * seconds, AlignConfig())


def share_near(times: np.ndarray, pauses: np.ndarray) -> float:
    low, high = pauses.searchsorted(times - TOLERANCE), pauses.searchsorted(times + TOLERANCE)
    return float((low < high).mean())


def accuracy(alignment: Alignment, text: list[Sentence], pauses: np.ndarray) -> str:
    kept = misplaced = 0
    for segment in alignment.segments:
        for word in segment.words:
            if span := text[alignment.words[word].line - 1].span:
                start = alignment.seconds(alignment.matching.starts[word])
                is_right = span[0] - TOLERANCE <= start <= span[1] + TOLERANCE
                kept, misplaced = kept + is_right, misplaced + (not is_right)
    spoken = np.flatnonzero(alignment.matching.starts >= 0).tolist()
    foreign = {n for n in (alignment.words[word].line - 1 for word in spoken) if not text[n].span}
    cuts = np.array([time for segment in alignment.segments for time in segment[1:3]])
    by_chance = share_near(np.arange(0, alignment.duration, 0.1), pauses)
    matching = sum(len(sentence.text.split()) for sentence in text if sentence.span)
    return (
        f"{kept / matching:.1%} of {matching} matching words kept, {misplaced} misplaced; "
        f"{share_near(cuts, pauses):.1%} of {len(cuts)} cuts at a pause ({by_chance:.0%} by "
        f"chance); {len(foreign)} of {sum(not sentence.span for sentence in text)} foreign "
        "sentences have a word kept"
    )


def time_alignment(
    aligner: Aligner, stored: dict, text: list[Sentence], path: Path, hours: float
) -> None:
    """Runs in a separate process, to measure its peak memory."""
    copies = max(1, round(3600 * hours / (len(stored["log_probs"]) * aligner.model.frame_seconds)))
    started = time.process_time()
    alignment = align(aligner, stored, text, path, copies)
    kept = sum(len(segment.words) for segment in alignment.segments) / len(alignment.words)
    print(
        f"{alignment.duration / 3600:.1f} h: {time.process_time() - started:.1f} CPU s, against "
        f"{copies * stored['seconds']:.0f} s for the model; peak memory "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB; {kept:.1%} of all "
        "words kept"
    )


def main(options: Options) -> None:
    options.cache_dir.mkdir(parents=True, exist_ok=True)
    audio, text_path = (options.cache_dir / f"{options.half}.{kind}" for kind in ("wav", "txt"))
    spoken, pauses = join_recording(options, audio)
    aligner = Aligner(options.checkpoint, Settings(ALIGNER_GROUPS))
    cache = options.cache_dir / f"{options.half}-{digest(aligner.model.path)}.pt"
    if not cache.is_file():
        started = time.process_time()
        with file_sound(str(audio)) as sound:
            encoder = WindowedEncoder(sound, "mix", aligner.search, aligner.windows)
            stored = {"log_probs": torch.cat(list(encoder.log_probs()))}
        stored["powers"] = torch.from_numpy(encoder.powers())
        torch.save(stored | {"seconds": time.process_time() - started}, cache)
    stored = torch.load(cache, weights_only=True)
    for seed in range(options.seeds):
        text = with_faults(spoken, options, seed)
        print(f"seed {seed}:", accuracy(align(aligner, stored, text, text_path), text, pauses))
    for hours in options.hours:
        arguments = aligner, stored, with_faults(spoken, options, 0), text_path, hours
        process = multiprocessing.get_context("fork").Process(target=time_alignment, args=arguments)
        process.start()
        process.join()


if __name__ == "__main__":
    with report_errors():
        main(parse_flags([Options], __doc__)[Options])
