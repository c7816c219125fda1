"""Compiled layers against the plain step, and the fast paths on several ranks."""

import copy
import json
import re
import runpy
import signal

import pytest
import torch
import torch.distributed as distributed

from forked import Ranks
from helpers import MICRO, ROOT, cuts_by_epoch, last_checkpoint, same_weights, train_here
from nunatak.data.cuts import read_manifest
from nunatak.dist import Placement
from nunatak.files import read_records
from nunatak.runtime.ranks.group import Group
from nunatak.training.speed import compiled
from nunatak.training.speed import cuda_graphs as graphs
from nunatak.training.speed.gradient_sum import GradientBuffer
from support import faults
from support.fast_paths import SHAPES, make_batch, make_stepper, make_task, take_steps
from support.small_models import CAUSAL_ZIPFORMER, LIVE, TRANSDUCER, ZIPFORMER, case_name
from support.tts_helpers import make_tts_task

GRAPHS = ("ctc", "cuda_graphs")
MODELS = [{"att_rate": 0.3, "cr_ctc": True, "dropout": 0.1}]
MODELS += [
    {"model": name} for name in ("inter_ctc", "sc_ctc", "hc_ctc", "deepspeech", "deepspeech2")
]
MODELS += [ZIPFORMER | {"att_rate": 0.3, "cr_ctc": True}, CAUSAL_ZIPFORMER | {"model": "sc_ctc"}]
MODELS += [TRANSDUCER, LIVE]


def on_gpu(cache, paths, *others, **card):
    """A rank on a node of its own, which takes these paths with no trial."""
    node = faults.variable("XDG_CACHE_HOME", cache)
    return faults.together(faults.on_simulated_gpu(card), node, faults.no_trial(paths), *others)


