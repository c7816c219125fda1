"""When a rank cannot go on, all end soon and say why."""

import re
import shutil
import signal
import socket
import time

import pytest
import torch

from forked import Ranks
from helpers import cuts_by_epoch, last_checkpoint, train_here, wait_until
from nunatak.files import read_records
from nunatak.runtime.checkpoints.file import load_checkpoint
from support import faults

LONG = ["--num-epochs", 1000]
IMPATIENT = ["--dist-timeout", 6]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
@pytest.mark.parametrize("victim", [0, 2])
def test_lost_rank_is_named(work, victim, number):
    ranks = Ranks(
        work, *LONG, *IMPATIENT, world=3, faults={victim: faults.signal_at_step(2, number)}
    )
    wait_until(lambda: (work / "exp/metrics.jsonl").exists())
    started = time.monotonic()
    for message in ranks.fail([rank for rank in range(3) if rank != victim]):
        assert re.search(rf"rank {victim} (stopped answering|or its launcher)", message)
    assert time.monotonic() - started < 6 + 30  # the promised bound


@pytest.mark.slow
@pytest.mark.parametrize("absent", [0, 2])
def test_rank_that_never_joins_is_named(work, absent):
    for message in Ranks(work, "--dist-timeout", 3, world=3, absent=[absent]).fail():
        assert f"rank {absent} did not" in message


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_blocked_reader_is_named(work, workers):
    blocked = {1: faults.slow_reader(3600, 3)}
    for message in Ranks(work, *LONG, *IMPATIENT, "--num-workers", workers, faults=blocked).fail():
        assert "rank 1 made no progress for 6 s while loading data" in message


@pytest.mark.slow
def test_slow_rank_is_named_and_the_epoch_runs_whole(work):
    flags = ["--num-epochs", 1, "--log-interval", 100]
    output = Ranks(work, *flags, faults={1: faults.slow_reader(0.5)}).succeed()
    assert re.search(r"rank 1 is slow: its data wait is \d+%", output)
    assert len(cuts_by_epoch(work / "exp")[1]) == 41
    assert read_records(work / "exp/metrics.jsonl")[-1]["data_wait_rank"] == 1


def test_fault_in_the_program_keeps_its_traceback(work):
    ranks = Ranks(work, faults={1: faults.bug_at_step(2)})
    assert ranks.wait() == [1, 1]
    assert "rank 1 failed: division by zero" in ranks.output(0)
    assert "Traceback" in ranks.output(1) and "Traceback" not in ranks.output(0)


@pytest.mark.parametrize("kind", ["loss", "gradient"])
def test_non_finite_step_is_skipped_on_all_ranks(work, kind):
    flags = ["--max-steps", 3, "--save-every-n", 1]
    output = Ranks(work, *flags, faults={1: faults.bad_loss([2], kind)}).succeed()
    first, second, third = (load_checkpoint(work / f"exp/checkpoint-{n}.pt") for n in (1, 2, 3))
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)
    torch.testing.assert_close(first["optimizer"]["state"], second["optimizer"]["state"])
    assert not torch.equal(second["model"]["output.weight"], third["model"]["output.weight"])
    warning = next(line for line in output.splitlines() if "Step 2 had a non-finite" in line)
    assert all(name in warning for name in read_records(work / "exp/cuts-rank-1.jsonl")[1]["ids"])


@pytest.mark.slow
@pytest.mark.parametrize("length", [["--max-steps", 40], ["--max-steps", 6]])
def test_lasting_non_finite_loss_stops_the_run(work, length):
    ranks = Ranks(work, *length, "--save-every-n", 1, faults={0: faults.bad_loss(range(2, 99))})
    assert all("non-finite" in message for message in ranks.fail())
    for path in (work / "exp").glob("*.pt"):
        assert all(tensor.isfinite().all() for tensor in load_checkpoint(path)["model"].values())


def test_steps_that_keep_being_skipped_stop_the_run(work):
    every_other = {0: faults.bad_loss(range(2, 99, 2))}
    [message] = Ranks(work, *LONG, "--max-bad-steps", 2, world=1, faults=every_other).fail()
    assert "over 20% of the recent steps had a non-finite" in message


