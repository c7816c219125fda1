"""The trial of the fast paths on a shipped model and a synthetic batch, for `doctor --speed`."""

import functools
from collections.abc import Iterator
from contextlib import closing

import torch

from nunatak.files import cache_folder
from nunatak.recipe.synthetic_step import random_batch, settings_of, untrained_task
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.group import Group
from nunatak.training.speed.choice import all_paths, is_slower, obstacle, toolchain_fault
from nunatak.training.speed.paths import title
from nunatak.training.speed.trial import Trial
from nunatak.training.speed.trial_process import TrialProcess
from nunatak.training.speed.verdicts import describe_setup

VOCABULARY = 4300  # about the number of characters in AISHELL-1
CUT_SECONDS = 5
# Device type -> config name, and batch size in seconds of audio.
SIZES = {"cuda": ("large", 200), "cpu": ("tiny", 20)}


def _make_trial(config: str, batch_seconds: int, group: Group) -> Trial:
    torch.manual_seed(0)
    task = untrained_task(settings_of(config), VOCABULARY)
    batch = random_batch(task, batch_seconds // CUT_SECONDS, CUT_SECONDS)
    return Trial(task, batch, group, precision=PrecisionConfig(), compile_cache=None)


def describe_speed(group: Group) -> Iterator[tuple[str, str]]:
    """Yield the name of each path and its verdict, as the trial reaches them. None is cached."""
    device = group.device
    config, batch_seconds = SIZES[device.type]
    with torch.device("meta"):
        task = untrained_task(settings_of(config), VOCABULARY)
    number_format = PrecisionConfig().for_training(device).format_on(device)
    yield "trial on", describe_setup(device)
    yield (
        "trial of",
        f"--config {config} in {number_format}, {VOCABULARY} tokens, {batch_seconds} s of "
        "synthetic features; forward and backward pass, each path on top of those kept above it",
    )
    make_trial = functools.partial(_make_trial, config, batch_seconds)
    with closing(TrialProcess(make_trial, group, cache_folder("log-trial.txt"))) as trial:
        plain = trial.judge(())
        if plain.fault:
            yield "plain step", f"FAILED: {plain.fault}"
            return
        yield "plain step", f"{plain.speed:,.0f} s of audio a second"
        kept: tuple[str, ...] = ()
        for path in all_paths(task):
            name = title(path).removeprefix("the ")
            if reason := obstacle(path, task, device) or toolchain_fault(path, task, device):
                yield name, f"not tried: {reason}"
                continue
            verdict = trial.judge((*kept, path))
            figures = f"{verdict.speed:,.0f} s of audio a second, a gain of {verdict.gain:.2f}"
            if verdict.fault:
                yield name, f"FAILED: {verdict.fault}"
            elif is_slower(path, verdict, task):
                yield name, f"agrees, but is slower and left off: {figures}"
            else:
                kept = (*kept, path)
                yield name, f"agrees, and is kept: {figures}"
