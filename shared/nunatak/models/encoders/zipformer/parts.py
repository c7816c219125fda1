"""The small parts that the paper introduces: Swoosh, BiasNorm, the bypass and downsampling."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.base import divide_up
from nunatak.models.encoders.zipformer.regularizers import Rates, keep_in_range
from nunatak.models.layers import length_mask
from nunatak.runtime.precision import without_autocast

_SWOOSH_SLOPE = 0.08
_MOST_LOG_SCALE = 1.5


def _swoosh(x: Tensor, shifted: Tensor, offset: float) -> Tensor:
    # CUDA's autocast would widen softplus to fp32, and these are the model's largest tensors.
    with without_autocast(x.device):
        return F.softplus(shifted).sub_(x, alpha=_SWOOSH_SLOPE).sub_(offset)


class _Swoosh(torch.autograd.Function):
    """Keeps one tensor for the backward pass, which then takes two kernels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shift: float, offset: float) -> Tensor:
        ctx.save_for_backward(shifted := x - shift)
        return _swoosh(x, shifted, offset)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # The two numbers are the default beta and threshold of F.softplus.
        of_softplus = torch.ops.aten.softplus_backward(gradient, *ctx.saved_tensors, 1, 20)
        return of_softplus.sub_(gradient, alpha=_SWOOSH_SLOPE), None, None


def _apply_swoosh(x: Tensor, shift: float, offset: float) -> Tensor:
    return _Swoosh.apply(x, shift, offset) if x.requires_grad else _swoosh(x, x - shift, offset)


def swoosh_r(x: Tensor) -> Tensor:
    """log(1 + exp(x - 1)) - 0.08 x - 0.313261687, which passes through the origin."""
    return _apply_swoosh(x, 1.0, 0.313261687)


def swoosh_l(x: Tensor) -> Tensor:
    """log(1 + exp(x - 4)) - 0.08 x - 0.035, for units that are off most of the time."""
    return _apply_swoosh(x, 4.0, 0.035)


def small_linear(inputs: int, outputs: int, scale: float, *, bias: bool = True) -> nn.Linear:
    """A linear layer whose weights start at `scale` times the usual size."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    with torch.no_grad():
        layer.weight.mul_(scale)
    if bias:
        nn.init.uniform_(layer.bias, -0.1 * scale, 0.1 * scale)
    return layer


class BiasNorm(nn.Module):
    """x / RMS(x - bias) * exp(log_scale). Unlike layer norm, it keeps some scale information."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(1e-4 * torch.randn(dim))

    def forward(self, x: Tensor) -> Tensor:
        log_scale: Tensor = self.log_scale
        if self.training:
            log_scale = keep_in_range(log_scale, -_MOST_LOG_SCALE, _MOST_LOG_SCALE)
        mean_square = (x - self.bias).square().mean(dim=-1, keepdim=True)
        return x * (mean_square.rsqrt() * log_scale.exp())


class Bypass(nn.Module):
    """Mixes a module's input with its output, with a learned weight per channel."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((dim,), 0.5))

    def forward(
        self, before: Tensor, after: Tensor, rates: Rates | None, kept: Tensor | None = None
    ) -> Tensor:
        """A row whose value in `kept`, (rows, 1, 1), is zero stays as it was `before`."""
        scale = self.scale if rates is None else keep_in_range(self.scale, rates.least_bypass, 1.0)
        return torch.addcmul(before, after - before, scale if kept is None else scale * kept)


class Downsample(nn.Module):
    """Turns each group of `factor` frames into their mean, with weights that are learned."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.logits = nn.Parameter(torch.zeros(factor))

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Each utterance's own last frame fills up its last group, whatever the padding holds."""
        rows, frames, dim = x.shape
        filled = divide_up(frames, self.factor) * self.factor
        last = x.gather(1, (lengths - 1)[:, None, None].expand(rows, 1, dim))
        x = F.pad(x, (0, 0, 0, filled - frames))
        x = torch.where(length_mask(lengths, filled)[:, :, None], x, last)
        weights = self.logits.softmax(dim=0)[:, None]
        return (x.reshape(rows, -1, self.factor, dim) * weights).sum(dim=2)


def upsample(x: Tensor, factor: int, frames: int) -> Tensor:
    """Repeat each frame of (rows, frames, dim) `factor` times, and keep the first `frames`."""
    return x[:, :, None].expand(-1, -1, factor, -1).flatten(1, 2)[:, :frames]
