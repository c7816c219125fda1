"""Deciding which fast paths a run takes, from its flags and the trial's verdicts."""

import functools
import logging
import math
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from nunatak.data.batching.train_data import TrainData
from nunatak.models import kernels
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.group import Group
from nunatak.runtime.toolchain import missing_build_tools
from nunatak.runtime.user_code import imported_files
from nunatak.tasks.base import Task
from nunatak.training.config import SpeedConfig
from nunatak.training.setup import TrainSetup
from nunatak.training.speed.compiled import code_folder, compilable_parts, count_variants
from nunatak.training.speed.paths import (
    COMPILE,
    GRAPHS,
    OVERLAP,
    FastPaths,
    PathFailed,
    option_of,
    title,
)
from nunatak.training.speed.trial import Trial, Verdict
from nunatak.training.speed.trial_process import StopRequested, TrialProcess
from nunatak.training.speed.verdicts import Verdicts, describe_setup

logger = logging.getLogger(__name__)

MAX_TRIAL_SIZE = 20_000  # cap on rows * length of the trial's batch, which must also fit in fp32
# Break-even run time per layer type: compiling one takes about 40 s, and saves about a quarter of
# each step.
RUN_SECONDS_PER_VARIANT = 150
MIN_GAIN = 0.95  # Timings are noisy, so only a clearly slower path is dropped.


def loss_kernels(task: Task) -> list[str]:
    """The task's loss kernels. CUDA graphs need them, since they avoid host syncs."""
    return sorted(getattr(task, "kernels", ()))


def all_paths(task: Task) -> list[str]:
    """The task's fast paths, in the order in which they are tried, each on top of the last.

    The model's kernels come after the graph, since launch overhead would hide their gain.
    """
    of_model = sorted(kernels.offered(task) - set(loss_kernels(task)))
    return [*loss_kernels(task), GRAPHS, OVERLAP, *of_model, COMPILE]


def obstacle(path: str, task: Task, device: torch.device, fixed_shapes: bool = True) -> str:
    """Why a path does not apply to this task and device, or ""."""
    if path == GRAPHS and not fixed_shapes:
        return "a graph needs the few batch shapes of --sampler plan"
    if path in (GRAPHS, OVERLAP) and device.type != "cuda":
        return "the device is no GPU"
    if path == GRAPHS:
        return task.why_no_graph
    if path == COMPILE and not compilable_parts(task):
        return "the model has no layers of its own in an nn.ModuleList"
    return ""


def toolchain_fault(path: str, task: Task, device: torch.device) -> str:
    """The build tools that are missing for this path's Triton code, or ""."""
    needs_triton = bool(loss_kernels(task)) if path == GRAPHS else path != OVERLAP
    return missing_build_tools() if needs_triton and device.type == "cuda" else ""


def is_slower(path: str, verdict: Verdict, task: Task) -> bool:
    """Whether a path loses time. Those that a graph needs, or that cost nothing, always stay."""
    paths = all_paths(task)
    return paths.index(path) > paths.index(OVERLAP) and verdict.gain < MIN_GAIN


def _make_trial(
    rebuild: Callable[[Group], Any] | None,
    precision: PrecisionConfig,
    speed: SpeedConfig,
    group: Group,
) -> Trial:
    """Rebuild the recipe's task and data in the trial's process."""
    if rebuild is None:
        raise RuntimeError("this trainer was not built through train_main")
    trainer = rebuild(group)
    data: TrainData = trainer.data
    data.set_max_size(min(data.max_size, MAX_TRIAL_SIZE))
    batch = next(data.steps(1)).batches[0]
    on_host = batch.replace_tensors({name: t.cpu() for name, t in batch.tensors().items()})
    return Trial(
        trainer.task, on_host, group, precision=precision, compile_cache=speed.compile_cache
    )


def _size_per_rank(setup: TrainSetup, data: TrainData) -> float:
    """Roughly how much data one rank trains on in the whole run, in the data's unit."""
    config = setup.train
    by_epochs = (config.num_epochs or math.inf) * data.total_length / setup.group.world_size
    batch_size = max(shape.size for shape in data.shapes)
    by_steps = (config.max_steps or math.inf) * config.accum_grad * batch_size
    return min(by_epochs, by_steps) / data.units.length_per_unit


