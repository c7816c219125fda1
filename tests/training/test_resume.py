"""A run that is stopped in any way ends as an unbroken one does."""

import shutil
import signal

import pytest
import torch

from forked import Ranks
from helpers import cuts_by_epoch, last_checkpoint, same_weights, train_here
from nunatak.errors import EXIT_UNFINISHED
from nunatak.files import read_records
from nunatak.runtime.checkpoints.file import load_checkpoint
from support import faults

FLAGS = ["--num-epochs", 3, "--save-every-n", 2, "--keep-last-k", 2, "--att-rate", 0.3]
WORKERS = ["--num-workers", 2]


@pytest.fixture(scope="session")
def unbroken(build_once, prepared):
    def of(world):
        def build(folder):
            Ranks(shutil.copytree(prepared, folder), *FLAGS, world=world).succeed()

        return build_once(f"unbroken-{world}", build) / "exp"

    return of


def assert_as_unbroken(exp, reference):
    assert same_weights(exp, reference)
    assert cuts_by_epoch(exp) == cuts_by_epoch(reference)
    assert {p.name for p in exp.glob("epoch*")} == {p.name for p in reference.glob("epoch*")}
    steps = [record["step"] for record in read_records(exp / "metrics.jsonl")]
    assert steps == sorted(set(steps))
    best, wanted = (load_checkpoint(e / "best-valid-loss.pt") for e in (exp, reference))
    assert best["step"] == wanted["step"]
    assert not list(exp.glob(".*.tmp"))


@pytest.mark.parametrize(
    "world", [pytest.param(1, marks=pytest.mark.slow), 2, pytest.param(3, marks=pytest.mark.slow)]
)
def test_kill_twice_and_resume_bit_for_bit(work, unbroken, world):
    for step in (4, 3):
        dying = {rank: faults.signal_at_step(step, signal.SIGKILL) for rank in range(world)}
        assert set(Ranks(work, *FLAGS, *WORKERS, world=world, faults=dying).wait()) == {-9}
    assert "Resuming from" in Ranks(work, *FLAGS, *WORKERS, world=world).succeed()
    assert_as_unbroken(work / "exp", unbroken(world))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "moment"),
    [("checkpoint-4.pt", "writing"), ("epoch-2.pt", "writing"), ("best-valid-loss.pt", "renamed")],
)
def test_kill_while_saving(work, unbroken, name, moment):
    ranks = Ranks(work, *FLAGS, faults={0: faults.killed_while_saving(name, moment)})
    assert ranks.wait([0]) == [-9]
    for path in (work / "exp").glob("*.pt"):
        load_checkpoint(path)
    Ranks(work, *FLAGS).succeed()
    assert_as_unbroken(work / "exp", unbroken(2))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_to_one_rank_saves_on_all(work, unbroken, number):
    ranks = Ranks(work, *FLAGS, *WORKERS, faults={1: faults.signal_at_step(2, number)})
    assert ranks.wait() == [EXIT_UNFINISHED] * 2
    assert last_checkpoint(work / "exp")["step"] == 3
    for rank in (0, 1):
        assert read_records(work / f"exp/cuts-rank-{rank}.jsonl")[-1]["step"] == 3
    Ranks(work, *FLAGS).succeed()
    assert_as_unbroken(work / "exp", unbroken(2))


@pytest.mark.slow
def test_resume_at_an_epochs_last_batch_reads_nothing_twice(work, unbroken):
    last_step = load_checkpoint(unbroken(1) / "epoch-1.pt")["step"]
    for steps in (last_step - 2, 1):  # a signal in one step stops after the next
        stop = {0: faults.signal_at_step(steps, signal.SIGTERM)}
        assert Ranks(work, *FLAGS, *WORKERS, world=1, faults=stop).wait() == [EXIT_UNFINISHED]
    Ranks(work, *FLAGS, world=1, faults={0: faults.log_audio_reads(work / "reads")}).succeed()
    assert_as_unbroken(work / "exp", unbroken(1))
    epochs = [line.split()[0] for line in (work / "reads").read_text().splitlines()]
    # The second signal came before the epoch's validation, so that run took no further step.
    trained_here = last_checkpoint(work / "exp")["step"] - last_step
    assert len(epochs) - epochs.count("0") == trained_here  # epoch 0 is validation


def test_other_world_size_workers_and_batch_size_use_each_cut_once(work):
    stop = faults.signal_at_step(1, signal.SIGTERM)
    flags = ["--num-epochs", 2, "--max-duration", 4]
    assert set(Ranks(work, *flags, world=3, faults={2: stop}).wait()) == {EXIT_UNFINISHED}
    ranks = Ranks(work, *flags, *WORKERS, "--max-duration", 7, faults={0: stop})
    assert set(ranks.wait()) == {EXIT_UNFINISHED}
    assert "--max-duration 7.0 (was 4.0)" in ranks.output(0)
    assert last_checkpoint(work / "exp")["data"]["epoch"] == 1
    assert train_here(work, *flags, "--accum-grad", 2) == 0
    epochs = cuts_by_epoch(work / "exp")
    assert len(epochs[1]) == len(set(epochs[1])) == 41
    assert sorted(epochs[1]) == sorted(epochs[2])