def assert_same_steps(fast, plain):
    torch.testing.assert_close(fast, plain, rtol=2e-4, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", [*MODELS, {"model": "tts"}], ids=case_name)
def test_a_step_reads_nothing_back(model, monkeypatch):
    """A tensor on the meta device has no values, so any read on the host raises an error."""
    replays = []
    monkeypatch.setattr(graphs, "capture", lambda works: replays.extend(works) or works)
    task = make_tts_task() if model == {"model": "tts"} else make_task(**model)
    batch = make_batch(SHAPES[0], 1, inner_levels=len(task.tokenizers) - 1)
    stepper = make_stepper(
        task.to("meta"), "meta", optimizer="scaled-adam", cuda_graphs=True, kernels=["depthwise"]
    )
    assert len(replays) == len(SHAPES) + 1
    figures = stepper.step([batch], [(1,)], task.counts(batch), 1)
    assert figures.is_meta and figures.shape == (len(task.loss_weights) + 1,)


@pytest.mark.slow
def test_a_transducer_compiles(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(compiled, "BACKEND", "aot_eager")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    torch.compiler.reset()
    task, steps = make_task(**TRANSDUCER), [[make_batch(shape, 1)] for shape in SHAPES]
    parts = [task.model.transducer._loss._band_scores]  # Other tests compile the slow encoder.
    assert parts[0] in compiled.compilable_parts(task)
    monkeypatch.setattr(compiled, "compilable_parts", lambda _: parts)
    fast = take_steps(task, steps, compile=True)
    assert "Training without" not in caplog.text
    assert_same_steps(fast, take_steps(make_task(**TRANSDUCER), steps))


@pytest.mark.slow
def test_one_compilation_serves_all_layers_and_shapes(monkeypatch, tmp_path):
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(compiled, "BACKEND", backend)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    torch.compiler.reset()
    task = make_task()
    plain = copy.deepcopy(task)
    steps = [[make_batch(shape, 1)] for shape in (*SHAPES, (5, 77), (1, 30))]
    fast = take_steps(task, steps, compile=True)
    task.eval().evaluate(steps[0][0])
    assert len(traced) == 2  # One is the front end, and the other serves both layers.
    assert task.state_dict().keys() == plain.state_dict().keys()
    assert_same_steps(fast, take_steps(plain, steps))


def test_compiler_that_fails_falls_back_with_the_reason(monkeypatch, caplog):
    def fail(*_, **__):
        raise torch._dynamo.exc.TorchDynamoException("no C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    steps = [[make_batch(SHAPES[0], 1)]]
    fast = take_steps(make_task(), steps, compile=True)
    assert caplog.text.count("without --compile: no C++ compiler") == 1
    assert_same_steps(fast, take_steps(make_task(), steps))


@pytest.mark.slow
def test_ranks_keep_one_order_with_other_shapes_a_fall_back_and_a_slow_capture(work):
    flags = ["--num-epochs", 2, "--accum-grad", 2, "--dropout", 0, "--optimizer", "sgd"]
    flags += ["--precision", "fp32"]
    Ranks(work, *flags, "--exp-dir", work / "plain").succeed()
    # Only rank 0 has graphs, and rank 1 waits for them beyond its timeout.
    nodes = {0: on_gpu(work / "0", GRAPHS, faults.slow_warm_up(4)), 1: on_gpu(work / "1", ())}
    ranks = Ranks(work, *flags, faults=nodes, extra={1: ["--dist-timeout", 3]})
    assert "Captured graphs for 3 batch shapes" in ranks.succeed()
    assert "Captured" not in (work / "exp/log/log-train-rank-1.txt").read_text()
    sizes = [[len(r["ids"]) for r in read_records(p)] for p in work.glob("exp/cuts-rank-*")]
    assert sizes[0] != sizes[1]
    fast, plain = (last_checkpoint(work / name) for name in ("exp", "plain"))
    torch.testing.assert_close(fast["model"], plain["model"], rtol=1e-4, atol=1e-6)
    assert fast["best_valid_loss"] == pytest.approx(plain["best_valid_loss"], rel=1e-4)


@pytest.mark.slow
def test_gradients_summed_in_bf16_stay_close(work):
    flags = ["--max-steps", 3, "--optimizer", "sgd"]
    Ranks(work, *flags, "--exp-dir", work / "plain").succeed()
    Ranks(work, *flags, "--gradient-sum", "bf16").succeed()
    halved, plain = (last_checkpoint(work / name)["model"] for name in ("exp", "plain"))
    torch.testing.assert_close(halved, plain, rtol=0, atol=1e-4)
    assert not same_weights(work / "exp", work / "plain")


@pytest.mark.parametrize(("compute_seconds", "sends_bf16"), [(1000, False), (0, True)])
def test_a_sum_that_is_slow_beside_the_step_is_sent_in_bf16(compute_seconds, sends_bf16):
    buffer = GradientBuffer(list(make_task().parameters()), sends_bf16=False)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        buffer.choose_format(compute_seconds, Group(Placement(), torch.device("cpu")))
    finally:
        distributed.destroy_process_group()
    assert buffer.sends_bf16 == sends_bf16


@pytest.mark.slow
def test_auto_takes_what_the_smallest_rank_holds_and_keeps_it_on_resume(work):
    def run(*faults_of_ranks):
        ranks = Ranks(work, "--max-duration", "auto", faults=dict(enumerate(faults_of_ranks)))
        ranks.wait()
        return float(re.search(r"auto is (\d+) s", ranks.output(0))[1])

    large, stop = on_gpu(work, ()), faults.signal_at_step(2, signal.SIGTERM)
    found = run(on_gpu(work, (), stop), on_gpu(work, (), faults.small_memory(1000)))
    assert found == 9
    assert run(large, large) == found
    assert [len(ids) for ids in cuts_by_epoch(work / "exp").values()] == [41, 41]


@pytest.mark.slow
def test_ranks_in_fp16_keep_one_loss_scale_and_save_when_one_cannot_validate(work):
    t4 = on_gpu(work, (), capability=(7, 5))
    failing = faults.together(t4, faults.no_memory_to_validate(), faults.bad_loss([2]))
    flags = ["--max-steps", 9, "--valid-interval", 4, "--max-duration", 5]
    messages = Ranks(work, *flags, faults={0: t4, 1: failing}).fail()
    assert all("validation of step 4, which is saved" in message for message in messages)
    saved = last_checkpoint(work / "exp")
    assert saved["step"] == 4 and saved["loss_scale"] == {"value": 4096, "good_steps": 3}


def test_auto_is_refused_on_the_cpu(work):
    assert "auto needs a GPU" in train_here(work, "--max-duration", "auto")


def test_benchmark_counts_unpadded_audio_of_the_timed_steps(work):
    tool = runpy.run_path(str(ROOT / "tools/benchmark_train.py"))
    options = tool["Options"](work_dir=work, config=str(MICRO), steps=2, untimed_steps=1)
    flags = ["--speed-perturb", "false", "--device", "cpu"]
    row = tool["measure"]("ours", options, flags)
    assert train_here(work, *flags, "--max-steps", 3) == 0
    ids = {name for r in read_records(work / "exp/cuts-rank-0.jsonl")[1:] for name in r["ids"]}
    cuts = read_manifest(work / "data/fbank/librispeech_cuts_train-clean-5.jsonl.gz")
    assert row["audio_s"] == pytest.approx(sum(c["duration"] for c in cuts if c["id"] in ids))


def test_profile_writes_a_trace_and_changes_nothing(work):
    assert train_here(work, "--max-steps", 2, "--profile") == 0
    assert train_here(work, "--max-steps", 2, "--exp-dir", work / "plain") == 0
    events = json.loads((work / "exp/profile/trace-rank-0.json").read_text())["traceEvents"]
    assert sum(event.get("name", "").startswith("Optimizer.step") for event in events) == 2
    assert "aten::" in (work / "exp/profile/trace-rank-0.txt").read_text()
    assert same_weights(work / "exp", work / "plain")
