"""Balancer and Whiten (Yao et al., 2024, appendix A.3), in a form that a CUDA graph can replay.

Both leave an activation as it is, and add to its gradient on randomly chosen steps. A Balancer
keeps each channel's fraction of positive values and its mean absolute value in range. Whiten keeps
a few directions from taking most of the variance.

The limits and the random gates are tensors on the device, so the same kernels run at every step.
Statistics cover real frames only, and padding gets no gradient.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# A schedule is a constant, or (first value, last value, the progress at which it is reached).
# Progress is the fraction of --regularizer-steps that has passed.
Schedule = float | tuple[float, float, float]


class _BalancerLimits(NamedTuple):
    min_positive: Schedule = 0.05
    max_positive: Schedule = 0.95
    min_abs: Schedule = 0.2
    max_abs: Schedule = 100.0
    probability: Schedule = (0.5, 0.125, 0.4)


class _WhitenLimits(NamedTuple):
    max_metric: Schedule
    strength: float = 0.01  # The penalty's norm, as a fraction of the gradient's.


# The values are icefall's, by the place where they apply.
BALANCERS = {
    "first_subsampling": _BalancerLimits(max_abs=1.0),
    "later_subsampling": _BalancerLimits(max_abs=4.0),
    "convnext_output": _BalancerLimits(0.4, 0.6, 1.0, 6.0),
    "hidden": _BalancerLimits(0.3, 1.0, 0.75, 5.0),
    "keys": _BalancerLimits(0.4, 0.6, 0.0, 100.0, 0.025),
    "nonlinear_gate": _BalancerLimits((0.25, 0.05, 1), (0.75, 0.95, 1), 0.5, 5.0),
    "nonlinear_output": _BalancerLimits(0.3, 0.7, (0.004, 0.02, 0.2), 100.0, 0.05),
    "convolution_gate": _BalancerLimits((0.05, 0.025, 0.4), 1.0, 1.5, (5.0, 10.0, 0.4)),
    "depthwise": _BalancerLimits((0.1, 0.05, 0.4), 1.0, (0.2, 0.5, 1), 10.0),
    "middle_feed_forward": _BalancerLimits(0.3, 0.7, (0.0, 0.1, 0.2), 2.0, 0.05),
    "last_feed_forward": _BalancerLimits(0.3, 0.7, (0.0, 0.2, 0.2), 4.0, 0.05),
    "before_norm": _BalancerLimits(0.45, 0.55, 0.2, 4.0),
    "layer_output": _BalancerLimits(0.45, 0.55, 0.1, 4.0),
    "predictor": _BalancerLimits(0.0, 1.0, 0.5, 1.0, 0.05),
}
WHITENS = {
    "convnext_output": _WhitenLimits(5.0),
    "front_end_output": _WhitenLimits((4.0, 8.0, 1), 0.02),
    "keys": _WhitenLimits((3.0, 6.0, 1), 0.025),
    "nonlinear_values": _WhitenLimits((5.0, 10.0, 1)),
    "nonlinear_output": _WhitenLimits((5.0, 15.0, 1)),
    "attention_output": _WhitenLimits((7.5, 22.5, 1)),
    "depthwise": _WhitenLimits((7.5, 15.0, 1)),
    "feed_forward_output": _WhitenLimits((7.5, 15.0, 1)),
    "layer_output": _WhitenLimits((4.0, 12.0, 1)),
}
_BALANCER_ROWS = {place: row for row, place in enumerate(BALANCERS)}
_WHITEN_ROWS = {place: row for row, place in enumerate(WHITENS)}

_BALANCER_STRENGTH = 0.04  # The RMS of the relative change to a channel's gradient.
# icefall's rate while the limit is exceeded. Below the limit it checks less often, to save time.
_WHITEN_PROBABILITY = 0.25
# For a normal distribution, these give RMS from mean absolute value, and roughly mean over standard
# deviation from the logit of the fraction of positive values.
_RMS_PER_ABS, _MEAN_PER_LOGIT = math.sqrt(math.pi / 2), 0.8139535143 / 2
_TINY = 1e-20
_LEAST_RELATIVE_VARIANCE = 1e-6  # Below this fraction of the mean square, a variance is rounding.


def _gate(probability: Tensor | float, device: torch.device) -> Tensor:
    return torch.rand((), device=device) >= 1 - probability


def _frame_weights(x: Tensor, is_real: Tensor) -> Tensor:
    """Weights that broadcast over `x`, and sum to one over each channel's real values."""
    bins = x.size(2) if x.dim() == 4 else 1
    weights = is_real / (is_real.sum() * bins).clamp(min=1)
    return weights[..., None] if x.dim() == 4 else weights