def _wanted_paths(setup: TrainSetup, task: Task, fixed_shapes: bool) -> FastPaths:
    """The paths that the flags ask for, as far as they can be tried here."""
    speed, device = setup.speed, setup.group.device
    if speed.kernels and not kernels.offered(task):
        logger.warning("Training without --kernels: this model can use none of them.")
    requires_graphs = speed.cuda_graphs and not obstacle(GRAPHS, task, device, fixed_shapes)
    wanted, required, unbuilt = [], {}, {}
    for path in all_paths(task):
        option = option_of(path)
        if requires_graphs and speed.kernels is None and path in loss_kernels(task):
            option = GRAPHS
        asked = getattr(speed, option)
        if asked is False or (asked is None and device.type != "cuda"):
            continue
        if setup.is_sharded and not asked:  # The trial would need the whole model on one GPU.
            continue
        if path == GRAPHS and setup.train.activation_checkpointing:
            continue
        if reason := obstacle(path, task, device, fixed_shapes):
            level = logging.WARNING if asked else logging.INFO
            logger.log(level, "Training without %s: %s.", title(path), reason)
            continue
        if fault := toolchain_fault(path, task, device):
            if asked:
                raise PathFailed(path, fault, option)
            unbuilt[title(path)] = fault
            continue
        wanted.append(path)
        if asked:
            required[path] = option
    for fault in set(unbuilt.values()):
        logger.warning("Training without %s: %s", ", ".join(unbuilt), fault)
    return FastPaths(taken=tuple(wanted), required=required, compile_cache=speed.compile_cache)


def _passing_paths(
    wanted: FastPaths, verdicts: Verdicts, setup: TrainSetup, task: Task, data: TrainData
) -> tuple[str, ...]:
    """Those wanted paths that pass the trial, and are either required or worth their cost."""
    plain = last = verdicts.judge(())
    if plain.fault:
        untried = ", ".join(map(title, wanted.required)) or "none of the fast paths"
        logger.warning("The trial cannot run: %s. Training with %s.", plain.fault, untried)
        return tuple(wanted.required)
    kept: tuple[str, ...] = ()
    for path in wanted.taken:
        is_optional = path not in wanted.required
        run_seconds = _size_per_rank(setup, data) / last.speed
        repays = run_seconds >= RUN_SECONDS_PER_VARIANT * count_variants(task)
        if path == COMPILE and is_optional and not repays:
            logger.info("Leaving --compile off, as this run is too short to repay it.")
            continue
        if path == GRAPHS and (missing := set(loss_kernels(task)) - set(kept)):
            wanted.drop(path, f"a graph needs {title(min(missing))}")
            continue
        verdict = verdicts.judge((*kept, path), retries_fault=not is_optional)
        if verdict.fault:
            wanted.drop(path, verdict.fault)
        elif is_optional and is_slower(path, verdict, task):
            logger.info(f"Leaving {title(path)} off, as it has {verdict.gain:.2f} times the speed.")
        else:
            kept, last = (*kept, path), verdict
    if kept:
        logger.info(
            f"Training with {', '.join(map(title, kept))}. In the trial, that had "
            f"{last.speed / plain.speed:.2f} times the speed of the plain step."
        )
    return kept


def _try_paths(
    wanted: FastPaths, setup: TrainSetup, task: Task, data: TrainData
) -> tuple[str, ...]:
    group, precision = setup.group, setup.precision
    logger.info("Checking the fast paths against the plain step.")
    make_trial = functools.partial(_make_trial, setup.rebuild, precision, setup.speed)
    log = setup.exp / "log" / f"log-trial-rank-{group.rank}.txt"
    size = min(data.max_size, MAX_TRIAL_SIZE)
    key = f"{describe_setup(group.device)}, {precision.precision}, batch size {size}"
    with closing(TrialProcess(make_trial, group, log, imported_files(setup.recipe))) as trial:
        verdicts = Verdicts(trial, task, key, code_folder(wanted.compile_cache))
        try:
            return _passing_paths(wanted, verdicts, setup, task, data)
        except StopRequested:  # The run takes one plain step, and saves.
            return ()


def choose_paths(setup: TrainSetup, task: Task, data: TrainData) -> FastPaths:
    """Return the paths that this rank takes. All ranks call this, and their answers may differ.

    One rank of a node runs the trial for all that have its kind of GPU. That also fills the
    node's cache of compiled code, from which the others then load.
    """
    group, wanted = setup.group, _wanted_paths(setup, task, data.has_fixed_shapes)
    if setup.is_sharded:
        return wanted
    node = socket.gethostname(), code_folder(wanted.compile_cache)
    setups = group.gather((node, describe_setup(group.device), wanted))
    judge, taken = setups.index(setups[group.rank]), wanted.taken
    with group.apart():
        if taken and group.rank == judge:
            taken = _try_paths(wanted, setup, task, data)
    taken = group.gather(taken)[judge]
    if wanted.taken and group.rank != judge:
        chosen = ", ".join(map(title, taken)) or "no fast path"
        logger.info("Training with %s, after the trial of rank %d.", chosen, judge)
    return replace(wanted, taken=taken)
