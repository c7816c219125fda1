"""Graphs and compiled layers against the plain step. A tape of kernels stands in for a graph."""

import copy
import json
import re
import runpy
import signal
from dataclasses import replace

import pytest
import torch
import torch.distributed as distributed

import fast_paths
import faults
from fast_paths import SHAPES, make_batch, make_stepper, make_task, take_steps
from forked import Ranks
from helpers import MICRO, ROOT, cuts_by_epoch, last_checkpoint, same_weights, train_here
from nunatak.batching.plan import FILLER_BATCH
from nunatak.data.cuts import read_manifest
from nunatak.dist import Placement
from nunatak.files import read_records
from nunatak.ranks.group import Group
from nunatak.training.speed import choice, compiled
from nunatak.training.speed import cuda_graphs as graphs
from nunatak.training.speed.gradient_sum import GradientBuffer
from small_models import CAUSAL_ZIPFORMER, TRANSDUCER, ZIPFORMER, case_name
from tts_helpers import make_tts_task

GRAPHS = ["--cuda-graphs", "true"]
MODELS = [{"att_rate": 0.3, "cr_ctc": True, "dropout": 0.1}]
MODELS += [
    {"model": name} for name in ("inter_ctc", "sc_ctc", "hc_ctc", "deepspeech", "deepspeech2")
]
MODELS += [ZIPFORMER | {"att_rate": 0.3, "cr_ctc": True}, CAUSAL_ZIPFORMER | {"model": "sc_ctc"}]
LIVE = CAUSAL_ZIPFORMER | TRANSDUCER | {"use_ctc": True, "cr_ctc": True, "join_seconds": 2}
LIVE |= {"rnnt_type": "modified"}
MODELS += [TRANSDUCER, LIVE]


@pytest.fixture
def tapes(monkeypatch):
    recorder = fast_paths.TapeRecorder()
    monkeypatch.setattr(graphs, "recorder_for", lambda _: recorder)
    monkeypatch.setattr(choice, "Verdicts", fast_paths.NoTrial)
    return recorder


def assert_same_steps(fast, plain):
    torch.testing.assert_close(fast, plain, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"att_rate": 0.3},
        {"model": "sc_ctc", "cr_ctc": True},
        {"model": "deepspeech2"},
        TRANSDUCER,
        LIVE,
    ],
    ids=case_name,
)
def test_replay_gives_the_plain_losses_and_gradients(tapes, model):
    first, second = ([make_batch(shape, seed) for shape in SHAPES] for seed in (1, 2))
    steps = [[first[1], first[0]], [second[0]], [second[1], make_batch(FILLER_BATCH.shape, 3, 0)]]
    fast = take_steps(make_task(**model), steps, cuda_graphs=True)
    assert tapes.replays == 4  # the filler has no graph
    assert_same_steps(fast, take_steps(make_task(**model), steps))


@pytest.mark.parametrize("model", [*MODELS, {"model": "tts"}], ids=case_name)
def test_a_step_reads_nothing_back(model, monkeypatch):
    """A tensor on the meta device has no values, so any read on the host raises an error."""
    replays = []
    monkeypatch.setattr(
        graphs, "recorder_for", lambda _: lambda works: replays.extend(works) or works
    )
    task = make_tts_task() if model == {"model": "tts"} else make_task(**model)
    batch = make_batch(SHAPES[0], 1, inner_levels=len(task.tokenizers) - 1)
    stepper = make_stepper(
        task.to("meta"), "meta", optimizer="scaled-adam", cuda_graphs=True, kernels=["depthwise"]
    )
    assert len(replays) == len(SHAPES)
    figures = stepper.step([batch], [(1,)], task.counts(batch), 1)
    assert figures.is_meta and figures.shape == (len(task.loss_weights) + 1,)


