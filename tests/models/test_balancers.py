"""Balancer and Whiten against autograd on the paper's penalties, and inside a Zipformer."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from nunatak.models import balancers
from nunatak.models.balancers import OFF, BalancingSchedule
from support.fast_paths import make_batch, make_task
from support.small_models import CAUSAL_ZIPFORMER, TRANSDUCER, ZIPFORMER

LENGTHS = torch.tensor([40, 17, 0])
IS_REAL = (torch.arange(40) < LENGTHS[:, None])[:, :, None]


@pytest.fixture
def open_gates(monkeypatch):
    monkeypatch.setattr(balancers, "_gate", lambda _, device: torch.ones((), dtype=torch.bool))


def through(apply, x):
    """The gradient that arrives on the real frames, the one that leaves, and that of padding."""
    x, real = x.clone().requires_grad_(), IS_REAL[:, :, 0]
    arriving = torch.randn_like(x) * IS_REAL
    y = apply(x)
    assert torch.equal(y, x)
    y.backward(arriving)
    assert not x.grad[~real].any()
    return arriving[real], x.grad[real]


@pytest.mark.parametrize("seed", range(3))
def test_a_balancer_adds_the_gradient_of_the_distance_from_its_ranges(open_gates, seed):
    torch.manual_seed(seed)
    x = (torch.randn(3, 40, 32) + 0.3 * torch.randn(32)) * torch.logspace(-2, 1.5, 32)
    balancing = BalancingSchedule()(1.0, IS_REAL)
    arriving, found = through(lambda x: balancing.balance(x, "before_norm"), x)

    real = x[IS_REAL[:, :, 0]].double().requires_grad_()
    ratio, rms = real.mean(0) / real.std(0, correction=0), real.square().mean(0).sqrt()
    # These stand for 45 to 55 % of positive values, and a mean absolute value of 0.2 to 4.
    penalty = (ratio - ratio.clamp(-0.081668, 0.081668)).abs()
    penalty += (rms / rms.clamp(0.250663, 5.013257)).log().abs()
    assert 0 < (penalty == 0).sum() < 32
    (push,) = torch.autograd.grad(penalty.sum(), real)
    push = 0.04 * push / push.square().mean(0).sqrt().clamp(min=1e-9)
    torch.testing.assert_close(found, arriving + arriving.abs() * push.float())


@pytest.mark.parametrize(("progress", "applies"), [(0.0, True), (1.0, False)])
def test_whiten_adds_the_gradient_of_its_metric_above_the_limit(open_gates, progress, applies):
    torch.manual_seed(0)
    x = torch.randn(3, 40, 16) + 1.3 * torch.randn(3, 40, 1) + torch.randn(16)
    balancing = BalancingSchedule()(progress, IS_REAL)
    arriving, found = through(lambda x: balancing.whiten(x, "keys", groups=2), x)

    real = x[IS_REAL[:, :, 0]].requires_grad_()
    eigenvalues = torch.cat([torch.linalg.eigvalsh(part.T.cov()) for part in real.chunk(2, dim=1)])
    metric = eigenvalues.square().mean() / eigenvalues.mean().square()
    assert 3 < metric < 6  # The limit rises from 3 to 6.
    (penalty,) = torch.autograd.grad(metric, real)
    wanted = arriving + applies * 0.025 * penalty * arriving.norm() / penalty.norm()
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_whiten_holds_in_16_bits_with_small_values_and_a_scaled_loss(open_gates, dtype):
    torch.manual_seed(0)
    x, arriving = (
        1e-4 * (torch.randn(3, 40, 16) + 3 * torch.randn(3, 40, 1)),
        torch.randn(3, 40, 16),
    )
    added = []
    for each in (x.requires_grad_(), x.detach().to(dtype).requires_grad_()):
        gradient = (1000 * arriving * IS_REAL).to(each.dtype)
        BalancingSchedule()(0.0, IS_REAL).whiten(each, "keys").backward(gradient)
        added.append(each.grad.float() - gradient.float())
    assert (added[1] - added[0]).norm() < 0.1 * added[0].norm()


@pytest.mark.parametrize("value", [0.0, 3.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_constant_activation_keeps_its_gradient_in_bounds(open_gates, value, dtype):
    on = BalancingSchedule()(0.0, IS_REAL)
    x = torch.full((3, 40, 8), value, dtype=dtype)
    arriving, found = through(lambda x: on.whiten(on.balance(x, "keys"), "keys"), x)
    assert (found - arriving).norm() <= 0.07 * arriving.norm()


@pytest.mark.parametrize(("progress", "share"), [(0.0, 0.5), (0.4, 0.125)])
def test_the_gate_opens_on_a_scheduled_share_of_the_steps(progress, share):
    torch.manual_seed(0)
    balancing, x = BalancingSchedule()(progress, IS_REAL), torch.randn(3, 40, 2) + 5
    steps = [through(lambda x: balancing.balance(x, "before_norm"), x) for _ in range(300)]
    assert sum(not torch.equal(*step) for step in steps) / 300 == pytest.approx(share, abs=0.06)


def test_off_they_hand_back_their_input():
    x = torch.ones(1, 1, 1, requires_grad=True)
    assert OFF.over(IS_REAL).whiten(OFF.balance(x, "keys"), "keys") is x


def gradients(task, batch):
    loss = sum(task(batch).values())
    parameters = [p for p in task.parameters() if p.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, parameters)])


@pytest.mark.parametrize("sizes", [ZIPFORMER, CAUSAL_ZIPFORMER])
def test_they_change_gradients_but_no_weights_name_and_padding_plays_no_part(open_gates, sizes):
    plain, task = (make_task(**sizes | TRANSDUCER, balancers=on) for on in (False, True))
    task.load_state_dict(plain.state_dict())
    tight, padded = (make_batch((rows, 52), 1, cuts=3) for rows in (3, 5))
    features = F.pad(padded.features, (0, 0, 0, 24), value=7.0)
    padded = replace(padded, features=features, tokens=F.pad(padded.tokens, (0, 5)))
    found, size = gradients(task, tight), gradients(plain, tight).norm()
    assert (found - gradients(plain, tight)).norm() > 0.01 * size
    assert (found - gradients(task, padded)).norm() < 1e-4 * size
