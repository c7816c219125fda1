"""Training in fp16, which is the default on a V100 or T4."""

from dataclasses import replace

import pytest
import torch

from helpers import last_checkpoint, same_weights, train_here
from nunatak.files import read_records
from nunatak.training import loss_scale
from support import fast_paths
from support.fast_paths import SHAPES, make_batch, make_stepper, make_task, take_steps
from support.small_models import FASTCONFORMER, LIVE, ZIPFORMER, case_name
from support.tts_helpers import make_tts_task

MODELS = [{"att_rate": 0.3}, {"model": "deepspeech2"}, ZIPFORMER, LIVE, {"model": "tts"}]
MODELS += [ZIPFORMER | {"balancers": True}, FASTCONFORMER]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS, ids=case_name)
def test_gradients_follow_those_in_fp32(model, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST_SCALE", 256.0)
    # In a causal model, the padding of a short row sees no frame at all.
    batch = make_batch(SHAPES[1], 2)
    steps = [[replace(batch, feature_lengths=torch.tensor([100, 30, 20]))]]
    half, full = (
        take_steps(
            make_tts_task() if model == {"model": "tts"} else make_task(**model),
            steps,
            device="cuda",
            precision=precision,
        )
        for precision in ("fp16", "fp32")
    )
    fast_paths.assert_near(half, full, 0.05)


def test_the_scale_falls_on_overflow_grows_back_and_ignores_bad_data(monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 3)
    task, batch = make_task(), make_batch(SHAPES[0], 1).pin_memory()
    spoiled = replace(batch, features=batch.features * torch.nan).pin_memory()
    stepper = make_stepper(task, "cuda", "fp16", cuda_graphs=True, optimizer="muon")

    def step(batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            norm = stepper.step([batch], [(0,)], task.counts(batch), 0.001)[-1]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return norm.item(), stepper.loss_scale.value.item()

    before = task.model.output.weight.clone()
    stepper.loss_scale.value.fill_(2**24)
    assert step(batch) == (loss_scale.OVERFLOW, 2**23)
    assert torch.equal(task.model.output.weight, before)
    stepper.loss_scale.value.fill_(8)
    norms, scales = zip(*map(step, [batch, spoiled, batch, batch]), strict=True)
    assert scales == (8, 8, 8, 16)
    assert [norm > 0 for norm in norms] == [True, False, True, True]


@pytest.mark.slow
@pytest.mark.simulated_gpu(capability=(7, 5))
def test_a_t4_trains_in_fp16_through_overflows_and_resumes_exactly(work, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST_SCALE", 2.0**22)
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 4)
    flags = ["--max-steps", 16, "--max-bad-steps", 2, "--log-interval", 1]
    assert train_here(work, *flags, "--exp-dir", work / "unbroken", "--save-every-n", 11) == 0
    log = (work / "unbroken/log/log-train-rank-0.txt").read_text()
    assert "on cuda in fp16" in log and "Captured graphs" in log and "non-finite" not in log
    records = read_records(work / "unbroken/metrics.jsonl")
    assert [record["skipped_steps"] for record in records[:3]] == [1, 1, 1]
    assert records[-1]["loss_scale"] < 2**20 and records[-1]["valid_loss"] > 0
    (work / "exp").mkdir()
    (work / "unbroken/checkpoint-11.pt").rename(work / "exp/checkpoint-11.pt")
    assert train_here(work, *flags) == 0
    assert same_weights(work / "exp", work / "unbroken")
    resumed, unbroken = (last_checkpoint(work / name) for name in ("exp", "unbroken"))
    assert resumed["loss_scale"] == unbroken["loss_scale"]
