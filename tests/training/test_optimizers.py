"""ScaledAdam, Muon and Eden: their arithmetic, skipped steps, resuming, and their flags."""

import copy
import math
import shutil

import pytest
import torch
from torch import nn

import nunatak
from helpers import MICRO, librispeech, same_weights, train_flags, train_here
from nunatak.files import read_records
from nunatak.recipe.scripts import parse_train_flags
from nunatak.runtime.checkpoints.file import deserialize, serialize
from nunatak.training.optim.optimizers import hidden_matrices
from nunatak.training.optim.updater import Updater
from support.fast_paths import SHAPES, make_batch, make_task
from support.tts_helpers import make_tts_task

NAMES = ["scaled-adam", "muon"]
GOOD, BAD = torch.tensor(False), torch.tensor(True)


def small_model():
    torch.manual_seed(0)
    layers = [
        nn.Linear(6, 9),
        nn.Linear(6, 9),
        nn.Linear(9, 1),
        nn.LayerNorm(9),
        nn.Conv2d(3, 4, 2),
    ]
    return nn.Sequential(*layers, nn.Embedding(5, 6)).to(memory_format=torch.channels_last)


def updater_for(model, name):
    config = nunatak.OptimizerConfig(optimizer=name, lr=0.02)
    return Updater(nunatak.make_optimizer(model, config))


