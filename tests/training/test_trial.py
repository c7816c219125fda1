"""The trial of the fast paths, in its real child process, on a recipe whose kernel misbehaves."""

import itertools
import re
import shutil
import signal

import pytest
import torch

from forked import Ranks
from helpers import NUNATAK, RECIPE, last_checkpoint, run, wait_until
from nunatak.dist import Placement
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.group import Group
from nunatak.training.speed import compiled, cuda_graphs
from nunatak.training.speed import trial as trial_module
from nunatak.training.speed.trial import Trial
from support import faults
from support.fast_paths import SHAPES, make_batch, make_task, take_steps
from support.small_models import ZIPFORMER
from support.tts_helpers import make_tts_task

# The recipe imports this, in the run and in the trial's process. It makes the depthwise kernel do
# what the file `fault-RANK` beside it says.
SABOTAGE = """
import ctypes, os, time
from pathlib import Path
from nunatak.models.encoders import conformer
from nunatak.training.speed import choice

choice.MIN_GAIN = 0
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
FLAGS = ["--max-steps", 2, "--dropout", 0, "--optimizer", "sgd", "--precision", "fp32"]
FLAGS += ["--overlap-copies", "false"]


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
    """Runs the recipe on simulated GPUs. `nodes` names each rank's node, and so its cache."""

    def start(*flags, nodes="a"):
        caches = [faults.variable("XDG_CACHE_HOME", tmp_path / f"cache-{node}") for node in nodes]
        gpus = [faults.together(faults.on_simulated_gpu(), cache) for cache in caches]
        return Ranks(
            work,
            *FLAGS,
            *flags,
            world=len(nodes),
            recipe=recipe,
            faults=dict(enumerate(gpus)),
            warm_children=True,
        )

    return start


@pytest.mark.slow
def test_ranks_drop_a_wrong_and_a_crashing_path_and_train_as_the_plain_step_does(
    start, recipe, work
):
    (recipe / "fault-0").write_text("wrong")
    (recipe / "fault-1").write_text("crash")
    ranks = start(nodes="aba")
    output = ranks.succeed()
    (line,) = re.findall("Training without the depthwise kernel: .*", output)
    assert "differs from the plain step's by" in line
    assert "Training with the ctc kernel, --cuda-graphs. In the trial" in output
    assert "Leaving --compile off, as this run is too short" in output
    assert "depthwise kernel: it crashed the trial with SIGSEGV" in ranks.output(1)
    logs = work / "exp/log"
    assert "--cuda-graphs, after the trial of rank 0" in (logs / "log-train-rank-2.txt").read_text()
    assert not (logs / "log-trial-rank-2.txt").exists()
    # A crash may lie with the machine, so only the disagreement is remembered.
    assert [p.parts[-4] for p in work.parent.glob("cache-*/*/*/*depthwise.json")] == ["cache-a"]

    Ranks(work, *FLAGS, "--exp-dir", work / "plain", world=3).succeed()
    fast, plain = (last_checkpoint(work / name)["model"] for name in ("exp", "plain"))
    torch.testing.assert_close(fast, plain, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_verdict_is_remembered_and_true_makes_a_fault_an_error(start, recipe, work):
    (recipe / "fault-0").write_text("wrong")
    assert "without the depthwise kernel" in start().succeed()
    assert "without the depthwise kernel" in start("--exp-dir", work / "second").succeed()
    assert (work / "exp/log/log-trial-rank-0.txt").exists()
    assert not (work / "second/log/log-trial-rank-0.txt").exists()
    few = ["--kernels", "false", "--compile", "true", "--max-duration", 9]
    output = start("--exp-dir", work / "smaller", *few).succeed()
    assert len(list(work.parent.glob("cache-a/*/verdicts/*plain.json"))) == 2
    assert output.index("Compiling ConformerLayer, 2 of 2.") < output.index("In the trial")

    required = ["--kernels", "true", "--exp-dir", work / "third"]
    (message,) = start(*required).fail()
    assert "the depthwise kernel failed" in message and "give --kernels auto" in message
    (recipe / "fault-0").unlink()  # With true, a remembered fault is tried again.
    assert "--cuda-graphs, the depthwise kernel." in start(*required).succeed()


@pytest.mark.slow
def test_a_stop_does_not_wait_for_the_trial(start, recipe, work):
    (recipe / "fault-0").write_text("hang")
    ranks = start("--cuda-graphs", "false")
    wait_until((recipe / "hanging").exists)
    ranks.signal(0, signal.SIGTERM)
    assert ranks.wait(timeout=30) == [75]
    assert last_checkpoint(work / "exp")["step"] == 1


def make_trial(task, precision="fp32", cache=None):
    group, batch = Group(Placement(), torch.device("cpu")), make_batch(SHAPES[0], 1)
    return Trial(task, batch, group, precision=PrecisionConfig(precision), compile_cache=cache)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_rounding_passes_and_a_graph_that_ignores_its_inputs_does_not(precision, monkeypatch):
    trial = make_trial(make_task(att_rate=0.3, dropout=0.1), precision)
    assert not trial.judge(("ctc", "depthwise")).fault
    monkeypatch.setattr(cuda_graphs, "capture", lambda works: [lambda: None for _ in works])
    assert "the ctc loss differs" in trial.judge(("ctc", "cuda_graphs")).fault


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_tts_task(prenet_dropout=0.5),
        lambda: make_task(**ZIPFORMER | {"dropout": 0.1}),
    ],
    ids=["tts", "zipformer"],
)
def test_no_random_mask_blinds_the_trial(make, monkeypatch):
    """On a GPU, one seed gives other masks in another number format."""
    seeds = itertools.count()
    monkeypatch.setattr(trial_module, "seed_device", lambda *_: torch.manual_seed(next(seeds)))
    trial = make_trial(make())
    torch.testing.assert_close(vars(trial._plain), vars(trial._exact), rtol=0, atol=0)


@pytest.mark.slow
def test_the_trial_compiles_the_very_code_that_trains(monkeypatch, tmp_path):
    """So the run finds it in the compiler's cache, and has its dropout all the same."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph.forward

    monkeypatch.setattr(compiled, "BACKEND", backend)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert not make_trial(make_task(dropout=0.3)).judge(("compile",)).fault
    torch.compiler.reset()
    steps = take_steps(make_task(dropout=0.3), [[make_batch(SHAPES[0], 1)]] * 2, 0, compile=True)
    assert len(graphs) == 4 and graphs[:2] == graphs[2:]
    assert steps[0]["figures"][0] != steps[1]["figures"][0]


@pytest.mark.slow
def test_doctor_prints_each_verdict(tmp_path):
    """With no compiler, --compile fails at once, and the report must say so."""
    env = {"XDG_CACHE_HOME": tmp_path, "CXX": "/none"}
    output = run(*NUNATAK, "doctor", "--speed", env=env, warm=False)  # torch reads CXX on import.
    assert re.search(r"^ctc kernel +agrees, and is kept: [\d,]+ s of audio a second", output, re.M)
    assert re.search(r"^--cuda-graphs +not tried: the device is no GPU$", output, re.M)
    assert re.search(r"^--compile +FAILED: .*compiler", output, re.M)
