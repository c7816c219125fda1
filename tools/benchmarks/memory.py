#!/usr/bin/env python3
"""Measure what --shard-model and --activation-checkpointing save, on a CPU. Linux only.

sharding: trains with DDP and then sharded, and compares each rank's peak memory and the weights.
activations: compares the peak memory and the CPU time of one forward and backward pass.
Flags after `--` go to train.py:

tools/benchmarks/memory.py --work-dir W --check sharding -- --init-from openai/whisper-small
tools/benchmarks/memory.py --work-dir W --check activations -- --config large
"""

import ctypes
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from nunatak.config import option, parse_flags
from nunatak.dist import Placement
from nunatak.errors import UserError, report_errors
from nunatak.recipe.find import find_recipe, load_build, load_datamodule
from nunatak.recipe.scripts import make_run, parse_train_flags
from nunatak.recipe.train import build_trainer
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.runtime.ranks.group import Group
from nunatak.runtime.ranks.process import return_freed_memory
from nunatak.training.layers import checkpoint_activations, checkpointed_parts


@dataclass(frozen=True)
class Options:
    """Benchmark."""

    check: Literal["sharding", "activations"] = option("sharding", "What to measure.")
    recipe: str = option("librispeech", "Recipe name or folder.")
    work_dir: Path | None = option(None, "Prepared work folder (default: the recipe's folder).")
    world_sizes: tuple[int, ...] = option((2, 4), "Ranks, for sharding.", at_least=2)
    steps: int = option(20, "Training steps, or timed passes.", at_least=1)


def train(command: list[str], ranks: int) -> list[float]:
    """Return each rank's peak resident memory in GB, from its start to its end."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"WORLD_SIZE": str(ranks), "MASTER_PORT": str(probe.getsockname()[1])}
    with tempfile.TemporaryFile("w+") as log:
        places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks))
        started = [
            subprocess.Popen(command, env=os.environ | shared | p, stderr=log) for p in places
        ]
        ended = [os.wait4(process.pid, 0) for process in started]
        if any(status for _, status, _ in ended):
            log.seek(0)
            raise UserError(f"train.py failed:\n{log.read()[-3000:]}")
    return [usage.ru_maxrss * 1024 / 1e9 for *_, usage in ended]


def compare_sharding(options: Options, recipe: Path, flags: list[str]) -> None:
    """DDP runs on the fewest ranks only, since each of its ranks holds the same on any number."""

    def measure(ranks: int, is_sharded: bool) -> tuple[float, dict[str, torch.Tensor]]:
        with tempfile.TemporaryDirectory() as exp:
            own = [
                f"--exp-dir={exp}",
                f"--max-steps={options.steps}",
                f"--shard-model={is_sharded}",
            ]
            peaks = train([sys.executable, str(recipe / "train.py"), *flags, *own], ranks)
            state = load_checkpoint(Path(exp) / f"checkpoint-{options.steps}.pt", lazily=True)
        name = "sharded" if is_sharded else "DDP"
        print(f"{ranks} ranks, {name}: GB", *(f"{peak:.2f}" for peak in peaks), flush=True)
        return max(peaks[1:]), state["model"]

    fewest = min(options.world_sizes)
    whole, wanted = measure(fewest, False)
    for ranks in options.world_sizes:
        peak, weights = measure(ranks, True)
        print(f"  The other ranks than the leader need {peak / whole:.0%} of DDP's.")
        if ranks == fewest:
            gap = max((tensor - wanted[name]).abs().max() for name, tensor in weights.items())
            print(f"  The weights differ from DDP's by {gap:.1e}.", flush=True)


def _megabytes(name: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024 / 1e6


def compare_activations(options: Options, recipe: Path, flags: list[str]) -> None:
    module = load_datamodule(recipe)
    settings, given = parse_train_flags(module, None, flags)
    run = make_run(module, settings, given, Group(Placement(), torch.device("cpu")))
    trainer = build_trainer(run, load_build(recipe))
    shape, units = trainer.data.largest_shapes()[0], trainer.data.units
    task, batch = trainer.task.train(), trainer.data.dummy_batch(shape)

    def measure(recomputes: bool) -> tuple[float, float]:
        if recomputes:
            checkpoint_activations(task)
        Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
        before, started = _megabytes("VmRSS"), time.process_time()
        torch.stack([*task(batch).values()]).sum().backward()
        figures = time.process_time() - started, _megabytes("VmHWM") - before
        for part in checkpointed_parts(task) if recomputes else ():
            del part.forward
        return figures

    measure(True)  # This allocates the gradients, which later passes add to.
    rounds = [(measure(False)[0], measure(True)[0]) for _ in range(options.steps)]
    ratio = statistics.median(recomputed / plain for plain, recomputed in rounds)
    # From here on, freed tensors go back to the system at once. That would distort the times.
    return_freed_memory(1 << 16)
    peaks = []
    for recomputes in (True, False):
        ctypes.CDLL(None).malloc_trim(0)
        peaks.append(measure(recomputes)[1])
    print(
        f"{shape.size / units.length_per_unit:.0f} {units.unit} a batch. "
        f"Activations take {peaks[1]:.0f} MB, and {peaks[0]:.0f} MB with checkpointing "
        f"({peaks[0] / peaks[1]:.0%}), in {ratio:.2f} times the time."
    )


def main() -> None:
    split = [*sys.argv, "--"].index("--")
    options = parse_flags([Options], __doc__, sys.argv[1:split])[Options]
    recipe = find_recipe(options.recipe)
    flags = ["--work-dir", str(options.work_dir or recipe), "--device", "cpu", "--num-workers", "0"]
    compare = compare_sharding if options.check == "sharding" else compare_activations
    compare(options, recipe, [*flags, *sys.argv[split + 1 :]])


if __name__ == "__main__":
    with report_errors():
        main()
