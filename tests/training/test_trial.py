"""The trial of the fast paths, in its real child process, on a recipe whose kernel misbehaves."""

import re
import shutil
import signal

import pytest
import torch

import faults
from fast_paths import SHAPES, TapeRecorder, make_batch, make_task
from forked import Ranks
from helpers import NUNATAK, RECIPE, last_checkpoint, run, wait_until
from nunatak.dist import Placement
from nunatak.precision import PrecisionConfig
from nunatak.ranks.group import Group
from nunatak.training.speed import cuda_graphs
from nunatak.training.speed.trial import Trial

# The recipe imports this, in the run and in the trial's process. It lets the CPU stand in for a
# GPU, and makes the depthwise kernel do what the file `fault-RANK` beside it says.
SABOTAGE = """
import ctypes, os, time
from pathlib import Path
import fast_paths
from nunatak.models.encoders import conformer
from nunatak.training.speed import choice, cuda_graphs

choice.is_fast_by_default = lambda device: True
choice.LEAST_GAIN = 0
cuda_graphs.recorder_for = lambda device: fast_paths.TapeRecorder()
kernel = conformer.depthwise_convolution
fault = Path(__file__).with_name("fault-" + os.environ["RANK"])

def faulty(x, weight, bias, left):
    kind = fault.read_text() if fault.exists() else ""
    if kind == "crash":
        ctypes.string_at(0)
    if kind == "hang":
        fault.with_name("hanging").touch()
        time.sleep(100)
    return kernel(x, weight, bias, left=left - (kind == "wrong"))

conformer.depthwise_convolution = faulty
"""
FLAGS = ["--max-steps", 2, "--dropout", 0, "--optimizer", "sgd"]


@pytest.fixture
def recipe(tmp_path):
    folder = shutil.copytree(
        RECIPE, tmp_path / "ASR", ignore=shutil.ignore_patterns("data", "exp*")
    )
    (folder / "sabotage.py").write_text(SABOTAGE)
    script = folder / "train.py"
    script.write_text(script.read_text().replace("import nunatak", "import nunatak, sabotage"))
    return folder


@pytest.fixture
def start(work, recipe, tmp_path):
    """start(*flags, world=1) runs the recipe. Each rank has a cache, as it would on its node."""

    def start(*flags, world=1):
        caches = {
            rank: faults.variable("XDG_CACHE_HOME", tmp_path / f"cache-{rank}")
            for rank in range(world)
        }
        return Ranks(work, *FLAGS, *flags, world=world, recipe=recipe, faults=caches)

    return start


def test_ranks_drop_a_wrong_and_a_crashing_path_and_train_as_the_plain_step_does(
    start, recipe, work
):
    (recipe / "fault-0").write_text("wrong")
    (recipe / "fault-1").write_text("crash")
    ranks = start(world=3)
    output = ranks.succeed()
    (line,) = re.findall("Training without the depthwise kernel: .*", output)
    assert "differs from the plain step's by" in line
    assert "Training with the ctc kernel, --cuda-graphs. In the trial" in output
    assert "Leaving --compile off, as this run is too short" in output
    assert "depthwise kernel: it crashed the trial with SIGSEGV" in ranks.output(1)
    assert (
        "--cuda-graphs, the depthwise kernel."
        in (work / "exp/log/log-train-rank-2.txt").read_text()
    )

    Ranks(work, *FLAGS, "--exp-dir", work / "plain", world=3).succeed()
    fast, plain = (last_checkpoint(work / name)["model"] for name in ("exp", "plain"))
    torch.testing.assert_close(fast, plain, rtol=1e-4, atol=1e-6)


def test_a_verdict_is_remembered_and_true_makes_a_fault_an_error(start, recipe, work):
    (recipe / "fault-0").write_text("wrong")
    assert "without the depthwise kernel" in start().succeed()
    assert "without the depthwise kernel" in start("--exp-dir", work / "second").succeed()
    assert (work / "exp/log/log-trial-rank-0.txt").exists()
    assert not (work / "second/log/log-trial-rank-0.txt").exists()

    required = ["--kernels", "true", "--exp-dir", work / "third"]
    (message,) = start(*required).fail()
    assert "the depthwise kernel failed" in message and "give --kernels auto" in message
    (recipe / "fault-0").unlink()  # With true, a remembered fault is tried again.
    assert "--cuda-graphs, the depthwise kernel." in start(*required).succeed()


def test_a_stop_does_not_wait_for_the_trial(start, recipe, work):
    (recipe / "fault-0").write_text("hang")
    ranks = start("--cuda-graphs", "false")
    wait_until((recipe / "hanging").exists)
    ranks.signal(0, signal.SIGTERM)
    assert ranks.wait(timeout=30) == [75]
    assert last_checkpoint(work / "exp")["step"] == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_rounding_passes_and_a_graph_that_ignores_its_inputs_does_not(precision, monkeypatch):
    group = Group(Placement(), torch.device("cpu"))
    trial = Trial(
        make_task(att_rate=0.3, dropout=0.1),
        make_batch(SHAPES[0], 1),
        group,
        precision=PrecisionConfig(precision),
        compile_cache=None,
    )
    monkeypatch.setattr(cuda_graphs, "recorder_for", lambda _: TapeRecorder())
    assert not trial.judge(("ctc", "cuda_graphs", "depthwise")).fault
    monkeypatch.setattr(
        cuda_graphs, "recorder_for", lambda _: lambda works: [lambda: None for _ in works]
    )
    assert "the ctc loss differs" in trial.judge(("ctc", "cuda_graphs")).fault


def test_doctor_prints_each_verdict(tmp_path):
    """With no compiler, --compile fails at once, and the report must say so."""
    output = run(*NUNATAK, "doctor", "--speed", env={"XDG_CACHE_HOME": tmp_path, "CXX": "/none"})
    assert re.search(r"^ctc kernel +agrees, and is kept: [\d,]+ s of audio a second", output, re.M)
    assert re.search(r"^--cuda-graphs +not tried: the device is no GPU$", output, re.M)
    assert re.search(r"^--compile +FAILED: .*compiler", output, re.M)
