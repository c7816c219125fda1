"""Optimisers, schedules, kinds of batches and the places that figures go to."""

import signal
import sys

import pytest
import torch

from forked import Ranks
from helpers import cuts_by_epoch, last_checkpoint, run, same_weights, train_command, train_here
from nunatak.files import read_records
from nunatak.training.optim.config import ScheduleConfig
from nunatak.training.optim.schedules import Progress, Schedule
from support import faults


def rates(steps, batches_per_step=1, **options):
    schedule = Schedule(ScheduleConfig(**options))
    places = [
        Progress(step=n, epochs=0, share=(n - 0.5) / steps, epoch=1) for n in range(1, steps + 1)
    ]
    return [schedule.factor(place) * schedule.scale(200, batches_per_step) for place in places]


def test_noam_is_the_formula_of_vaswani_et_al():
    wanted = [20 * min(step**-0.5, step * 400**-1.5) for step in range(1, 1001)]
    assert rates(1000, schedule="noam", warmup_steps=400) == pytest.approx(wanted)


def test_one_cycle_follows_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    peer, wanted = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=2000), []
    for _ in range(2000):
        wanted += peer.get_last_lr()
        optimizer.step(), peer.step()
    assert rates(2000, schedule="onecycle") == pytest.approx(wanted, abs=3e-3)


def test_short_run_still_reaches_its_peak():
    short = rates(20, warmup_steps=10_000)
    assert max(short) > 0.85 and short[-1] < 0.02


@pytest.mark.parametrize(
    ("options", "peak"),
    [
        ({}, 1),
        ({"lr_scaling": "linear"}, 16),
        ({"lr_scaling": "sqrt"}, 4),
        ({"lr_scaling": "linear", "base_batch_size": 1600}, 2),
    ],
)
def test_rate_scales_with_the_global_batch(options, peak):
    assert max(rates(9, 16, schedule="noam", warmup_steps=1, **options)) == pytest.approx(peak)


def test_plateau_cuts_the_rate_after_its_patience():
    schedule = Schedule(ScheduleConfig(schedule="plateau", plateau_patience=1))
    seen = []
    for is_best in (True, False, True, False, False, False, False):
        schedule.after_validation(is_best=is_best)
        seen.append(schedule.factor(Progress(step=5000, epochs=1, share=0.5, epoch=2)))
    assert seen == [1, 1, 1, 1, 0.5, 0.5, 0.25]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--optimizer", "sgd", "--schedule", "onecycle", "--batch-size", 4, "--lr-scaling", "sqrt"],
        ["--optimizer", "adam", "--sampler", "dynamic-bucketing", "--schedule", "plateau"],
    ],
    ids=["sgd-by-count", "adam-by-lhotse"],
)
def test_options_work_on_two_ranks_and_resume_exactly(work, flags):
    if "plateau" in flags:  # a rate that overshoots, so that the schedule acts before the kill
        flags = [*flags, "--lr", 0.3, "--plateau-patience", 0, "--valid-interval", 1]
    flags = [*flags, "--num-epochs", 3, "--save-every-n", 3, "--log-interval", 1]
    Ranks(work, *flags, "--exp-dir", work / "whole").succeed()
    dying = dict.fromkeys((0, 1), faults.signal_at_step(11, signal.SIGKILL))
    assert Ranks(work, *flags, faults=dying).wait() == [-9, -9]
    assert ("plateau" in flags) == (last_checkpoint(work / "exp")["schedule"]["reductions"] > 0)
    Ranks(work, *flags).succeed()
    assert same_weights(work / "exp", work / "whole")
    epochs = cuts_by_epoch(work / "exp")
    assert all(len(ids) == len(set(ids)) == 41 for ids in epochs.values())
    assert epochs[1] != epochs[2]
    metrics = read_records(work / "exp/metrics.jsonl")
    losses = [line["loss"] for line in metrics]
    # The rate that overshoots doubles the loss first, and three epochs only recover from that.
    assert losses[-1] < (0.7 * max(losses) if "plateau" in flags else losses[0])
    if "--batch-size" in flags:
        sizes = [len(line["ids"]) for line in read_records(work / "exp/cuts-rank-0.jsonl")]
        assert max(sizes) == sorted(sizes)[len(sizes) // 2] == 4
        assert max(line["lr"] for line in metrics) == pytest.approx(0.003 * 2**0.5, rel=0.03)


def test_optimisers_differ_and_cannot_be_swapped_on_resume(work):
    for name in ("adamw", "adam", "sgd"):
        assert (
            train_here(work, "--max-steps", 2, "--optimizer", name, "--exp-dir", work / name) == 0
        )
    assert not same_weights(work / "adamw", work / "adam")
    assert not same_weights(work / "adamw", work / "sgd")
    assert "--optimizer adamw (was sgd)" in train_here(work, "--exp-dir", work / "sgd")


def test_saving_and_validating_every_n_epochs(work):
    flags = ["--num-epochs", 5, "--save-every-n-epochs", 2, "--valid-every-n-epochs", 3]
    assert train_here(work, *flags, "--max-duration", 50) == 0
    assert sorted(path.name for path in work.glob("exp/epoch-*")) == ["epoch-2.pt", "epoch-4.pt"]
    metrics = read_records(work / "exp/metrics.jsonl")
    assert [line["epoch"] for line in metrics if "valid_wer" in line] == [3, 5]
    assert last_checkpoint(work / "exp")["epoch"] == 5
    assert " -> " in (work / "exp/log/log-train-rank-0.txt").read_text()  # sample transcripts


@pytest.mark.parametrize(
    "flags",
    [
        ["--batch-size", 4, "--max-duration", 9],
        ["--plateau-factor", 0.1],
        ["--base-batch-size", 9],
        ["--lr-factor", 1, "--lr", 0.1],
    ],
)
def test_flag_without_effect_is_refused(work, flags):
    assert "has no effect" in train_here(work, *flags)


def test_weights_and_biases_offline(work, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    offline |= dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), tmp_path)
    run(*train_command(work, "--max-steps", 2, "--wandb", "true"), env=offline)
    (log,) = work.glob("exp/wandb/offline-run-*/*.wandb")
    assert (work / "exp/wandb/run-id.txt").read_text() in log.name
    loss = read_records(work / "exp/metrics.jsonl")[-1]["loss"]
    for wanted in ("train/loss", str(loss)[:8], "valid/wer", "valid/samples", "attention_dim"):
        assert wanted.encode() in log.read_bytes()


def test_missing_wandb_says_what_to_install(work, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in train_here(work, "--wandb", "true")
