"""A diverged run is rescued by the command that its error advises."""

import math
import random
import re

import pytest
import torch

from helpers import RECIPE, last_checkpoint, same_weights, train_here
from nunatak.data.workdir import WorkDir
from nunatak.files import read_records
from nunatak.recipe.pipeline.run_flags import RecipeScripts, group_flags
from nunatak.recipe.pipeline.training_flags import TrainingFlags
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.training.checkpointing.divergence import Health
from nunatak.training.checkpointing.history import has_diverged

ZIPFORMER = ["--encoder", "zipformer", "--downsampling-factor", 1, "--encoder-dim", 16]
ZIPFORMER += ["--encoder-unmasked-dim", 8, "--num-heads", 2]
QUICK = ["--max-duration", 5, "--valid-every-n-epochs", 0, "--max-bad-steps", 6]


def advised(error):
    return re.search(r"same command with (--[\w-]+) (\S+)", error).groups()


def run_sh_flags(work, *words):
    """What run.sh gives train.py for these words after `--`."""
    training = TrainingFlags(
        WorkDir(work), RecipeScripts(RECIPE), group_flags([*map(str, words)]), clears=False
    )
    training.save()
    return training.words()


def test_a_run_that_diverges_at_once_starts_afresh_with_its_remembered_flags(work):
    flags = [*ZIPFORMER, *QUICK[:4], "--max-bad-steps", 2, "--max-steps", 12, "--save-every-n", 2]
    error = train_here(work, *run_sh_flags(work, *flags, "--lr", 30))
    assert "non-finite" in error and "start afresh" in error and has_diverged(work / "exp")
    assert list(work.glob("exp/superseded-1/*.pt"))
    assert train_here(work, *run_sh_flags(work, *advised(error))) == 0
    assert train_here(work, *flags, *advised(error), "--exp-dir", work / "unharmed") == 0
    assert same_weights(work / "exp", work / "unharmed") and not has_diverged(work / "exp")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saving", "sound"),
    [(["--save-every-n", 1], "checkpoint-2.pt"), (["--batch-size", 41], "epoch-2.pt")],
)
def test_the_checkpoint_from_before_the_divergence_is_never_pruned(work, saving, sound):
    flags = [*QUICK[2:], "--keep-optimizer-gb", 0, "--keep-last-k", 1, "--keep-last-epochs", 1]
    flags += [*saving, "--num-buckets", 1]
    assert train_here(work, *flags, "--max-steps", 2) == 0
    if sound.startswith("epoch"):  # This leaves what a kill after that epoch would.
        (work / "exp/checkpoint-2.pt").unlink()
        state = load_checkpoint(work / "exp" / sound)
        torch.save(state | {"saved_as": [sound]}, work / "exp" / sound)
        for path in work.glob("exp/best-*"):
            path.unlink()
    error = train_here(work, *flags, "--max-steps", 30, "--lr", 1e30)
    assert f"go on from {work / 'exp'}" in error and "at step 2." in error
    assert "optimizer" in load_checkpoint(work / "exp" / sound)
    assert train_here(work, *flags, "--max-steps", 4, *advised(error)) == 0
    metrics = read_records(work / "exp/metrics.jsonl")
    assert metrics[-1]["step"] == 4 and not any(record["skipped_steps"] for record in metrics)
    assert "1e+30" not in (work / "exp/history.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("has_health", [True, False], ids=["this release", "format 2"])
def test_a_lower_rate_also_rescues_a_run_that_was_killed_as_it_diverged(work, has_health):
    flags = [*QUICK, "--save-every-n", 2, "--log-interval", 1]
    assert train_here(work, *flags, "--max-steps", 2) == 0
    train_here(work, *flags, "--max-steps", 30, "--lr", 1e30)
    for path in work.glob("exp/superseded-1/*.pt"):
        path.rename(work / "exp" / path.name)
    for path in () if has_health else work.glob("exp/*.pt"):
        state = load_checkpoint(path)
        state["bad_streak"] = state.pop("health")["bad_streak"]
        for key in ("history", "sound_file", "newest_file"):
            del state[key]
        torch.save(state, path)
    assert last_checkpoint(work / "exp")["step"] > 4
    assert train_here(work, *flags, "--max-steps", 10, "--lr", 0.001) == 0
    assert last_checkpoint(work / "exp")["history"][-1]["step"] == 2


def test_a_run_that_ends_on_an_exploded_but_finite_loss_fails(work):
    flags = [*QUICK, "--optimizer", "adamw", "--save-every-n", 2, "--max-steps"]
    assert train_here(work, *flags, 4) == 0
    error = train_here(work, *flags, 20, "--lr", 3)
    assert "the loss has risen from" in error and has_diverged(work / "exp")
    assert train_here(work, *flags, 20, *advised(error)) == 0


@pytest.mark.parametrize(
    ("easy_steps", "loss", "expected"), [(1, 2, False), (1, 50, True), (30, 2, True)]
)
def test_an_easy_first_batch_makes_no_ordinary_loss_an_explosion(easy_steps, loss, expected):
    health = Health()
    for step in range(1, 101):
        health.add(step, 0.02 if step <= easy_steps else loss)
    assert health.has_exploded(100) == expected


def test_one_bad_batch_at_the_end_is_no_explosion():
    health = Health()
    for step in range(1, 130):
        health.add(step, 20.0 if step == 100 else 0.05)
        assert not health.has_exploded(step)
        assert health.is_diverging == (100 <= step < 108)


@pytest.mark.parametrize("seed", range(20))
def test_the_sound_step_lies_just_before_the_loss_takes_off(seed):
    rng, health = random.Random(seed), Health()
    turn, floor = rng.randrange(200, 900), rng.choice([0.01, 1, -3])
    for step in range(1, turn):
        loss = floor + abs(floor) * rng.uniform(-0.3, 0.3) + 10 * math.exp(-step / 30)
        health.add(step, None if step == 50 else loss)
    assert health.sound_step == turn - 2 and not health.is_diverging
    health.add(turn, 100.0)
    for step in range(turn + 1, turn + 300):
        health.add(step, rng.choice([floor, 100.0, 1e6, None]))
    assert health.sound_step == turn - 2 and health.is_diverging
