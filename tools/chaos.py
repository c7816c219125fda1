#!/usr/bin/env python3
"""Kill CPU runs of several ranks at random moments, and check that each resumes bit for bit.

A trial starts a small model with dropout, augmentation and loader workers, sends SIGKILL to one
rank or node, runs the same command again, and compares the last checkpoint with an unbroken run's.
It saves at every step, so that many kills fall inside a save.

    ./run.sh --stop-stage 2 && tools/chaos.py --kills 100
"""

import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from nunatak.config import option, parse_flags
from nunatak.errors import UserError, report_errors
from nunatak.recipe.find import find_recipe, load_build, load_datamodule
from nunatak.recipe.scripts import train_main
from nunatak.runtime.checkpoints.file import load_checkpoint

# Ranks are forked from a process that has imported torch, so kills land in the run, not in imports.
CONTEXT = multiprocessing.get_context("forkserver")
RANKS_PER_NODE = 2
RUN_SECONDS = 300
FLAGS = """--config tiny --device cpu --attention-dim 16 --feedforward-dim 32 --num-encoder-layers 1
--subsampling-channels 4 --dropout 0.1 --att-rate 0.3 --num-workers 1 --save-every-n 1
--keep-last-k 2 --tensorboard false --dist-timeout 20"""


@dataclass(frozen=True)
class Options:
    """Chaos."""

    recipe: str = option("librispeech", "Recipe name or folder.")
    work_dir: Path | None = option(None, "Prepared work folder (default: the recipe's folder).")
    kills: int = option(100, "Number of trials, with one kill each.", at_least=1)
    steps: int = option(
        24, "Training steps per trial. They should cross an epoch boundary.", at_least=1
    )
    max_duration: float = option(12.0, "Batch size, in seconds of audio.", at_least=1)
    nodes: int = option(1, "Nodes of two ranks each, all on this machine.", at_least=1)
    shard_model: bool = option(False, "Shard the model within each node, and train with AdamW.")
    seed: int = option(0, "Random seed for the time of each kill and the ranks that it hits.")


def run_rank(options: Options, exp_dir: Path, rank: int, port: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % RANKS_PER_NODE), MASTER_PORT=str(port))
    os.environ["WORLD_SIZE"] = str(options.nodes * RANKS_PER_NODE)
    log = os.open(exp_dir.with_suffix(f".rank-{rank}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, sys.stderr.fileno())
    recipe = find_recipe(options.recipe)
    place = [f"--work-dir={options.work_dir or recipe}", f"--exp-dir={exp_dir}"]
    size = [f"--max-steps={options.steps}", f"--max-duration={options.max_duration}"]
    size += ["--shard-model=true", "--optimizer=adamw"] if options.shard_model else []
    train_main(
        load_datamodule(recipe), None, [*FLAGS.split(), *place, *size], build=load_build(recipe)
    )


def start(options: Options, exp_dir: Path) -> list[BaseProcess]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks: list[BaseProcess] = [
        CONTEXT.Process(target=run_rank, args=(options, exp_dir, rank, port))
        for rank in range(options.nodes * RANKS_PER_NODE)
    ]
    for rank in ranks:
        rank.start()
    return ranks


def wait(ranks: list[BaseProcess], exp_dir: Path, *, must_succeed: bool) -> None:
    for number, rank in enumerate(ranks):
        rank.join(RUN_SECONDS)
        if rank.exitcode is None or (must_succeed and rank.exitcode):
            outcome = "hung" if rank.exitcode is None else "failed"
            for other in ranks:
                other.kill()
            log = exp_dir.with_suffix(f".rank-{number}").read_text()
            raise UserError(f"rank {number} {outcome}. It said:\n{log[-2000:]}")


def final_tensors(options: Options, exp_dir: Path) -> list[torch.Tensor]:
    state = load_checkpoint(exp_dir / f"checkpoint-{options.steps}.pt")
    moments = [t for entry in state["optimizer"]["state"].values() for t in entry.values()]
    return [*state["model"].values(), *moments]


def kill_once(
    options: Options, exp_dir: Path, victims: tuple[int, ...], delay: float
) -> str | None:
    """Return what the run was doing when it was killed, or None if it had already finished."""
    ranks = start(options, exp_dir)
    time.sleep(delay)
    for victim in victims:
        ranks[victim].kill()
    wait(ranks, exp_dir, must_succeed=False)
    if (exp_dir / f"checkpoint-{options.steps}.pt").exists():
        return None
    if list(exp_dir.glob(".*.pt.*.tmp")):
        return "writing a checkpoint"
    return "training" if list(exp_dir.glob("*.pt")) else "starting"


def main() -> int:
    options = parse_flags([Options], __doc__)[Options]
    CONTEXT.set_forkserver_preload(
        ["torch._dynamo", "nunatak.training.sharding", "nunatak.recipe.train"]
    )
    choose, moments, identical = random.Random(options.seed), Counter[str](), 0
    everyone = range(options.nodes * RANKS_PER_NODE)
    targets: list[tuple[int, ...]] = [(rank,) for rank in everyone]
    targets += [tuple(everyone[n : n + RANKS_PER_NODE]) for n in everyone[::RANKS_PER_NODE]]
    with tempfile.TemporaryDirectory() as folder:
        reference = Path(folder) / "unbroken"
        ranks, started = start(options, reference), time.monotonic()
        wait(ranks, reference, must_succeed=True)
        seconds, wanted = time.monotonic() - started, final_tensors(options, reference)
    while moments.total() < options.kills:
        with tempfile.TemporaryDirectory() as folder:
            exp_dir, victims = Path(folder) / "exp", choose.choice(targets)
            delay = choose.uniform(0, seconds)
            moment = kill_once(options, exp_dir, victims, delay)
            if moment is None:  # The kill came too late to test anything, so it does not count.
                continue
            wait(start(options, exp_dir), exp_dir, must_succeed=True)
            is_same = all(map(torch.equal, final_tensors(options, exp_dir), wanted))
        moments[moment] += 1
        identical += is_same
        verdict = "identical" if is_same else "DIFFERENT"
        print(
            f"{moments.total()}: ranks {victims} at {delay:.2f} s, {moment}: {verdict}", flush=True
        )
    print(f"{identical} of {options.kills} bit-identical; killed while {dict(moments)}")
    return int(identical != options.kills)


if __name__ == "__main__":
    with report_errors():
        sys.exit(main())
