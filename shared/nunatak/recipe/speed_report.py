"""The trial of the fast paths on a shipped model and a synthetic batch, for `doctor --speed`."""

import functools
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch

from nunatak.audio.fbank import FeatureConfig
from nunatak.batching.batch import Example, collate
from nunatak.batching.plan import Shape
from nunatak.config import Settings
from nunatak.config_files import SHARED_CONFIGS, find_config, read_config
from nunatak.files import cache_folder
from nunatak.models.config import ConformerConfig, HeadsConfig
from nunatak.models.encoders.conformer import Conformer
from nunatak.precision import PrecisionConfig
from nunatak.ranks.group import Group
from nunatak.recipe.asr_flags import TRAIN_GROUPS
from nunatak.tasks.asr import AsrTask
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, CharTokenizer
from nunatak.training.speed.choice import all_paths, is_slower, obstacle
from nunatak.training.speed.paths import title
from nunatak.training.speed.trial import Trial
from nunatak.training.speed.trial_process import TrialProcess
from nunatak.training.speed.verdicts import describe_setup

VOCABULARY = 4300  # AISHELL-1 has about so many characters.
CUT_SECONDS, TOKENS_PER_SECOND = 5, 3
# For each kind of device, this gives a config's name and the seconds of audio in the batch.
SIZES = {"cuda": ("large", 200), "cpu": ("tiny", 20)}


def _make_task(config: str) -> AsrTask:
    layers = read_config(find_config(config), TRAIN_GROUPS, SHARED_CONFIGS)
    settings, features = Settings(TRAIN_GROUPS, *layers.values()), FeatureConfig(16000)
    characters = [chr(ord("一") + number) for number in range(VOCABULARY - len(SPECIAL_SYMBOLS))]
    return AsrTask(
        Conformer(settings[ConformerConfig], features.num_mel_bins),
        tokenizers=[CharTokenizer([*SPECIAL_SYMBOLS, *characters])],
        features=features,
        heads=settings[HeadsConfig],
    )


def _make_trial(config: str, batch_seconds: int, group: Group) -> Trial:
    torch.manual_seed(0)
    task, rng = _make_task(config), np.random.default_rng(0)
    rate, bins = task.features.frames_per_second, task.features.num_mel_bins
    shape = Shape(batch_seconds // CUT_SECONDS, round(CUT_SECONDS * rate))
    examples = [
        Example(
            features=rng.normal(size=(round(seconds * rate), bins)).astype(np.float32),
            seconds=seconds,
            tokens=rng.integers(
                len(SPECIAL_SYMBOLS), VOCABULARY, round(seconds * TOKENS_PER_SECOND)
            ).tolist(),
        )
        for seconds in np.linspace(0.9 * CUT_SECONDS, CUT_SECONDS, shape.rows).tolist()
    ]
    batch = collate(examples, shape, bins)
    return Trial(task, batch, group, precision=PrecisionConfig(), compile_cache=None)


def describe_speed(group: Group) -> Iterator[tuple[str, str]]:
    """Yield the name of each path and its verdict, as the trial reaches them. None is cached."""
    config, batch_seconds = SIZES[group.device.type]
    with torch.device("meta"):
        task = _make_task(config)
    number_format = "bf16" if PrecisionConfig().uses_bf16(group.device) else "fp32"
    yield "trial on", describe_setup(group.device)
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
            if reason := obstacle(path, task, group.device):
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
