"""The step on a GPU: bf16, real graphs, inductor's kernels and NCCL. See tools/gpu_checks.sh."""

import math

import pytest
import torch
import torch.distributed as distributed

from helpers import NUNATAK, last_checkpoint, run, train_here
from nunatak.data.batching.plan import FILLER_BATCH
from nunatak.files import read_records
from nunatak.training.speed.cuda_graphs import capture
from support import kernel_cases
from support.fast_paths import SHAPES, assert_near, make_batch, make_stepper, make_task, take_steps
from support.small_models import CAUSAL_ZIPFORMER, TRANSDUCER, ZIPFORMER

DEVICE = "cuda"
# The simulation compiles nothing, so there the last of these covers all that the first two do.
FAST = [
    pytest.param({name: True}, marks=pytest.mark.real_gpu) for name in ("cuda_graphs", "compile")
]
FAST += [{"kernels": ["ctc", "transducer", "depthwise"]}]
FAST += [{"cuda_graphs": True, "compile": True, "kernels": ["depthwise"]}]


@pytest.fixture(autouse=True)
def forget_compiled_code():
    """Or the tests' many variants of one layer would pass torch's limit, and run uncompiled."""
    torch.compiler.reset()


def some_steps():
    first, second = ([make_batch(shape, seed) for shape in SHAPES] for seed in (1, 2))
    return [[first[1], first[0]], [second[0]], [second[1], make_batch(FILLER_BATCH.shape, 3, 0)]]


@pytest.mark.parametrize(("precision", "share"), [("fp32", 1e-3), ("auto", 0.1)])
def test_plain_step_follows_the_cpu(precision, share):
    steps = take_steps(make_task(att_rate=0.3), some_steps(), device=DEVICE, precision=precision)
    assert_near(steps, take_steps(make_task(att_rate=0.3), some_steps()), share)


@pytest.mark.parametrize("speed", FAST, ids=str)
@pytest.mark.parametrize(("precision", "share"), [("fp32", 1e-3), ("bf16", 0.1)])
def test_fast_step_follows_the_plain_one(speed, precision, share, caplog):
    fast, plain = (
        take_steps(make_task(att_rate=0.3), some_steps(), device=DEVICE, precision=precision, **how)
        for how in (speed, {})
    )
    assert "Training without" not in caplog.text
    assert_near(fast, plain, share)


@pytest.mark.slow
@pytest.mark.parametrize("speed", FAST, ids=str)
@pytest.mark.parametrize(
    "model",
    [ZIPFORMER, CAUSAL_ZIPFORMER, ZIPFORMER | TRANSDUCER],
    ids=["whole", "causal", "transducer"],
)
def test_a_zipformers_fast_step_follows_the_cpu(model, speed, caplog):
    fast = take_steps(make_task(**model), some_steps(), device=DEVICE, **speed)
    assert "Training without" not in caplog.text
    assert_near(fast, take_steps(make_task(**model), some_steps()), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "scaled-adam"])
def test_an_optimiser_learns_and_never_waits_for_the_gpu(optimizer):
    task, batch = make_task(**ZIPFORMER), make_batch(SHAPES[0], 1).pin_memory()
    stepper = make_stepper(task, DEVICE, "auto", cuda_graphs=True, optimizer=optimizer)
    first = stepper.step([batch], [(0,)], task.counts(batch), 0.01)[0].item()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for seed in range(1, 15):
            figures = stepper.step([batch], [(seed,)], task.counts(batch), 0.01)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures[0].item() < first


@pytest.mark.slow
@pytest.mark.parametrize("model", [{"model": "sc_ctc", "cr_ctc": True}, {"model": "deepspeech2"}])
def test_capture_beside_a_one_rank_nccl_group(model, caplog):
    plain = take_steps(make_task(**model), some_steps(), device=DEVICE)
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        distributed.all_reduce(torch.ones(1, device=DEVICE))  # sets NCCL's threads to work
        fast = take_steps(make_task(**model), some_steps(), device=DEVICE, cuda_graphs=True)
    finally:
        distributed.destroy_process_group()
    assert "Training without" not in caplog.text
    assert_near(fast, plain, 1e-3)