def set_gradients(parameters, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    for p in parameters:
        p.grad = torch.empty_like(p).copy_(torch.randn(p.shape, generator=generator) * scale)


def everything(model, updater):
    return [model.state_dict(), updater.state_dict()["state"]]


@pytest.mark.parametrize("name", NAMES)
def test_bad_steps_and_resumes_at_any_point_leave_no_trace(name):
    plain, troubled = small_model(), small_model()
    unbroken, resumed = updater_for(plain, name), updater_for(troubled, name)
    for step in range(24):  # These pass ScaledAdam's size updates and two clipping thresholds.
        saved = serialize({"model": {}, "optimizer": resumed.state_dict()})
        resumed = updater_for(troubled, name)
        resumed.load_state_dict(deserialize(bytes(saved), MICRO)["optimizer"])
        set_gradients(troubled.parameters(), step, [math.nan, math.inf, 1.0][step % 3])
        resumed.update(1, BAD)
        for model, updater in ((plain, unbroken), (troubled, resumed)):
            set_gradients(model.parameters(), step, 100 if step == 15 else 1)
            updater.update(1, GOOD)
    found, expected = everything(troubled, resumed), everything(plain, unbroken)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not any(map(torch.equal, plain.parameters(), small_model().parameters()))


@pytest.mark.parametrize("name", NAMES)
def test_they_work_under_torchs_grad_scaler(name):
    plain, scaled, scaler = small_model(), small_model(), torch.amp.GradScaler("cpu")
    optimizers = [updater_for(model, name).optimizer for model in (plain, scaled)]
    for _ in range(2):
        sum(p.cos().sum() for p in plain.parameters()).backward()
        optimizers[0].step()
        scaler.scale(sum(p.cos().sum() for p in scaled.parameters())).backward()
        scaler.step(optimizers[1])
        scaler.update()
        for optimizer in optimizers:
            optimizer.zero_grad()
    torch.testing.assert_close(*([dict(each.state_dict())["state"]] for each in optimizers))


def test_muon_agrees_with_torchs_muon_and_adamw():
    torch.manual_seed(0)
    shapes = [(24, 40), (24, 40), (40, 24), (16, 4, 3), (7,), (5, 6)]
    ours = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    start = copy.deepcopy(ours)
    theirs = [nn.Parameter(p.detach().clone().view(len(p), -1)) for p in ours]
    groups = [{"params": ours[:4]}, {"params": ours[4:], "orthogonal": False}]
    optimizers = [
        nunatak.Muon(groups, lr=0.01, weight_decay=0.1),
        torch.optim.Muon(theirs[:4], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[4:], lr=0.01, weight_decay=0.1, betas=(0.9, 0.98)),
    ]
    for step in range(10):
        set_gradients(ours, step)
        set_gradients(theirs, step)
        for optimizer in optimizers:
            optimizer.step()
    for our, their, first in zip(ours, theirs, start, strict=True):  # torch's works in bf16.
        assert (our - their.view_as(our)).norm() < 0.02 * (our - first).norm()
    with pytest.raises(ValueError, match="vectors"):
        nunatak.Muon(ours)


def test_muon_leaves_embeddings_outputs_and_depthwise_kernels_to_adamw():
    task = make_task(model="hc_ctc", att_rate=0.3, inter_layers=(1,))
    hidden = hidden_matrices(task)
    left = {name for name, p in task.model.named_parameters() if p.ndim > 1 and p not in hidden}
    assert {name.removesuffix(".weight") for name in left} == {
        "encoder.subsampling.first",
        "encoder.layers.0.convolution.depthwise",
        "encoder.layers.1.convolution.depthwise",
        "output",
        "decoder.embedding",
        "decoder.output",
        "inner.inter_outputs.0",
        "inner.feedbacks.0",
    }


def test_scaled_adam_moves_each_tensor_by_the_same_share_and_a_scalar_by_a_tenth():
    weights = [
        nn.Parameter(torch.full(s, size)) for s, size in [((8,), 0.01), ((8,), 2.0), ((), 5.0)]
    ]
    optimizer = nunatak.ScaledAdam(weights, lr=0.05)
    for weight, gradient in zip(weights, (3.0, 0.002, 7.0), strict=True):
        weight.grad = torch.full_like(weight, gradient)
    optimizer.step()  # The momentum lets a tenth of the first step through.
    found = [weight.mean().item() for weight in weights]
    assert found == pytest.approx([0.01 * 0.995, 2.0 * 0.995, 5.0 - 0.0005], rel=1e-6)


def test_scaled_adam_limits_sizes_and_clips_a_spike():
    weight, scalar = nn.Parameter(torch.ones(50)), nn.Parameter(torch.tensor(9.9))
    optimizer = nunatak.ScaledAdam([weight, scalar], lr=0.05)
    for _ in range(150):  # The gradient asks both to grow without end.
        weight.grad, scalar.grad = -torch.ones(50), torch.tensor(-1.0)
        optimizer.step()
    assert weight.max() < 4.5 and scalar == 10
    weight.grad *= 1e6
    optimizer.step()
    assert optimizer.state[weight]["mean_square"].max() < 1.2


@pytest.mark.parametrize(
    ("step", "epoch", "factor"),
    [(250, 1, 0.75 * (1 + 1 / 900) ** -0.25), (7500, 1, 2**-0.25), (15000, 8, 5**-0.5)],
)
def test_eden_follows_its_formula(step, epoch, factor):
    schedule = nunatak.Schedule(nunatak.ScheduleConfig(schedule="eden", warmup_steps=500))
    progress = nunatak.Progress(step=step, epochs=epoch - 0.3, share=0.5, epoch=epoch)
    assert schedule.factor(progress) == pytest.approx(factor)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("model", ["ctc", "sc_ctc", "deepspeech", "deepspeech2", "tts"])
def test_they_lower_the_loss_of_every_model(name, model):
    task = make_tts_task() if model == "tts" else make_task(model=model)
    batch, losses = make_batch(SHAPES[0], 1), []
    updater = updater_for(task, name)
    for _ in range(25):
        task.zero_grad()
        losses.append(sum(task(batch).values()))
        losses[-1].backward()
        updater.update(1, GOOD)
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("name", NAMES)
def test_a_run_resumes_exactly(work, name):
    flags = ["--optimizer", name, "--schedule", "eden", "--max-steps", 13, "--save-every-n", 6]
    assert train_here(work, *flags) == 0
    (work / "again").mkdir()
    shutil.copy(work / "exp/checkpoint-6.pt", work / "again")
    assert train_here(work, *flags, "--exp-dir", work / "again") == 0
    assert same_weights(work / "exp", work / "again")
    first = next(iter(read_records(work / "exp/metrics.jsonl")))
    assert first["lr"] == pytest.approx((0.045 if name == "scaled-adam" else 0.003) * 2 / 3)


def test_a_rate_does_not_carry_over_between_scaled_adam_and_the_others(tmp_path):
    def rate(*flags):
        settings, _ = parse_train_flags(librispeech(), None, train_flags(tmp_path, *flags))
        return settings[nunatak.OptimizerConfig].lr

    (tmp_path / "own.yaml").write_text(f"base: {MICRO}\noptimizer: scaled-adam\nlr: 0.02\n")
    assert rate("--optimizer", "muon") == 0.003
    assert rate("--optimizer", "scaled-adam") == 0.045
    assert rate("--optimizer", "scaled-adam", "--lr", 0.01) == 0.01
    assert rate("--config", tmp_path / "own.yaml") == 0.02
    assert rate("--config", tmp_path / "own.yaml", "--optimizer", "adamw") == 0.001
    for flags in (["--optimizer", "scaled-adam", "--weight-decay", 0.1], ["--warmup-start", 0.1]):
        with pytest.raises(nunatak.UserError, match="has no effect"):
            rate(*flags)
