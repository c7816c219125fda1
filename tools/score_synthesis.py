#!/usr/bin/env python3
"""Measure Whisper's WER on synthesised speech, and on ground-truth spectrograms after Griffin-Lim.

Run stage 4 of a text-to-speech recipe first. It needs transformers, and fetches the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from nunatak.audio.io import read_audio, resample
from nunatak.audio.mel import MelConfig, griffin_lim
from nunatak.config import option, parse_flags
from nunatak.data.cuts import load_features, read_manifest
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.dist import Placement, pick_device
from nunatak.errors import UserError, report_errors
from nunatak.files import json_line, read_records, write_text
from nunatak.inference.synthesis.results import FOLDER, read_results
from nunatak.logs import progress_bar
from nunatak.recipe.find import find_recipe, load_datamodule
from nunatak.text.scoring import count_errors
from nunatak.text.tts_rules import english

WHISPER_RATE = 16000
BATCH_SIZE = 8
LOOP_FACTOR = 3  # Hypothesis-to-reference length ratio above which Whisper is looping.


@dataclass(frozen=True)
class Options:
    """Scoring."""

    recipe: str = option("ljspeech", "Recipe name or folder.")
    work_dir: Path | None = option(
        None, "Folder with data/ and exp/ (default: the recipe's folder)."
    )
    exp_dir: Path | None = option(None, "Folder with synthesis/ (default: exp/).")
    set: str | None = option(None, "Part to score (default: the last one synthesised).")
    model: str = option("openai/whisper-base", "Name or folder of a multilingual Whisper model.")
    limit: int | None = option(None, "Score only the first N sentences.", at_least=1)


def words(text: str) -> list[str]:
    """Whisper writes digits and punctuation, so reference and hypothesis are both normalised."""
    return "".join(c if c.isalnum() or c == "'" else " " for c in english(text)).split()


class Whisper:
    def __init__(self, name: str) -> None:
        try:
            import transformers
        except ImportError:
            raise UserError("scoring needs Whisper: pip install transformers") from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._processor = transformers.AutoProcessor.from_pretrained(name)
        self._model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
        self._model.to(pick_device(Placement()))

    def transcribe(self, clips: Sequence[np.ndarray]) -> list[str]:
        """Transcribes English by greedy search, with no prompt and no guard against loops."""
        inputs = self._processor(list(clips), sampling_rate=WHISPER_RATE, return_tensors="pt")
        tokens = self._model.generate(
            inputs.input_features.to(self._model.device, self._model.dtype),
            language="en",
            task="transcribe",
        )
        return self._processor.batch_decode(tokens, skip_special_tokens=True)


def print_rates(name: str, hypotheses: Sequence[dict[str, str]], sources: Sequence[str]) -> None:
    """One loop can outweigh all other errors, so the WER is also given without such sentences."""
    steady = [
        entry
        for entry in hypotheses
        if all(len(words(entry[s])) <= LOOP_FACTOR * len(words(entry["text"])) for s in sources)
    ]
    subsets = {name: hypotheses}
    if 0 < len(steady) < len(hypotheses):
        looping = len(hypotheses) - len(steady)
        subsets[f"{name} without the {looping} on which Whisper loops"] = steady
    for title, entries in subsets.items():
        length = sum(len(words(entry["text"])) for entry in entries)
        for source in sources:
            errors = sum(count_errors(words(e["text"]), words(e[source])) for e in entries)
            print(f"{title}, {source}: WER {errors / length:.2%} ({errors} / {length})")


def main(options: Options) -> None:
    recipe = find_recipe(options.recipe)
    work = WorkDir(options.work_dir or recipe)
    exp_dir = options.exp_dir or work.root / "exp"
    folder = exp_dir / FOLDER
    name = options.set or next((result["set"] for result in read_results(exp_dir)[::-1]), "test")
    rows = read_records(folder / f"{name}.jsonl")[: options.limit]
    if not rows:
        raise UserError(f"{folder} has no {name}.jsonl. Run synthesize.py --test-sets {name}")
    manifest = Manifests(work.fbank, load_datamodule(recipe).corpus).path(name)
    cuts, whisper = {cut["id"]: cut for cut in read_manifest(manifest)}, Whisper(options.model)

    def true_audio(row: dict[str, str]) -> np.ndarray:
        cut = cuts[row["id"]]
        config = MelConfig.for_rate(cut["features"]["sampling_rate"])
        samples = griffin_lim(torch.from_numpy(load_features(cut, work.fbank)), config)
        return resample(samples, config.sample_rate, WHISPER_RATE)

    sources = {
        "synthesised": lambda row: read_audio(folder / row["audio"], WHISPER_RATE),
        "true, after Griffin-Lim": true_audio,
    }
    hypotheses = [{"id": row["id"], "text": row["text"]} for row in rows]
    for source, load in sources.items():
        texts: list[str] = []
        with progress_bar(source, len(rows), " sentences") as bar:
            for start in range(0, len(rows), BATCH_SIZE):
                texts += whisper.transcribe([*map(load, rows[start : start + BATCH_SIZE])])
                bar.update(len(texts) - start)
        for entry, text in zip(hypotheses, texts, strict=True):
            entry[source] = text.strip()
    write_text(folder / f"{name}-hypotheses.jsonl", "".join(map(json_line, hypotheses)))
    print_rates(name, hypotheses, list(sources))


if __name__ == "__main__":
    with report_errors():
        main(parse_flags([Options], __doc__)[Options])