class _Balance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, is_real: Tensor, limits: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(x, is_real, limits, gate)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        x, is_real, limits, gate = ctx.saved_tensors
        axes, weighted = tuple(range(x.dim() - 1)), x * _frame_weights(x, is_real)
        mean, square = weighted.sum(axes), (weighted * x).sum(axes).clamp(min=_TINY)
        variance = torch.maximum(square - mean * mean, _LEAST_RELATIVE_VARIANCE * square)
        deviation = variance.sqrt()
        ratio, rms = mean / deviation, square.sqrt()
        # The penalty is the distance of `ratio` and of log(rms) from their ranges. Its gradient is
        # proportional to level + tilt * (x - mean) / deviation, whose RMS is hypot(level, tilt).
        of_ratio = (ratio - ratio.clamp(limits[0], limits[1])).sign()
        of_rms = (rms - rms.clamp(limits[2], limits[3])).sign() * variance / square
        level, tilt = of_ratio + of_rms * ratio, of_rms - of_ratio * ratio
        scale = _BALANCER_STRENGTH * gate / torch.hypot(level, tilt).clamp(min=_TINY)
        push = torch.addcmul(scale * (level - tilt * ratio), x, scale * tilt / deviation)
        return torch.addcmul(gradient, gradient.abs(), push).to(gradient.dtype), None, None, None


class _Whiten(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, is_real: Tensor, limit: Tensor, strength: Tensor, groups: int
    ) -> Tensor:
        ctx.save_for_backward(x, is_real, limit, strength)
        ctx.groups = groups
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        x, is_real, limit, strength = ctx.saved_tensors
        weights, channels = _frame_weights(x, is_real), x.size(-1)
        mean = (x * weights).sum(tuple(range(x.dim() - 1)))
        # The two products stay in bf16, for speed. fp16 lacks the range for them.
        dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
        centred = ((x - mean) * weights.sqrt()).to(dtype)  # It becomes (groups, frames, width).
        centred = centred.reshape(-1, ctx.groups, channels // ctx.groups).transpose(0, 1)
        covariance = (centred.mT @ centred).float()
        identity = torch.eye(covariance.size(1), device=x.device)
        trace, squares = (covariance * identity).sum(), covariance.square().sum()
        # The metric is the eigenvalues' mean square over their squared mean, and 1 if x is white.
        exceeds = channels * squares > limit * trace.square()
        direction = covariance * (trace / (squares + _TINY)) - identity
        penalty = (centred @ direction.to(dtype)).transpose(0, 1).reshape(x.shape)
        norms = [torch.linalg.vector_norm(t, dtype=torch.float32) for t in (gradient, penalty)]
        scale = strength * exceeds * norms[0] / (norms[1] + _TINY)
        return torch.addcmul(gradient, penalty, scale).to(gradient.dtype), None, None, None, None


class Balancing(NamedTuple):
    """One step's limits, and the frames that they apply to. `OFF` runs no operator.

    An activation is (rows, frames, channels) or (rows, frames, bins, channels).
    """

    # (places, 5): min and max of mean / std, min and max RMS, and the probability
    balancer_limits: Tensor | None = None
    whiten_limits: Tensor | None = None  # (places,)
    is_real: Tensor | None = None  # (rows, frames or 1, 1)

    @property
    def is_on(self) -> bool:
        return self.is_real is not None

    def over(self, is_real: Tensor) -> "Balancing":
        """The same, for those frames of its rows that `is_real`, (rows, frames, 1), marks."""
        if self.is_real is None:
            return self
        return Balancing(self.balancer_limits, self.whiten_limits, self.is_real & is_real)

    def balance(self, x: Tensor, place: str) -> Tensor:
        if self.balancer_limits is None:
            return x
        limits = self.balancer_limits[_BALANCER_ROWS[place]]
        return _Balance.apply(x, self.is_real, limits, _gate(limits[4], x.device))

    def whiten(self, x: Tensor, place: str, groups: int = 1) -> Tensor:
        if self.whiten_limits is None:
            return x
        strength = WHITENS[place].strength * _gate(_WHITEN_PROBABILITY, x.device)
        limit = self.whiten_limits[_WHITEN_ROWS[place]]
        return _Whiten.apply(x, self.is_real, limit, strength, groups)


OFF = Balancing()


def _as_line(schedule: Schedule) -> tuple[float, float, float]:
    return schedule if isinstance(schedule, tuple) else (schedule, schedule, 1.0)


def _values_at(lines: Tensor, progress: Tensor | float) -> Tensor:
    first, last, end = lines.unbind(-1)
    return torch.lerp(first, last, (progress / end).clamp(max=1))


class BalancingSchedule(nn.Module):
    """Holds the schedules on the device. It adds nothing to a state dict."""

    balancers: Tensor
    whitens: Tensor

    def __init__(self) -> None:
        super().__init__()
        balancers = [[_as_line(each) for each in limits] for limits in BALANCERS.values()]
        whitens = [_as_line(limits.max_metric) for limits in WHITENS.values()]
        self.register_buffer("balancers", torch.tensor(balancers), persistent=False)
        self.register_buffer("whitens", torch.tensor(whitens), persistent=False)

    def forward(self, progress: Tensor | float, is_real: Tensor) -> Balancing:
        """`is_real` marks the rows, (rows, 1, 1), or the frames, (rows, frames, 1), that count."""
        positive, size, probability = _values_at(self.balancers, progress).split([2, 2, 1], dim=1)
        # A fraction of 0 or 1 gives icefall's finite bound, at a logit of about 23.
        logit = (positive + 5e-11).log() - (1 - positive + 5e-11).log()
        limits = torch.cat([_MEAN_PER_LOGIT * logit, _RMS_PER_ABS * size, probability], dim=1)
        return Balancing(limits, _values_at(self.whitens, progress), is_real)
