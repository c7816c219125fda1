#!/usr/bin/env python3
"""Parakeet's WER and speed in nunatak and in transformers, on every tenth utterance of dev-clean.

Both get the same samples in the same batches, sorted by length, and run in float32 on one CPU
thread. They take turns batch by batch. The CPU time covers features, model and greedy search.

    tools/peers/compare_parakeet.py --corpus-dir LibriSpeech
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import kaldialign
import numpy as np
import torch
from ctc_emissions import transcripts
from tqdm import tqdm
from transformers import AutoProcessor, ParakeetForCTC

from nunatak import Recognizer
from nunatak.audio.io import read_audio
from nunatak.config import option, parse_flags
from nunatak.errors import report_errors

RATE = 16000
Transcribe = Callable[[list[np.ndarray]], list[str]]


@dataclass(frozen=True)
class Options:
    """The comparison."""

    corpus_dir: Path = option(Path("LibriSpeech"), "Folder that holds dev-clean.")
    model: str = option("nvidia/parakeet-ctc-0.6b", "Hugging Face name or folder.")
    every: int = option(10, "Take every Nth utterance, in the order of their ids.", at_least=1)
    batch_size: int = option(8, "Utterances per batch.", at_least=1)


def ours(options: Options) -> Transcribe:
    recognizer = Recognizer(options.model, device="cpu", batch_size=options.batch_size)
    return lambda batch: [t.text for t in recognizer.transcribe_all(batch, RATE, words=False)]


def theirs(options: Options) -> Transcribe:
    processor = AutoProcessor.from_pretrained(options.model)
    model = ParakeetForCTC.from_pretrained(options.model, dtype=torch.float32).eval()

    @torch.inference_mode()
    def transcribe(batch: list[np.ndarray]) -> list[str]:
        inputs = processor(batch, sampling_rate=RATE, return_tensors="pt")
        return list(processor.batch_decode(model.generate(**inputs), skip_special_tokens=True))

    return transcribe


def main() -> None:
    options = parse_flags([Options], __doc__)[Options]
    torch.set_num_threads(1)
    chosen = sorted(transcripts(options.corpus_dir / "dev-clean"))[:: options.every]
    pairs = [(read_audio(path, RATE), words) for path, words in chosen]
    pairs.sort(key=lambda pair: len(pair[0]))
    recordings, references = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    systems = {"nunatak": ours(options), "transformers": theirs(options)}
    texts: dict[str, list[str]] = {name: [] for name in systems}
    seconds = dict.fromkeys(systems, 0.0)
    for transcribe in systems.values():
        transcribe(recordings[:1])  # Pages the weights in.
    for first in tqdm(range(0, len(recordings), options.batch_size), disable=None):
        for name, transcribe in systems.items():
            started = time.process_time()
            texts[name] += transcribe(recordings[first : first + options.batch_size])
            seconds[name] += time.process_time() - started
    audio, words = sum(map(len, recordings)) / RATE, sum(map(len, references))
    print(f"{len(pairs)} utterances, {audio:.0f} s, {words} words")
    for name, found in texts.items():
        errors = sum(
            kaldialign.edit_distance(reference, text.upper().split())["total"]
            for reference, text in zip(references, found, strict=True)
        )
        print(
            f"{name:<12}  WER {100 * errors / words:.2f} % ({errors} errors)  "
            f"{seconds[name]:.1f} CPU s  {audio / seconds[name]:.1f} x real time"
        )
    same = sum(a == b for a, b in zip(*texts.values(), strict=True))
    print(f"{same} texts are the same. Speed: {seconds['transformers'] / seconds['nunatak']:.2f} x")


if __name__ == "__main__":
    with report_errors():
        main()