def test_a_transducer_compiles(tapes, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(compiled, "BACKEND", "aot_eager")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    torch.compiler.reset()
    task, steps = make_task(**TRANSDUCER), [[make_batch(shape, 1)] for shape in SHAPES]
    parts = [task._transducer_loss._band_scores]  # Other tests compile the encoder, which is slow.
    assert parts[0] in compiled.compilable_parts(task)
    monkeypatch.setattr(compiled, "compilable_parts", lambda _: parts)
    fast = take_steps(task, steps, compile=True)
    assert "Training without" not in caplog.text
    assert_same_steps(fast, take_steps(make_task(**TRANSDUCER), steps))


def test_transcript_wider_than_the_graph_runs_plainly(tapes):
    batch = make_batch(SHAPES[1], 1)
    steps = [[replace(batch, tokens=torch.nn.functional.pad(batch.tokens, (0, 40)))]]
    fast = take_steps(make_task(att_rate=0.3), steps, cuda_graphs=True)
    assert tapes.replays == 0
    assert_same_steps(fast, take_steps(make_task(att_rate=0.3), steps))


def test_replayed_dropout_follows_the_seed_of_the_batch(tapes):
    steps = [[make_batch(SHAPES[0], 1)]] * 2
    fast = take_steps(make_task(dropout=0.3), steps, lr=0, cuda_graphs=True)
    assert fast[0]["figures"][0] != fast[1]["figures"][0]
    assert_same_steps(fast, take_steps(make_task(dropout=0.3), steps, lr=0))


def test_a_zipformers_replay_draws_anew_and_follows_its_schedules(tapes):
    """The tape is made at step 0, and must still give the regularisers of a later step."""
    options = CAUSAL_ZIPFORMER | {"chunk_size": (4, 8, -1), "regularizer_steps": 4, "dropout": 0.1}
    batch, figures = make_batch(SHAPES[0], 1), {}
    for has_graphs in (True, False):
        task = make_task(**options)
        stepper, figures[has_graphs] = make_stepper(task, cuda_graphs=has_graphs), []
        for step, seed in ((0, 1), (0, 2), (9, 2)):
            task.step.fill_(step)
            figures[has_graphs].append(stepper.step([batch], [(seed,)], task.counts(batch), 0))
    assert tapes.replays == len({float(each[0]) for each in figures[True]}) == 3
    assert_same_steps(figures[True], figures[False])


def test_replay_under_bf16_sees_the_new_weights(tapes):
    steps = [[make_batch(SHAPES[0], 1)]] * 2
    fast = take_steps(make_task(), steps, precision="bf16", cuda_graphs=True)
    assert_same_steps(fast, take_steps(make_task(), steps, precision="bf16"))


def test_model_that_reads_on_the_host_falls_back_with_the_reason(tapes, caplog):
    task, steps = make_task(), [[make_batch(SHAPES[0], 1)]]
    task.model.encoder.register_forward_pre_hook(lambda _, inputs: inputs[1].max().item() and None)
    fast = take_steps(task, steps, cuda_graphs=True)
    assert "without --cuda-graphs: a capture cannot read" in caplog.text
    assert_same_steps(fast, take_steps(make_task(), steps))


def test_one_compilation_serves_all_layers_and_shapes(tapes, monkeypatch, tmp_path):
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
    fast = take_steps(task, steps, compile=True, cuda_graphs=True)
    task.eval().evaluate(steps[0][0])
    assert len(traced) == 2  # One is the front end, and the other serves both layers.
    assert tapes.replays == len(SHAPES)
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


def test_ranks_keep_one_order_with_other_shapes_a_fall_back_and_a_slow_capture(work):
    flags = ["--num-epochs", 2, "--accum-grad", 2, "--dropout", 0, "--optimizer", "sgd"]
    Ranks(work, *flags, "--exp-dir", work / "plain").succeed()
    # Only rank 0 has graphs, and rank 1 waits for them beyond its timeout.
    slow = {0: fast_paths.with_tapes(work / "replays", delay=4)}
    ranks = Ranks(work, *flags, *GRAPHS, faults=slow, extra={1: ["--dist-timeout", 3]})
    assert "Captured graphs for 3 batch shapes" in ranks.succeed()
    assert "without --cuda-graphs: the device is no GPU" in ranks.output(1)
    sizes = [[len(r["ids"]) for r in read_records(p)] for p in work.glob("exp/cuts-rank-*")]
    assert sizes[0] != sizes[1]
    assert int((work / "replays").read_text()) >= len(sizes[0])
    fast, plain = (last_checkpoint(work / name) for name in ("exp", "plain"))
    torch.testing.assert_close(fast["model"], plain["model"], rtol=1e-4, atol=1e-6)
    assert fast["best_valid_loss"] == pytest.approx(plain["best_valid_loss"], rel=1e-4)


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


def test_resume_with_graphs_is_exact(work, tapes, monkeypatch):
    flags = [*GRAPHS, "--att-rate", 0.3, "--max-steps", 6, "--valid-interval", 2]
    assert train_here(work, *flags, "--exp-dir", work / "unbroken", "--save-every-n", 3) == 0
    assert tapes.replays == 6
    (work / "exp").mkdir()
    (work / "unbroken/checkpoint-3.pt").rename(work / "exp/checkpoint-3.pt")
    assert train_here(work, *flags) == 0
    assert tapes.replays == 9
    assert same_weights(work / "exp", work / "unbroken")


def test_auto_takes_what_the_smallest_rank_holds_and_keeps_it_on_resume(work):
    def run(*faults_of_ranks):
        ranks = Ranks(work, "--max-duration", "auto", faults=dict(enumerate(faults_of_ranks)))
        ranks.wait()
        return float(re.search(r"auto is (\d+) s", ranks.output(0))[1])

    stop = faults.signal_at_step(2, signal.SIGTERM)
    found = run(fast_paths.with_memory(10_000, stop), fast_paths.with_memory(1000))
    assert found == 8
    assert run(fast_paths.with_memory(10_000), fast_paths.with_memory(10_000)) == found
    assert [len(ids) for ids in cuts_by_epoch(work / "exp").values()] == [41, 41]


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
