#!/usr/bin/env python3
"""Benchmark Whisper's decoding on a CPU, against transformers, faster-whisper and sherpa-onnx.

All get the same weights, samples, language, beam and threads, and are scored by decode.py's text
rule. They take turns on blocks of utterances. Loading is not timed, and features are.
"""

import bisect
import itertools
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from stopwatch import Stopwatch
from tqdm import tqdm

from nunatak import Recognizer
from nunatak.config import option, parse_flags
from nunatak.data.cuts import cut_text, load_samples, read_manifest
from nunatak.errors import UserError, report_errors
from nunatak.inference.export.folder import export_model
from nunatak.models.pretrained.hub_files import hub_name
from nunatak.text.languages import language_code
from nunatak.text.scoring import count_errors, scoring_units
from nunatak.text.spoken import describe_spoken_form, spoken_form

Clips = Sequence[np.ndarray]
Decode = Callable[[Clips], list[str]]
Peer = Literal["transformers", "faster-whisper", "faster-whisper-defaults", "sherpa-onnx"]

RATE = 16000
MAX_SECONDS = 29.5  # The peers cut a longer clip short, so those are left out.


@dataclass(frozen=True)
class Options:
    """Benchmark."""

    checkpoint: Path = option(Path("openai/whisper-tiny"), "A Whisper, untouched or fine-tuned.")
    cuts: Path | None = option(None, "A prepared manifest, such as data/fbank/*_cuts_dev.jsonl.gz.")
    every: int = option(1, "Take every Nth utterance.", at_least=1)
    language: str = option("en", "Language of the speech.")
    metric: Literal["wer", "cer"] = option("wer", "Error rate.")
    peers: tuple[Peer, ...] = option(
        ("transformers", "faster-whisper"),
        "Peers. faster-whisper-defaults keeps its timestamps and its temperature fallback.",
    )
    beam_size: int = option(1, "Beam size; 1 is greedy search.", at_least=1)
    batch_sizes: tuple[int, ...] = option(
        (1, 8), "Batch sizes of faster-whisper. transformers takes the last.", at_least=1
    )
    int8: bool = option(False, "Also run faster-whisper and sherpa-onnx in int8.")
    threads: int = option(1, "CPU threads of each program.", at_least=1)
    block: int = option(64, "Utterances per turn.", at_least=1)


def in_batches(decode: Decode, size: int) -> Decode:
    return lambda clips: [
        t for i in range(0, len(clips), size) for t in decode(clips[i : i + size])
    ]


