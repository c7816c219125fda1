"""What a run finds out before its first step: memory, build tools and cuDNN's switches."""

import re
import sysconfig

import pytest
import torch

import simulated_gpu
from helpers import last_checkpoint, train_here
from nunatak.files import read_records
from nunatak.runtime.machine import describe_machine
from nunatak.tasks.asr.task import AsrTask
from nunatak.training import memory
from nunatak.training.speed import choice
from simulated_gpu.device import GPU, Card

pytestmark = pytest.mark.simulated_gpu


def log_of(exp):
    return (exp / "log/log-train-rank-0.txt").read_text()


@pytest.fixture
def no_trial(monkeypatch):
    """Take all paths but --compile, which is the last."""
    monkeypatch.setattr(choice, "_try_paths", lambda wanted, *_: wanted.taken[:-1])


@pytest.fixture
def validation_bytes(monkeypatch):
    """Validation takes so many bytes more for each frame of its batch."""
    evaluate, extra = AsrTask.evaluate, [0]

    def hungry(task, batch):
        torch.empty(extra[0] * batch.features[..., 0].numel(), dtype=torch.uint8, device="cuda")
        return evaluate(task, batch)

    monkeypatch.setattr(AsrTask, "evaluate", hungry)
    return extra


@pytest.mark.slow
@pytest.mark.simulated_gpu(memory=8_000_000)
def test_auto_leaves_room_for_graphs_and_validation(work, no_trial, validation_bytes, monkeypatch):
    monkeypatch.setattr(memory, "FEWEST_STEPS", 1)
    validation_bytes[0] = 1000
    assert train_here(work, "--max-duration", "auto", "--num-epochs", 1, "--optimizer", "muon") == 0
    log = log_of(work / "exp")
    assert 5 < int(re.search(r"auto is (\d+) s", log)[1]) < 40  # The corpus has 70 s.
    assert "Captured graphs" in log and "Training without" not in log
    assert read_records(work / "exp/metrics.jsonl")[-1]["valid_utterances"] == 7


@pytest.mark.slow
def test_graphs_that_leave_validation_no_room_are_dropped(work, no_trial, validation_bytes):
    GPU.card, validation_bytes[0] = Card(memory=8_000_000), 6000
    assert train_here(work, "--max-steps", 1) == 0
    assert "without --cuda-graphs: their memory leaves validation no room" in log_of(work / "exp")
    validation_bytes[0] = 20_000
    message = train_here(work, "--max-steps", 1, "--exp-dir", work / "other")
    assert "out of memory on the longest cuts of the validation set" in message


@pytest.mark.slow
def test_no_memory_in_validation_costs_no_step(work, no_trial, monkeypatch):
    evaluate = AsrTask.evaluate

    def failing(task, batch):
        if task.step:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return evaluate(task, batch)

    flags = ["--max-steps", 4, "--valid-interval", 3]
    with monkeypatch.context() as patch:
        patch.setattr(AsrTask, "evaluate", failing)
        assert "validation of step 3, which is saved" in train_here(work, *flags)
    assert last_checkpoint(work / "exp")["step"] == 3
    assert train_here(work, *flags, "--max-duration", 10) == 0
    records = read_records(work / "exp/metrics.jsonl")
    assert [record["step"] for record in records if "valid_loss" in record] == [3, 4]


@pytest.mark.parametrize("sampler", ["plan", "dynamic-bucketing"])
def test_cudnn_tunes_only_for_shapes_that_recur(work, no_trial, monkeypatch, sampler):
    seen, counts = set(), AsrTask._summed

    def note(task, *arguments):
        backends = torch.backends
        seen.add((task.training, backends.cudnn.benchmark, backends.cuda.cudnn_sdp_enabled()))
        return counts(task, *arguments)

    monkeypatch.setattr(AsrTask, "_summed", note)
    assert train_here(work, "--max-steps", 2, "--valid-interval", 1, "--sampler", sampler) == 0
    assert seen == {(True, sampler == "plan", sampler == "plan"), (False, False, False)}


def test_missing_build_tools_are_named_and_not_remembered(work, monkeypatch, tmp_path):
    advice = r"a C compiler and Python.h. .*apt install gcc libc6-dev python3\.\d+-dev"
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        patch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
        assert re.search(advice, dict(describe_machine())["C compiler"])
        assert re.search(advice, train_here(work, "--cuda-graphs", "true"))
        assert train_here(work, "--max-steps", 1, "--overlap-copies", "false") == 0
    (line,) = re.findall("Training without.*", log_of(work / "exp"))
    assert re.search(f"the ctc kernel, --cuda-graphs.*{advice}", line)
    assert dict(describe_machine())["C compiler"] == "available"
    assert not list(tmp_path.glob("cache/**/*.json"))


@pytest.mark.slow
def test_the_trial_runs_on_a_gpu_that_admits_one_process(work, tmp_path):
    GPU.card = Card(exclusive_lock=str(tmp_path / "lock"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in simulated_gpu.environment(**vars(GPU.card)).items():
            patch.setenv(name, value)
        assert train_here(work, "--max-steps", 2) == 0
    log = log_of(work / "exp")
    assert "exclusive-process mode" in log and "Captured graphs" in log
