#!/usr/bin/env python3
"""Benchmark training throughput, data loading included, against the matching icefall model.

That is its AISHELL conformer_ctc, or with a config such as `medium` its Zipformer with CTC.
All contenders get the same batches from one loader, the same width and depth, and a process of
their own. icefall's batches have no filler rows, and are padded only to their longest cut.
Other flags are train.py's, such as --max-duration or --on-the-fly-feats.
"""

import importlib.util
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from benchmarks.generated_corpus import write_generated
from peers.icefall_models import (
    CONFORMER_MODULES,
    CONFORMER_RECIPE,
    LATE_STEP,
    ZIPFORMER_MODULES,
    ZIPFORMER_RECIPE,
    Icefall,
    IcefallWithZipformer,
)
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nunatak.config import Parser, Settings, option
from nunatak.data.batching.batch import Batch
from nunatak.data.batching.config import LoaderConfig
from nunatak.data.batching.train_data import StepBatches
from nunatak.data.run import Run
from nunatak.data.workdir import WorkDir
from nunatak.dist import Placement, pick_device
from nunatak.errors import UserError, report_errors
from nunatak.files import json_line, write_text
from nunatak.logs import log_to_terminal
from nunatak.models.config import ModelConfig
from nunatak.models.heads.config import LossConfig
from nunatak.recipe.find import find_recipe, load_build, load_datamodule
from nunatak.recipe.scripts import make_run, parse_train_flags
from nunatak.recipe.train import build_trainer
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.runtime.ranks.group import Group
from nunatak.tasks.asr.flags import chosen_encoder
from nunatak.tasks.asr.task import AsrTask
from nunatak.training.config import TrainConfig
from nunatak.training.loop import Trainer
from nunatak.training.speed.choice import choose_paths
from nunatak.training.speed.paths import OVERLAP
from nunatak.training.stepper import Stepper

# Each of our contenders adds these flags. `ours` is the default, and `fast` requires every path.
FAST_FLAGS = {
    "plain": "--compile false --cuda-graphs false --overlap-copies false --kernels false",
    "compiled": "--compile true --cuda-graphs false",
    "graphs": "--compile false --cuda-graphs true",
    "fast": "--compile true --cuda-graphs true --overlap-copies true",
    "transducer": "--use-transducer true",
}
Name = Literal[
    "icefall", "icefall-bf16", "ours", "plain", "compiled", "graphs", "fast", "transducer"
]


@dataclass(frozen=True)
class Options:
    """Benchmark."""

    icefall_dir: Path | None = option(None, "icefall checkout. Without one, only nunatak is timed.")
    contenders: tuple[Name, ...] = option(
        (),
        "What to time. ours has the default flags, plain has no fast path, and transducer has a "
        "transducer in place of CTC. The default is ours and icefall, which on a GPU also runs "
        "under bf16.",
    )
    work_dir: Path | None = option(
        None, "A prepared work folder. Without it, cuts with AISHELL's lengths are generated."
    )
    config: str = option("large", "Config name or YAML file.")
    steps: int | None = option(
        None, "Number of timed steps (default: 200 on a GPU, 4 on a CPU).", at_least=1
    )
    untimed_steps: int | None = option(
        None, "Number of warm-up steps (default: 20 on a GPU, 1 on a CPU).", at_least=1
    )
    generated_cuts: int = option(120_000, "Number of cuts to generate.", at_least=10)
    results: Path | None = option(None, "JSONL file for the results.")


class Contender(Protocol):
    model: torch.nn.Module
    number_format: str

    def step(self, step: StepBatches) -> Tensor:
        """Train, and return the losses and gradient norm, for a check that they are finite."""

    def forward(self, batch: Batch) -> object: ...


