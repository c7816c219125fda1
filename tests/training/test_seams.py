"""What a recipe may hand to the loop: any optimiser, several sources, hooks and ramps."""

import copy
import shutil
import signal
from collections import Counter

import pytest
import torch

import nunatak
from forked import Ranks
from helpers import (
    RECIPE,
    cuts_by_epoch,
    last_checkpoint,
    run,
    same_weights,
    train_here,
    write_librispeech,
)
from nunatak.data.cuts import load_features
from nunatak.errors import EXIT_UNFINISHED
from nunatak.files import read_records
from nunatak.recipe.find import load_build
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.training.optim.updater import Updater
from support import faults
from support.fast_paths import SHAPES, make_batch, make_stepper, make_task, take_steps

TRAIN = "data/fbank/librispeech_cuts_train-clean-5.jsonl.gz"


def train_with(build, work, *flags):
    return train_here(work, *flags, build=build)


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.AdamW])
def test_a_bad_step_changes_neither_weights_nor_state_of_any_optimizer(kind):
    task, batch = make_task(), make_batch(SHAPES[0], 1)
    stepper = make_stepper(task)
    stepper.updater = Updater(kind(task.parameters(), lr=0.01))
    stepper.step([batch], [(1,)], task.counts(batch), 1)
    before = copy.deepcopy([task.state_dict(), stepper.updater.optimizer.state_dict()["state"]])
    batch.features[0, 0, 0] = torch.nan
    assert stepper.step([batch], [(2,)], task.counts(batch), 1)[-1].isnan()
    after = [task.state_dict(), stepper.updater.optimizer.state_dict()["state"]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_groups_keep_their_own_rates_and_counters_over_a_resume():
    def make(second_rate):
        groups = [{"params": [torch.zeros(1)], "lr": lr, "count": 0} for lr in (0.02, second_rate)]
        return Updater(torch.optim.SGD(groups))

    first = make(0.0001)
    first.update(0.5, skip=torch.tensor(False))
    assert [group["lr"] for group in first.optimizer.param_groups] == [0.01, 0.00005]
    first.optimizer.param_groups[0]["count"] = 7
    resumed = make(0.004)  # The user has changed this rate meanwhile.
    resumed.load_state_dict(first.state_dict())
    resumed.update(0.25, skip=torch.tensor(False))
    found = [(group["lr"], group["count"]) for group in resumed.optimizer.param_groups]
    assert found == [(0.005, 7), (0.001, 0)]


def test_a_ramp_scales_the_gradient_and_not_the_logged_loss():
    ramped, steps = make_task(), [[make_batch(SHAPES[0], 1)]]
    ramped.ramps = lambda: {"ctc": ramped.step / 1000}
    ramped.step.fill_(250)
    found, plain = (take_steps(task, steps)[0]["figures"] for task in (ramped, make_task()))
    torch.testing.assert_close(found, plain * torch.tensor([1, 0.25]))


def test_sources_in_two_folders_are_read_from_their_own_and_used_by_weight(work, tmp_path):
    other = tmp_path / "other"
    corpus = write_librispeech(tmp_path / "corpus", train=10, dev=2)
    for path in sorted(corpus.rglob("*.txt")):  # Its ids must differ from the first corpus's.
        path.write_text("".join(f"x{line}" for line in path.read_text().splitlines(True)))
    for path in sorted(corpus.rglob("*.flac")):
        path.rename(path.with_name(f"x{path.name}"))
    run(RECIPE / "prepare.sh", "--work-dir", other, "--corpus-dir", corpus, "--stop-stage", 1)
    both = nunatak.CutIndex([work / TRAIN, other / TRAIN])
    assert len(load_features(both[50], both.folder_of(50))) == both.frames[50]

    def build(run):
        usual, corpus = load_build(RECIPE)(run), nunatak.AsrCorpus(run)
        sources = [*corpus.train_sources(), nunatak.Source(nunatak.CutIndex([other / TRAIN]), 2.5)]
        data = nunatak.PlannedData(sources, None, corpus.transforms(), usual.task, run)
        schedule = nunatak.Schedule(run[nunatak.ScheduleConfig])
        return nunatak.Trainer(usual.task, data, usual.optimizer, schedule, run)

    assert train_with(build, work, "--max-unreadable-share", 0, "--save-every-n", 5) == 0
    thrice = []
    for ids in cuts_by_epoch(work / "exp").values():
        uses = Counter(ids)
        assert sorted(uses.values()) == [1] * 41 + [2] * 5 + [3] * 5
        thrice.append({name for name in uses if uses[name] == 3})
    assert thrice[0] != thrice[1]
    (work / "again").mkdir()
    shutil.copy(work / "exp/checkpoint-10.pt", work / "again")
    assert train_with(build, work, "--exp-dir", work / "again") == 0
    assert same_weights(work / "exp", work / "again")


def test_a_hook_sees_every_step_and_is_resumed(work):
    class Steps:
        def __init__(self):
            self.seen = []

        def after_step(self, task, skipped):
            self.seen.append([int(task.step), bool(skipped)])

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    def build(run):
        usual, schedule = load_build(RECIPE)(run), nunatak.Schedule(run[nunatak.ScheduleConfig])
        hooks = {"steps": Steps()}
        return nunatak.Trainer(usual.task, usual.data, usual.optimizer, schedule, run, hooks)

    for steps in (2, 3):
        assert train_with(build, work, "--max-steps", steps) == 0
    assert last_checkpoint(work / "exp")["hooks/steps"]["seen"] == [[n, False] for n in (1, 2, 3)]


@pytest.mark.slow
def test_a_stop_saves_before_it_validates_and_the_resumed_run_validates(work):
    flags = ["--max-steps", 4, "--valid-interval", 2]
    stop = {0: faults.signal_at_step(2, signal.SIGTERM)}
    assert Ranks(work, *flags, faults=stop).wait() == [EXIT_UNFINISHED] * 2
    assert last_checkpoint(work / "exp")["step"] == 2
    assert not any("valid_loss" in row for row in read_records(work / "exp/metrics.jsonl"))
    Ranks(work, *flags).succeed()
    Ranks(work, *flags, "--exp-dir", work / "unbroken").succeed()
    resumed, unbroken = (
        [
            (row["step"], row.get("valid_loss"))
            for row in read_records(work / name / "metrics.jsonl")
        ]
        for name in ("exp", "unbroken")
    )
    assert resumed == unbroken and same_weights(work / "exp", work / "unbroken")


@pytest.mark.slow
def test_disk_use_is_announced_and_old_epochs_shrink_or_go(work):
    flags = ["--num-epochs", 5, "--max-duration", 60, "--keep-optimizer-gb", 0]
    assert train_here(work, *flags, "--keep-last-epochs", 3, "--attention-dim", 128) == 0
    kept = {path.name: "optimizer" in load_checkpoint(path) for path in work.glob("exp/epoch-*")}
    assert kept == {"epoch-3.pt": False, "epoch-4.pt": False, "epoch-5.pt": True}
    log = (work / "exp/log/log-train-rank-0.txt").read_text()
    announced = float(log.split("will take about ")[1].split()[0]) * 1e9
    assert announced == pytest.approx(sum(p.stat().st_size for p in work.glob("exp/*.pt")), rel=0.1)

    flags += ["--start-epoch", 4, "--attention-dim", 128]
    assert "--start-epoch 4 --reset-optimizer true" in train_here(work, *flags)
    assert (work / "exp/epoch-5.pt").exists()
    assert train_here(work, *flags, "--reset-optimizer", "true") == 0
    change = load_checkpoint(work / "exp/epoch-5.pt")["history"][-1]
    assert change["step"] == load_checkpoint(work / "exp/epoch-3.pt")["step"]
    assert change["changes"]["optimizer state"] == ["trained", "reset"]
