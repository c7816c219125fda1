#!/usr/bin/env python3
"""Benchmark decoding on the dev set of a prepared work folder.

batches: checks that every method gives the same text at batch size 1 and in batches, in fp32.
speed: times greedy and beam search from stored features to text, after a warm-up.
lm: compares n-gram fusion with greedy search, tuning on half of the speakers and scoring the rest.
"""

import sys
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from nunatak.config import option, parse_flags
from nunatak.data.batching.config import LoaderConfig
from nunatak.data.index import CutIndex
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.decoding.choice import choose_methods, open_search
from nunatak.decoding.config import SearchFolders
from nunatak.decoding.graph.k2_backend import k2_imports
from nunatak.decoding.methods import GRAPH_METHODS
from nunatak.decoding.model import AcousticModel
from nunatak.dist import Placement, pick_device
from nunatak.errors import UserError, report_errors
from nunatak.evaluation.sets import SetDecoder, duration
from nunatak.evaluation.tuning import as_flags, tune
from nunatak.recipe.find import find_recipe, load_build, load_datamodule
from nunatak.recipe.scripts import make_run, parse_train_flags
from nunatak.recipe.train import build_trainer
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.group import Group
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.loading import load_task
from nunatak.text.scoring import (
    align,
    confidence_interval,
    error_rate,
    scoring_units,
    with_speakers,
)