class Ours:
    def __init__(self, trainer: Trainer, run: Run) -> None:
        task, data = trainer.task, trainer.data
        self.model: torch.nn.Module = task
        self._device, precision = run.group.device, run[PrecisionConfig]
        self.number_format = precision.for_training(self._device).format_on(self._device)
        paths = choose_paths(trainer.setup, task, data)
        if OVERLAP in paths.taken:
            data.overlap_copies()
        stepper = Stepper(
            task,
            trainer.optimizer,
            run.group,
            precision=precision,
            paths=paths,
            grad_clip=run[TrainConfig].grad_clip,
        )
        stepper.speed_up(map(data.dummy_batch, data.shapes))
        if self._device.type == "cuda":  # cuDNN times its kernels once for each shape.
            for shape in data.shapes:
                stepper.warm_up(data.dummy_batch(shape))
        self._stepper = stepper
        task.step.fill_(LATE_STEP)

    def step(self, step: StepBatches) -> Tensor:
        counts = self._stepper.task.counts(step.batches[0])
        return self._stepper.step(step.batches, step.seeds, counts, rate_factor=0.01)

    def forward(self, batch: Batch) -> object:
        return self.model.eval()(batch.to(self._device))


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()


def _peak_flops(device: torch.device) -> float:
    """Peak FLOP/s of a large matmul: in bf16 on a GPU that supports it, else in fp32."""
    size = 8192 if device.type == "cuda" else 1536
    kind = torch.bfloat16 if PrecisionConfig().format_on(device) == "bf16" else torch.float32
    matrix, times = torch.randn(size, size, device=device, dtype=kind), []
    for _ in range(8):
        started = _clock(device)
        matrix @ matrix
        times.append(_clock(device) - started)
    return 2 * size**3 / min(times)


def _flops_per_audio_second(forward: Callable[[Batch], object], batch: Batch) -> float:
    """Backward costs twice forward. The counter does not know every fused attention kernel."""
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        forward(batch)
    return 3 * counter.get_total_flops() / batch.seconds


def _run(options: Options, flags: Sequence[str]) -> Run:
    assert options.work_dir
    recipe = WorkDir(options.work_dir).remembered().get("recipe", "aishell")
    module = load_datamodule(find_recipe(recipe))
    place = ["--work-dir", str(options.work_dir), "--config", options.config]
    settings, given = parse_train_flags(module, None, [*place, *flags])
    device = pick_device(Placement(), settings[LaunchConfig].device)
    return make_run(module, settings, given, Group(Placement(), device))


def _is_zipformer(settings: Settings) -> bool:
    return chosen_encoder(settings) == "zipformer"


def measure(name: Name, options: Options, flags: Sequence[str]) -> dict[str, Any]:
    log_to_terminal()
    run = _run(options, [*flags, *FAST_FLAGS.get(name, "").split()])
    device, trainer = run.group.device, build_trainer(run, load_build(run.recipe))
    is_gpu, steps = device.type == "cuda", trainer.data.steps(1)

    started = _clock(device)
    contender: Contender
    if options.icefall_dir and name.startswith("icefall"):
        assert isinstance(trainer.task, AsrTask)
        peer = IcefallWithZipformer if _is_zipformer(run.settings) else Icefall
        contender = peer(options.icefall_dir, trainer.task, run, name.endswith("bf16"))
    else:
        contender = Ours(trainer, run)
    del trainer
    for step in islice(steps, options.untimed_steps or (20 if is_gpu else 1)):
        contender.step(step)
    warm, cpu_started = _clock(device), time.process_time()
    audio, waited, figures = 0.0, 0.0, []
    for _ in range(options.steps or (200 if is_gpu else 4)):
        asked = time.monotonic()
        step = next(steps)
        waited += time.monotonic() - asked
        figures.append(contender.step(step))
        audio += step.batches[0].seconds
    elapsed, cpu_time = _clock(device) - warm, time.process_time() - cpu_started
    if not torch.stack(figures).isfinite().all():
        raise UserError(f"{name} had a non-finite loss, so its speed means nothing.")

    host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    host_peak *= 1 if sys.platform == "darwin" else 1024
    peak = torch.cuda.max_memory_reserved() if is_gpu else host_peak
    flops = _flops_per_audio_second(contender.forward, step.batches[0]) * audio / elapsed
    return {
        "name": name,
        "precision": contender.number_format,
        "parameters_m": sum(p.numel() for p in contender.model.parameters()) / 1e6,
        "audio_s": audio,
        "audio_s_per_s": audio / elapsed,
        "audio_s_per_cpu_s": audio / cpu_time,
        "peak_gb": peak / 1e9,
        "flops_share": flops / _peak_flops(device),
        "warm_up_s": warm - started,
        "data_wait": waited / elapsed,
    }