@pytest.mark.parametrize("speed", FAST, ids=str)
def test_dropout_follows_the_seed_of_the_batch(speed):
    task, batch = make_task(dropout=0.3), make_batch(SHAPES[0], 1)
    stepper = make_stepper(task, DEVICE, **speed)
    losses = [stepper.step([batch], [(s,)], task.counts(batch), 0)[0].item() for s in (1, 2, 1)]
    assert losses[0] == pytest.approx(losses[2], rel=1e-6) != losses[1]


def test_the_kernels_in_a_replayed_graph_follow_new_lengths():
    kernel_cases.check_replay(DEVICE, lambda step: capture([step])[0])


def test_model_that_reads_on_the_host_falls_back_and_trains(caplog):
    task = make_task(dropout=0.1)
    task.model.encoder.register_forward_pre_hook(lambda _, inputs: inputs[1].max().item() and None)
    steps = take_steps(task, some_steps(), device=DEVICE, cuda_graphs=True)
    assert "Training without --cuda-graphs" in caplog.text
    assert all(step["figures"].isfinite().all() for step in steps)


@pytest.mark.real_gpu
def test_shapes_share_one_pool():
    x = torch.ones(2**26, device=DEVICE)  # This takes 268 MB.
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    replays = capture([lambda: x.copy_(x + 1)] * 4)
    assert len(replays) == 4 and torch.cuda.memory_reserved() - before < 3 * x.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("speed", FAST[-2:], ids=str)
@pytest.mark.parametrize(
    "model", [{}, CAUSAL_ZIPFORMER | TRANSDUCER | {"join_seconds": 2}], ids=["ctc", "live"]
)
def test_nothing_in_a_step_waits_for_the_gpu(model, speed):
    task, batch = (
        make_task(att_rate=0.3, dropout=0.1, **model),
        make_batch(SHAPES[0], 1).pin_memory(),
    )
    stepper = make_stepper(task, DEVICE, "auto", **speed)
    stepper.warm_up(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = stepper.step([batch, batch], [(1,), (2,)], task.counts(batch), 0.01)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures.isfinite().all()


@pytest.mark.real_gpu
def test_every_path_passes_its_trial():
    report = run(*NUNATAK, "doctor", "--speed")
    assert report.count("agrees") == 5, report


@pytest.mark.real_gpu
def test_default_run_takes_graphs_validates_profiles_and_resumes(work):
    flags = ["--device-features", "true"]
    flags += ["--att-rate", 0.3, "--accum-grad", 2, "--valid-interval", 3, "--max-steps", 12]
    flags += ["--optimizer", "sgd", "--save-every-n", 6]
    assert train_here(work, *flags, "--exp-dir", work / "unbroken", "--profile") == 0
    assert "Captured graphs" in (work / "unbroken/log/log-train-rank-0.txt").read_text()
    assert '"kernel"' in (work / "unbroken/profile/trace-rank-0.json").read_text()
    (work / "exp").mkdir()
    (work / "unbroken/checkpoint-6.pt").rename(work / "exp/checkpoint-6.pt")
    assert train_here(work, *flags) == 0
    resumed, unbroken = (last_checkpoint(work / name)["model"] for name in ("exp", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-3)


@pytest.mark.real_gpu
def test_auto_trains_by_default_in_bf16(work):
    assert train_here(work, "--max-duration", "auto", "--num-workers", 2) == 0
    log = (work / "exp/log/log-train-rank-0.txt").read_text()
    assert "on cuda in bf16" in log and "--max-duration auto is" in log
    assert math.isfinite(read_records(work / "exp/metrics.jsonl")[-1]["valid_loss"])


def test_an_attention_decoder_alone_trains_from_graphs_and_searches_as_on_the_cpu(caplog):
    on_gpu, on_cpu = make_task(att_rate=1), make_task(att_rate=1)
    fast = take_steps(on_gpu, some_steps(), device=DEVICE, cuda_graphs=True)
    assert "Training without" not in caplog.text
    assert_near(fast, take_steps(on_cpu, some_steps()), 1e-3)
    batch = make_batch(SHAPES[0], 1)
    found = on_gpu.eval().evaluate(batch.to(torch.device(DEVICE))).samples
    assert found == on_cpu.eval().evaluate(batch).samples