@dataclass(frozen=True)
class Options:
    """Benchmark."""

    checks: tuple[Literal["batches", "speed", "lm"], ...] = option(
        ("batches", "speed", "lm"), "Checks to run."
    )
    work_dir: Path = option(Path(), "Work folder, prepared through stage 2.")
    checkpoint: Path | None = option(None, "Checkpoint (default: exp/best-valid-error.pt).")
    untrained: str | None = option(None, "Time greedy search on random weights of this config.")
    transducer: bool = option(False, "With --untrained, also time RNN-T greedy search.")
    lm: Path | None = option(None, "ARPA file (default: the one from stage 2).")
    lm_methods: tuple[Literal["ctc-beam-search", "1best"], ...] = option(
        ("ctc-beam-search",), "Decoding methods for the lm check."
    )
    beam_size: int | None = option(None, "Beam size (default: 8).", at_least=1)
    tune_duration: float = option(900.0, "Maximum seconds of dev audio for tuning.", at_least=1)
    k2_python: Path | None = option(None, "Python interpreter that has k2.")
    utterances: int = option(100, "Number of utterances to decode at batch size 1.", at_least=1)
    hours: float | None = option(
        None,
        "Hours of audio to time (default: 20 on a GPU, one pass over dev on a CPU).",
        at_least=0,
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Device to decode on.")


class Benchmark:
    """A model and a dev set, with a method for each check."""

    def __init__(self, options: Options, loader: LoaderConfig) -> None:
        self.options, self.loader = options, loader
        self.work = WorkDir(options.work_dir)
        self.recipe = find_recipe(self.work.remembered().get("recipe", "librispeech"))
        self.module = load_datamodule(self.recipe)()
        manifests = Manifests(self.work.fbank, self.module.corpus)
        self.module.recall(self.work, manifests)
        parts = self.module.valid_parts(manifests.parts())
        if not parts:
            raise UserError(f"{self.work.fbank} has no dev part. Prepare one.")
        self.dev = CutIndex([manifests.path(part) for part in parts])
        self.device = pick_device(Placement(), options.device)
        self.path = options.checkpoint or self.work.root / "exp/best-valid-error.pt"
        self.group = Group(Placement(), self.device)
        if options.untrained:
            self.task = self._untrained(options.untrained)
        elif options.transducer:
            raise UserError("--transducer is for --untrained. A checkpoint brings its own heads.")
        else:
            self.task = load_task(load_checkpoint(self.path), self.path, AsrTask, self.recipe)

    def _untrained(self, name: str) -> AsrTask:
        module = type(self.module)
        flags = ["--work-dir", str(self.work.root), "--config", name]
        flags += ["--use-transducer", str(self.options.transducer), "--use-ctc", "true"]
        run = make_run(module, *parse_train_flags(module, None, flags), self.group)
        task = build_trainer(run, load_build(run.recipe)).task
        assert isinstance(task, AsrTask)
        return task.eval()

    def sample(self) -> CutIndex:
        rows = np.linspace(0, len(self.dev) - 1, self.options.utterances)
        return self.dev.select(np.unique(rows.astype(int)))

    def open(self, method: Any, precision: Any = "auto") -> SetDecoder:
        model = AcousticModel(self.task, self.path, self.device, PrecisionConfig(precision))
        values = {"method": method, "lm": self.options.lm, "k2_python": self.options.k2_python}
        if method == "ctc-beam-search":
            values["beam_size"] = self.options.beam_size
        folders = SearchFolders(lm=self.work.data / "lm", graphs=self.work.lang_dir())
        return SetDecoder(
            open_search(model, choose_methods(values, ["method"]), folders), self.group, self.loader
        )

    def batches(self) -> bool:
        cuts, is_same = self.sample(), True
        has_k2 = self.options.k2_python or k2_imports()
        methods = [*list(GRAPH_METHODS)[: None if has_k2 else 2], "ctc-beam-search"]
        if "attention" in self.task.model.heads:
            methods.append("attention-decoder")
        if "transducer" in self.task.model.heads:
            methods += ["greedy_search", "modified_beam_search"]
        print(f"Texts that differ between batches of 1 and of {len(cuts)}, in fp32")
        for method in methods:
            sets = self.open(method, "fp32")
            with closing(sets.search):
                runs = [replace(sets, batch_size=n).decode(method, cuts) for n in (1, len(cuts))]
            texts = ([row.hypotheses[0].text for row in rows] for rows in runs)
            differing = sum(a != b for a, b in zip(*texts, strict=True))
            print(f"  {method:24} {sets.search.backend:14} {differing}", flush=True)
            is_same &= not differing
        return is_same

    def speed(self) -> None:
        hours = self.options.hours
        hours = 20 * (self.device.type == "cuda") if hours is None else hours
        repeats = max(1, int(np.ceil(hours * 3600 / duration(self.dev))))
        cuts, sample = self.dev.select(np.tile(np.arange(len(self.dev)), repeats)), self.sample()
        runs = [("ctc-decoding", None, cuts), ("ctc-decoding", 1, sample)]
        if "transducer" in self.task.model.heads:
            runs.append(("greedy_search", None, cuts))
        if not self.options.untrained:  # Random weights give the beam search nothing to prune.
            runs.append(("ctc-beam-search", None, cuts))
        print("RTFx, from stored features to text")
        speeds = []
        for method, size, timed in runs:
            sets = replace(self.open(method), batch_size=size)
            if method == "ctc-beam-search" and not sets.search.lm_files:
                raise UserError("the beam search is timed with an n-gram. Give --lm.")
            sets.decode("warm-up", sample if size or self.device.type == "cpu" else self.dev)
            wall, cpu = time.perf_counter(), time.process_time()
            sets.decode(method, timed)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            speeds.append(duration(timed) / wall)
            batch = f"batch of {size}" if size else f"batch of {self.loader.max_duration:g} s"
            print(
                f"  {method:16} {batch:16} {speeds[-1]:8.0f}  {speeds[-1] / speeds[0]:.2f} of "
                f"CTC greedy  ({duration(timed) / 3600:.2f} h in {wall:.1f} s; {cpu:.1f} s of CPU)",
                flush=True,
            )

    def lm(self) -> None:
        cuts = [self.dev[row] for row in range(len(self.dev))]
        speakers = [cut["supervisions"][0].get("speaker") for cut in cuts]
        speaker_of = {cut["id"]: speaker for cut, speaker in zip(cuts, speakers, strict=True)}
        names, numbers = np.unique(np.array(speakers, str), return_inverse=True)
        if len(names) < 2:
            raise UserError(
                "dev has one speaker, so none is left to score. Leave out the lm check."
            )
        tuning, scoring = (self.dev.select(np.flatnonzero(numbers % 2 == half)) for half in (0, 1))
        metric, counts = self.module.metric, []
        print(f"Scored on {len(scoring)} utterances of {len(names) // 2} speakers; the others tune")
        for method in ("ctc-decoding", *self.options.lm_methods):
            sets = self.open(method)
            with closing(sets.search) as search:
                if search.open_scales:
                    search.scales |= tune(sets, {"dev": tuning}, metric, self.options.tune_duration)
                scored = [
                    align(name, scoring_units(reference, metric), scoring_units(best.text, metric))
                    for name, reference, (best,) in sets.decode(method, scoring)
                ]
            counts.append(sum(row.errors for row in scored))
            interval = "{:.2f} to {:.2f}".format(
                *confidence_interval(with_speakers(scored, speaker_of))
            )
            print(
                f"  {method:16} {metric.upper()} {error_rate(scored):.2f}% ({interval})"
                f"  {counts[-1]} errors, {1 - counts[-1] / max(counts[0], 1):.1%} fewer than greedy"
                f"  {as_flags(search.scales)}",
                flush=True,
            )


def main() -> None:
    settings = parse_flags([Options, LoaderConfig], __doc__)
    options = settings[Options]
    benchmark = Benchmark(options, settings[LoaderConfig])
    device, threads = benchmark.device, torch.get_num_threads()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    precision = PrecisionConfig().format_on(device)
    print(f"{name}, {precision}, {threads} threads, torch {torch.__version__}")
    is_same = "batches" not in options.checks or benchmark.batches()
    if "speed" in options.checks:
        benchmark.speed()
    if "lm" in options.checks:
        benchmark.lm()
    if not is_same:
        sys.exit("The text depends on the batch size.")


if __name__ == "__main__":
    with report_errors():
        main()