def _contenders(options: Options, settings: Settings, device: torch.device) -> Sequence[Name]:
    theirs: list[Name] = ["icefall", "icefall-bf16"] if device.type == "cuda" else ["icefall"]
    usual: list[Name] = [*theirs, "ours"] if options.icefall_dir else ["ours"]
    names = options.contenders or usual
    if any(name.startswith("icefall") for name in names):
        if not options.icefall_dir:
            raise UserError("to measure icefall, give its checkout with --icefall-dir.")
        config, is_zipformer = settings[ModelConfig], _is_zipformer(settings)
        recipe = options.icefall_dir / (ZIPFORMER_RECIPE if is_zipformer else CONFORMER_RECIPE)
        for name in ZIPFORMER_MODULES if is_zipformer else CONFORMER_MODULES:
            if not (path := recipe / f"{name}.py").is_file():
                raise UserError(f"{path} is missing. --icefall-dir must be a checkout of icefall.")
        if config.use_transducer or config.model != "ctc" or config.subsampling_factor != 4:
            raise UserError(
                "icefall's model is like --model ctc alone, with --subsampling-factor 4."
            )
        if is_zipformer and (config.att_rate or settings[LossConfig].cr_ctc):
            raise UserError("icefall's Zipformer is timed with plain CTC. Give --att-rate 0.")
    if settings.is_auto("max_duration") or settings.plain("result")["accum_grad"] > 1:
        raise UserError(
            "a step is one batch here. Give --max-duration a number, and no --accum-grad."
        )
    return names


def _table(rows: Sequence[dict[str, Any]]) -> str:
    lines = [
        f"{'':<18}{'params':>8}{'audio s/s':>11}{'ratio':>7}{'per CPU s':>11}{'peak GB':>9}"
        f"{'of peak FLOP/s':>16}{'warm-up s':>11}{'data wait':>11}"
    ]
    lines += [
        "{name:<13}{precision:<5}{parameters_m:7.1f}M{audio_s_per_s:11.2f}{ratio:7.2f}"
        "{audio_s_per_cpu_s:11.2f}{peak_gb:9.1f}{flops_share:16.0%}{warm_up_s:11.0f}"
        "{data_wait:11.1%}".format(**row)
        for row in rows
    ]
    return "\n".join(lines)


def main() -> None:
    values, flags = Parser([Options], __doc__).read_known(None)
    options = Options(**values)
    with tempfile.TemporaryDirectory() as scratch:
        source = options.work_dir or f"{options.generated_cuts:,} generated cuts"
        is_generated = options.work_dir is None
        options = replace(options, work_dir=options.work_dir or Path(scratch))
        run = _run(options, flags)
        settings, device = run.settings, run.group.device
        names = _contenders(options, settings, device)
        if is_generated:
            recordings = min(300, options.generated_cuts)
            write_generated(WorkDir(Path(scratch)), "aishell", options.generated_cuts, recordings)
        rows = []
        for name in names:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows.append(process.submit(measure, name, options, flags).result())
    rows = [row | {"ratio": row["audio_s_per_s"] / rows[0]["audio_s_per_s"]} for row in rows]
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(
        f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}; {source}, "
        f"--config {options.config} --max-duration {settings[LoaderConfig].max_duration:g}"
    )
    if any(name.startswith("icefall") for name in names) and not _is_zipformer(settings):
        print(f"icefall's CTC loss: {'k2' if importlib.util.find_spec('k2') else 'torch'}")
    print(_table(rows))
    if options.results:
        write_text(options.results, "".join(map(json_line, rows)))


if __name__ == "__main__":
    with report_errors():
        main()