class Programs:
    """Opens each program. `folder` takes the exports."""

    def __init__(self, options: Options, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.language = language_code(options.language)

    def hugging_face_model(self) -> str:
        """The original if there is one, so that a fault in our conversion cannot cancel out."""
        path, exported = self.options.checkpoint, self.folder / "huggingface"
        if original := hub_name(path) or ((path / "config.json").is_file() and str(path)):
            return original
        if not exported.exists():
            export_model(path, exported, ["huggingface"])
        return str(exported)

    def ours(self) -> dict[str, Decode]:
        beam = self.options.beam_size
        search = {"method": "whisper-beam-search", "beam_size": beam} if beam > 1 else {}
        recognizer = Recognizer(
            self.options.checkpoint, language=self.language, device="cpu", **search
        )

        def decode(clips: Clips) -> list[str]:
            return [each.text for each in recognizer.transcribe_all(clips, RATE, words=False)]

        return {"nunatak": decode}

    def transformers(self) -> dict[str, Decode]:
        import transformers

        transformers.logging.set_verbosity_error()
        name, size = self.hugging_face_model(), self.options.batch_sizes[-1]
        processor = transformers.AutoProcessor.from_pretrained(name)
        model: Any = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype="float32")
        settings: dict[str, Any] = {"num_beams": self.options.beam_size}
        if model.generation_config.is_multilingual:
            settings |= {"language": self.language, "task": "transcribe"}

        def decode(clips: Clips) -> list[str]:
            inputs = processor(list(clips), sampling_rate=RATE, return_tensors="pt")
            tokens = model.generate(**inputs, **settings)
            return processor.batch_decode(tokens, skip_special_tokens=True)

        return {f"transformers, batch {size}": in_batches(decode, size)}

    def _faster_whisper_model(self, compute_type: str) -> Any:
        from ctranslate2.converters import TransformersConverter
        from faster_whisper import WhisperModel

        if not (converted := self.folder / "ctranslate2").exists():
            files = ["tokenizer.json", "preprocessor_config.json"]
            converter = TransformersConverter(self.hugging_face_model(), copy_files=files)
            converter.convert(str(converted))
        threads = self.options.threads
        return WhisperModel(str(converted), "cpu", compute_type=compute_type, cpu_threads=threads)

    def _singly(self, model: Any, **settings: Any) -> Decode:
        settings |= {"language": self.language, "beam_size": self.options.beam_size}
        return lambda clips: [
            "".join(each.text for each in model.transcribe(clip, **settings)[0]) for clip in clips
        ]

    def _batched(self, model: Any, size: int) -> Decode:
        """Its pipeline batches the clips of one recording, so they are joined into one."""
        from faster_whisper import BatchedInferencePipeline

        def decode(clips: Clips) -> list[str]:
            starts = [0, *itertools.accumulate(math.ceil(len(clip) / RATE) for clip in clips)]
            spans = [
                {"start": s, "end": s + len(c) / RATE} for s, c in zip(starts, clips, strict=False)
            ]
            segments, _ = BatchedInferencePipeline(model).transcribe(
                np.concatenate([np.pad(clip, (0, -len(clip) % RATE)) for clip in clips]),
                self.language,
                beam_size=self.options.beam_size,
                clip_timestamps=spans,
                batch_size=size,
            )
            texts = [""] * len(clips)
            for each in segments:
                texts[bisect.bisect(starts, each.seek / model.frames_per_second) - 1] += each.text
            return texts

        return decode

    def faster_whisper(self) -> dict[str, Decode]:
        """At its fastest: no timestamps, no voice activity detection, and no second try."""
        found = {}
        for kind in ("float32", "int8")[: 1 + self.options.int8]:
            model = self._faster_whisper_model(kind)
            for size in self.options.batch_sizes:
                found[f"faster-whisper, {kind}, batch {size}"] = (
                    self._batched(model, size)
                    if size > 1
                    else self._singly(model, without_timestamps=True, temperature=0)
                )
        return found

    def faster_whisper_defaults(self) -> dict[str, Decode]:
        model = self._faster_whisper_model("float32")
        return {"faster-whisper, float32, its defaults": self._singly(model)}

    def sherpa_onnx(self) -> dict[str, Decode]:
        from sherpa import open_whisper, sherpa_texts

        options, folder = self.options, self.folder / "onnx"
        export_model(options.checkpoint, folder, ["onnx"], int8=options.int8)

        def opened(int8: bool) -> Decode:
            settings = {"language": self.language, "num_threads": options.threads}
            recognizer = open_whisper(folder, int8=int8, **settings)
            return lambda clips: sherpa_texts(recognizer, clips, RATE)

        kinds = ("float32", "int8")[: 1 + options.int8]
        return {f"sherpa-onnx, {kind}": opened(kind == "int8") for kind in kinds}


def main() -> None:
    options = parse_flags([Options], __doc__)[Options]
    if options.cuts is None:
        raise UserError("give --cuts MANIFEST.")
    if "sherpa-onnx" in options.peers and options.beam_size > 1:
        raise UserError("sherpa-onnx has only greedy search for Whisper. Give --beam-size 1.")
    torch.set_num_threads(options.threads)
    chosen = list(read_manifest(options.cuts))[:: options.every]
    # Sorted, so that the texts in a peer's batch end at about the same step.
    cuts = sorted((c for c in chosen if c["duration"] <= MAX_SECONDS), key=lambda c: c["duration"])
    with tempfile.TemporaryDirectory() as folder:
        programs = Programs(options, Path(folder))
        decoders = programs.ours()
        for peer in options.peers:
            decoders |= getattr(programs, peer.replace("-", "_"))()
    watches = {name: Stopwatch() for name in decoders}
    texts: dict[str, list[str]] = {name: [] for name in decoders}
    for first in tqdm(range(0, len(cuts), options.block), unit="block"):
        block = cuts[first : first + options.block]
        clips = [load_samples(cut, options.cuts.parent, RATE) for cut in block]
        for name, decode in decoders.items():
            if not first:
                decode(clips[:1])  # A warm-up.
            with watches[name]:
                texts[name] += decode(clips)

    def units(text: str) -> list[str]:
        return scoring_units(spoken_form(text, programs.language), options.metric)

    references, ours = [units(cut_text(cut)) for cut in cuts], [*map(units, texts["nunatak"])]
    seconds, length = sum(cut["duration"] for cut in cuts), sum(map(len, references))
    print(
        f"{len(cuts)} of {len(chosen)} utterances, {seconds:.0f} s; beam {options.beam_size}; "
        f"threads: {options.threads}; text rule: {describe_spoken_form(programs.language)}"
    )
    print(f"{'':40}{options.metric.upper():>7}{'errors':>8}{'same text':>11}{Stopwatch.HEADER}")
    for name, found in texts.items():
        hypotheses = [*map(units, found)]
        errors = sum(itertools.starmap(count_errors, zip(references, hypotheses, strict=True)))
        same = sum(a == b for a, b in zip(ours, hypotheses, strict=True))
        speeds = watches[name].row(seconds, watches["nunatak"])
        print(f"{name:40}{100 * errors / length:7.2f}{errors:8}{same:11}{speeds}")


if __name__ == "__main__":
    with report_errors():
        main()