def test_learning_rate_that_ruins_the_weights_stops_the_run(work):
    assert "non-finite" in train_here(work, "--lr", 1e30, "--max-steps", 30)


@pytest.mark.slow
def test_memory_probe_gives_a_max_duration_that_fits(work):
    small = {1: faults.small_memory(700)}
    message = Ranks(work, faults=small).fail()[0]
    assert not (work / "exp/cuts-rank-0.jsonl").exists()
    advice = re.search(r"rank 1: out of memory.*--max-duration (\d+) fits", message)[1]
    assert 4 <= int(advice) <= 7
    Ranks(work, "--max-duration", advice, "--num-epochs", 1, faults=small).succeed()


def test_later_lack_of_memory_names_the_batch_and_stops_all(work):
    for message in Ranks(work, faults={1: faults.small_memory(100, 2)}).fail():
        assert re.search(r"rank 1: out of memory at step 2, on \d+ cuts \(\d+-1-", message)


@pytest.mark.slow
def test_unreadable_audio_is_named_and_skipped_up_to_a_share(work, corpus, tmp_path):
    from helpers import RECIPE, run

    copy = shutil.copytree(corpus, tmp_path / "corpus")
    run(RECIPE / "prepare.sh", "--work-dir", work, "--corpus-dir", copy, "--stop-stage", 1)
    files = sorted(copy.glob("train*/*/*/*.flac"))
    flags = ["--on-the-fly-feats", "true", "--num-epochs", 2]
    ranks = Ranks(work, *flags, faults={0: faults.files_vanish(1, files[:1])})
    ranks.succeed()
    assert str(files[0]) in ranks.output(0) + ranks.output(1)
    assert set(cuts_by_epoch(work / "exp")[2]) == {path.stem for path in files[1:]}

    ranks = Ranks(work, *flags, "--num-epochs", 3, faults={0: faults.files_vanish(1, files[:20])})
    assert all("--max-unreadable-share 0.05" in m and ".flac" in m for m in ranks.fail())


def test_unreadable_features_are_named(work):
    archive = next(work.glob("data/fbank/*train*/*.lca"))
    archive.write_bytes(archive.read_bytes()[:-100])
    output = Ranks(work, "--num-epochs", 1, world=1).succeed()
    assert str(archive) in output and len(cuts_by_epoch(work / "exp")[1]) == 40


def test_second_run_in_the_same_folder_is_refused(work):
    first = Ranks(work, *LONG, world=1)
    wait_until(lambda: (work / "exp/metrics.jsonl").exists())
    first.signal(0, signal.SIGSTOP)
    assert "in use by another run" in train_here(work, *LONG)
    first.signal(0, signal.SIGTERM)
    first.signal(0, signal.SIGCONT)
    assert first.wait() == [75] and last_checkpoint(work / "exp")["step"] >= 1


def test_busy_port_of_a_multi_node_run_is_refused(work):
    with socket.create_server(("", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in Ranks(work, port=port, absent=[1]).fail()[0]


@pytest.mark.parametrize("what", ["--lr", "the tokenizer", "the training data"])
def test_rank_that_differs_is_named(work, tmp_path, what):
    from nunatak.data.cuts import read_manifest
    from nunatak.prepare.records import write_manifest
    from nunatak.text.tokenizer.characters import CharTokenizer

    CharTokenizer.train(["THE QUICK BROWN FOX JUMPS OVER A LAZY DOG"]).save(tmp_path / "lang")
    fbank = shutil.copytree(work / "data/fbank", tmp_path / "fbank")
    manifest = fbank / "librispeech_cuts_train-clean-5.jsonl.gz"
    write_manifest(manifest, list(read_manifest(manifest))[1:])
    flags = {
        "--lr": ["--lr", 0.5],
        "the tokenizer": ["--lang-dir", tmp_path / "lang"],
        "the training data": ["--manifest-dir", fbank],
    }
    for message in Ranks(work, world=3, extra={1: flags[what]}).fail():
        assert f"rank 1 differs in {what}" in message
    assert not list(work.glob("exp/*.pt"))