@pytest.mark.slow
def test_checkpoint_reaches_a_node_with_its_own_disk(work, unbroken, tmp_path):
    other = shutil.copytree(work, tmp_path / "other")
    own_disk = {1: ["--work-dir", other]}
    stop = {0: faults.signal_at_step(3, signal.SIGTERM)}
    assert Ranks(work, *FLAGS, extra=own_disk, faults=stop).wait() == [EXIT_UNFINISHED] * 2
    Ranks(work, *FLAGS, extra=own_disk).succeed()
    assert same_weights(work / "exp", unbroken(2))
    assert {p.name for p in (other / "exp").glob("[!.]*")} == {"log", "cuts-rank-1.jsonl"}


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["cut short", "one byte", "empty"])
def test_damaged_newest_checkpoint_is_passed_over(work, unbroken, damage):
    Ranks(work, *FLAGS, world=1, faults={0: faults.signal_at_step(5, signal.SIGKILL)}).wait()
    newest = work / "exp/checkpoint-4.pt"
    data = bytearray(newest.read_bytes())
    weight = load_checkpoint(newest)["model"]["output.weight"].numpy().tobytes()
    data[data.index(weight) + 5] ^= 1
    newest.write_bytes({"cut short": data[:-999], "one byte": data, "empty": b""}[damage])
    output = Ranks(work, *FLAGS, world=1).succeed()
    assert "warning: " in output and "checkpoint-4.pt: damaged" in output
    assert "checkpoint-2.pt, at step 2" in output
    assert_as_unbroken(work / "exp", unbroken(1))


def test_only_damaged_checkpoints_are_no_reason_to_start_afresh(work):
    (work / "exp").mkdir()
    (work / "exp/epoch-1.pt").write_text("junk")
    assert "no whole checkpoint" in train_here(work)
    assert (work / "exp/epoch-1.pt").read_text() == "junk"


@pytest.mark.slow
def test_full_disk_keeps_the_last_good_checkpoint(work, unbroken):
    ranks = Ranks(work, *FLAGS, faults={0: faults.disk_fills(3)})
    assert all("could not be saved" in message for message in ranks.fail())
    assert "warning: " in ranks.output(0) and "No space left" in ranks.output(0)
    assert [path.name for path in (work / "exp").glob("*.pt")] == ["checkpoint-2.pt"]
    Ranks(work, *FLAGS).succeed()
    assert_as_unbroken(work / "exp", unbroken(2))


def snapshot(exp):
    return {path: path.read_bytes() for path in exp.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--attention-dim", 32, "--max-steps", 9], "--attention-dim 32 (was 16)"),
        (["--lr", 1], "--lr"),
    ],
)
def test_changed_run_is_refused_and_nothing_is_overwritten(work, flags, named):
    assert train_here(work, "--max-steps", 3) == 0
    before = snapshot(work / "exp")
    assert named in train_here(work, "--max-steps", 3, *flags)
    assert snapshot(work / "exp") == before
    assert train_here(work, "--max-steps", 3, *flags, "--if-changed", "restart") == 0
    old = (work / "exp.old-1/checkpoint-3.pt").read_bytes()
    assert old == before[work / "exp/checkpoint-3.pt"]


def test_finished_run_is_left_alone_or_made_longer(work):
    assert train_here(work, "--max-steps", 3) == 0
    before = (work / "exp/checkpoint-3.pt").stat().st_mtime_ns
    assert train_here(work, "--max-steps", 3, "--num-workers", 1) == 0
    assert (work / "exp/checkpoint-3.pt").stat().st_mtime_ns == before
    assert train_here(work, "--max-steps", 5) == 0
    assert [r["step"] for r in read_records(work / "exp/cuts-rank-0.jsonl")] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_start_epoch_goes_back_and_keeps_what_came_after(work, unbroken):
    shutil.copytree(unbroken(1), work / "exp")
    assert "epochs count from 1" in train_here(work, *FLAGS, "--start-epoch", 0)
    assert "epoch-8.pt" in train_here(work, *FLAGS, "--start-epoch", 9)
    assert train_here(work, *FLAGS, "--start-epoch", 2) == 0
    assert_as_unbroken(work / "exp", unbroken(1))
    kept, redone = (load_checkpoint(work / f"exp/{f}epoch-3.pt") for f in ("superseded-1/", ""))
    assert torch.equal(kept["model"]["output.weight"], redone["model"]["output.weight"])
    assert train_here(work, *FLAGS, "--start-epoch", 2) == 0  # the same command goes back once
    assert not (work / "exp/superseded-2").exists()
