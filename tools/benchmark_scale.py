#!/usr/bin/env python3
"""Benchmark start-up time, loader memory and padding on a large corpus. Linux only.

start: measures train.py's time to its first step and its peak memory, on generated cuts.
workers: measures two loader workers' private memory over many batches of the largest such corpus.
prepare: measures the time and peak memory of stages 1 and 2, on generated files for --recipe.
plan: measures the time and peak memory of planning an epoch, and of one rank's share among 512.
padding: counts the padded frames, fillers included, on the lengths of --work-dir's training set.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from benchmarks.generated_corpus import write_generated, write_mls

from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.config import option, parse_flags
from nunatak.data.batching.augment import SpeedPerturb
from nunatak.data.batching.plan import Planner, PlanSettings, frames_at_speed
from nunatak.data.index import CutIndex
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.dist import Placement
from nunatak.errors import UserError, report_errors
from nunatak.recipe.find import find_recipe, load_build, load_datamodule
from nunatak.recipe.scripts import make_run, parse_train_flags
from nunatak.recipe.train import build_trainer
from nunatak.runtime.ranks.group import Group

RECIPE = find_recipe("librispeech")
TRAIN_FLAGS = ["--config", "tiny", "--device", "cpu", "--num-workers", "2", "--memory-gb", "0"]


@dataclass(frozen=True)
class Options:
    """Benchmark."""

    checks: tuple[Literal["start", "workers", "prepare", "plan", "padding"], ...] = option(
        ("start", "workers"), "Checks to run."
    )
    cuts: tuple[int, ...] = option(
        (100_000, 1_000_000), "Sizes of the generated corpora, in cuts.", at_least=100
    )
    recipe: Literal["mls", "custom"] = option("mls", "Recipe for the prepare check.")
    words: int = option(30, "Words in each transcript, for the prepare check.", at_least=1)
    batches: int = option(2000, "Number of batches for the workers check.", at_least=4)
    work_dir: Path | None = option(
        None, "Work folder for the padding check, prepared through stage 1."
    )


def _train_to_first_step(work: Path, exp: str, steps: int) -> str:
    flags = ["--work-dir", work, "--exp-dir", work / exp, "--max-steps", steps, "--log-interval", 1]
    command = [sys.executable, str(RECIPE / "train.py"), *TRAIN_FLAGS, *map(str, flags)]
    started, output, figures = time.monotonic(), [], ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            output.append(line)
            if ": loss " in line and not figures:
                ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
                cpu = (int(ticks[11]) + int(ticks[12])) / os.sysconf("SC_CLK_TCK")
                peak = _megabytes(process.pid, "status", "VmHWM")
                figures = f"{time.monotonic() - started:8.1f}{cpu:8.1f}{peak:9.0f}"
    if process.returncode or not figures:
        raise UserError(f"train.py failed:\n{''.join(output)}")
    return figures


def _megabytes(process: int | None, file: str, *names: str) -> float:
    lines = (line.split() for line in Path(f"/proc/{process}/{file}").read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0].rstrip(":") in names) * 1024 / 1e6


def measure_start(work: Path, cuts: int) -> None:
    for name, exp, steps in (("first", "a", 2), ("again", "b", 2), ("resume", "a", 4)):
        print(f"{cuts:>10,}  {name:<8}{_train_to_first_step(work, exp, steps)}", flush=True)


def worker_megabytes(work: Path, batches: int) -> list[float]:
    """Return the larger worker's private memory after each quarter of the batches."""
    module = load_datamodule(RECIPE)
    settings, flags = parse_train_flags(module, None, [*TRAIN_FLAGS, "--work-dir", str(work)])
    group, others = Group(Placement(), torch.device("cpu")), multiprocessing.active_children()
    steps = build_trainer(make_run(module, settings, flags, group), load_build(RECIPE)).data.steps(
        1
    )
    sizes = []
    for _ in range(4):
        for _ in islice(steps, batches // 4):
            pass
        workers = [child.pid for child in multiprocessing.active_children() if child not in others]
        private = ("smaps_rollup", "Private_Clean", "Private_Dirty")
        sizes.append(max(_megabytes(worker, *private) for worker in workers))
    return sizes


def measure_prepare(folder: Path, cuts: int, words: int, recipe: str) -> None:
    write_mls(folder / "corpus/mls_english", cuts, words, as_tables=recipe == "custom")
    command = [str(find_recipe(recipe) / "prepare.sh"), "--work-dir", str(folder / "work")]
    command += ["--corpus-dir", str(folder / "corpus"), "--num-jobs", "1"]
    command += ["--language", "english"] if recipe == "mls" else []
    steps = {"stage 1": ["1"], "tokens": ["2", "--lm", "none"], "n-gram": ["2", "--lm", ""]}
    for name, (stage, *more) in steps.items():
        with (folder / "log").open("w+") as log:
            flags = ["--stage", stage, "--stop-stage", stage, "--hlg", "false", *more]
            _, status, usage = os.wait4(subprocess.Popen([*command, *flags], stderr=log).pid, 0)
        if status:
            raise UserError(f"prepare.sh failed:\n{(folder / 'log').read_text()[-2000:]}")
        seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
        print(f"{cuts:>10,}  {name:<8}{seconds:8.1f} CPU s{peak:7.0f} MB", flush=True)


def measure_plan(cuts: int) -> None:
    """The peak is that of this whole process, with torch."""
    frames = np.random.default_rng(0).integers(1000, 2001, cuts, np.int32)  # as in MLS
    started = time.monotonic()
    planner = Planner(frames, frames // 10, PlanSettings(60_000, 16, SpeedPerturb.speeds))
    own = [len(batch.items) for batch in planner.plan(1).deal(0, 511, 512, 1)]
    seconds, peak = time.monotonic() - started, _megabytes(os.getpid(), "status", "VmHWM")
    print(f"{cuts:,} cuts, {len(own)} steps of 512 ranks: {seconds:.1f} s, {peak:.0f} MB")


def padding_share(frames: np.ndarray, settings: PlanSettings) -> float:
    planner = Planner(frames, np.ones_like(frames), settings)
    batches = [batch for epoch in (1, 2, 3) for batch in planner.plan(epoch).deal(0, 0, 1, 1)]
    real = sum(int(frames_at_speed(frames[batch.items], batch.speeds).sum()) for batch in batches)
    return 1 - real / sum(batch.shape.rows * batch.shape.length for batch in batches)


def measure_padding(work: WorkDir) -> None:
    module = load_datamodule(find_recipe(work.remembered().get("recipe", "librispeech")))()
    manifests = Manifests(work.fbank, module.corpus)
    frames = CutIndex([*map(manifests.path, module.train_parts(manifests.parts()))]).frames
    print("padding at --max-duration, with speed perturbation")
    for copies in (1, 20):
        for buckets in (16, 32):
            lengths, plain = np.tile(frames, copies), PlanSettings(0, buckets, SpeedPerturb.speeds)
            shares = {
                s: padding_share(lengths, replace(plain, max_size=s * FRAMES_PER_SECOND))
                for s in (200, 500, 1000)
            }
            cells = "".join(f"{seconds:>7} s: {share:5.1%}" for seconds, share in shares.items())
            print(f"{len(frames):,} lengths x {copies:<2}, {buckets} buckets{cells}")


def main() -> None:
    options = parse_flags([Options], __doc__)[Options]
    if ("padding" in options.checks) != bool(options.work_dir):
        raise UserError("--checks padding and --work-dir go together. Give both, or neither.")
    if options.work_dir:
        measure_padding(WorkDir(options.work_dir))
    if "start" in options.checks:
        print(f"{'cuts':>10}  {'start':<8}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}")
    for cuts in sorted(options.cuts):
        if "plan" in options.checks:
            measure_plan(cuts)
        if "prepare" in options.checks:
            with tempfile.TemporaryDirectory() as folder:
                measure_prepare(Path(folder), cuts, options.words, options.recipe)
        has_workers = "workers" in options.checks and cuts == max(options.cuts)
        if "start" in options.checks or has_workers:
            with tempfile.TemporaryDirectory() as folder:
                write_generated(WorkDir(Path(folder)), "librispeech", cuts)
                if "start" in options.checks:
                    measure_start(Path(folder), cuts)
                if has_workers:
                    sizes = " ".join(
                        f"{s:.1f}" for s in worker_megabytes(Path(folder), options.batches)
                    )
                    print(f"a worker's MB after each quarter of {options.batches} batches: {sizes}")


if __name__ == "__main__":
    with report_errors():
        main()
