"""What the Zipformer does in training only, in a form that a CUDA graph can replay.

Every rate is a tensor that is computed from the step on the device, and every random choice is a
mask that torch draws. So the same kernels run at every step, and the seed alone decides the draws.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nunatak.models.encoders.zipformer.config import ZipformerConfig

_USUAL_DROPOUT = 0.1  # At this --dropout the rates are icefall's. Below it they shrink with it.
_WARM_UP = 0.2  # This fraction of --regularizer-steps is the warm-up, in which most rates fall.
_RETURN_FACTOR = -0.2  # A gradient that would take a parameter further out of range gets this.


class Rates(NamedTuple):
    """The regularisers' strengths at one step. All but `least_bypass` are probabilities."""

    dropout: Tensor  # It drops the same channels in all frames of an utterance.
    skip_mixing: Tensor  # An utterance skips a layer's attention, or one of its convolutions.
    skip_feed_forward: Tensor
    skip_layer: Tensor  # (layers of the encoder,)
    skip_convnext: Tensor
    skip_positions: Tensor  # An utterance's attention weights ignore distance.
    uniform_attention: Tensor  # The non-linear attention takes a plain mean over the frames.
    position_dropout: Tensor
    mask_channels: Tensor  # An utterance loses the channels above --encoder-unmasked-dim.
    least_bypass: Tensor  # Lower limit on a bypass's weight of the module's output.


def _piecewise_linear(x: Tensor, *points: tuple[float, float]) -> Tensor:
    """The line through the (x, y) points, which stays level before the first and after the last."""
    y = torch.full_like(x, points[0][1])
    for (x_from, y_from), (x_to, y_to) in pairwise(points):
        y = y + (y_to - y_from) * ((x - x_from) / (x_to - x_from)).clamp(0, 1)
    return y


def progress_at(step: Tensor, config: ZipformerConfig) -> Tensor:
    """The elapsed fraction of --regularizer-steps. With 0, all schedules are at their end."""
    steps = config.regularizer_steps
    return step.float() / steps if steps else torch.full_like(step, torch.inf)


def rates_at(progress: Tensor, config: ZipformerConfig) -> Rates:
    strength = min(config.dropout / _USUAL_DROPOUT, 1.0)

    def rate(*points: tuple[float, float]) -> Tensor:
        return _piecewise_linear(progress, *((x, strength * y) for x, y in points))

    # The layers stop being skipped one after another, from the lowest to the highest.
    skip_layer, turn = [], _WARM_UP / (len(config.stacks) + 1)
    for number, stack in enumerate(config.stacks, 1):
        final, share = 0.035 * stack.downsampling_factor**0.5, turn / stack.num_encoder_layers
        for layer in range(stack.num_encoder_layers):
            start = number * turn + layer * share
            skip_layer.append(rate((start, 0.5), (start + share, final)))
    return Rates(
        dropout=(config.dropout + rate((0, 0.2), (1, 0))).clamp(max=0.9),
        skip_mixing=rate((0, 0.2), (_WARM_UP, 0.05), (0.8, 0)),
        skip_feed_forward=rate((0, 0.1), (_WARM_UP, 0.01), (2.5, 0)),
        skip_layer=torch.stack(skip_layer),
        skip_convnext=rate((0, 0.2), (1, 0.015)),
        skip_positions=rate((0, 0.5), (_WARM_UP, 0)),
        uniform_attention=rate((0, 0.25), (_WARM_UP, 0.025)),
        position_dropout=rate((0, 0.15)),
        mask_channels=rate((0, 0.125)),
        least_bypass=_piecewise_linear(progress, (0, 0.9), (1, 0.2)),
    )


def kept_rows(x: Tensor, rate: Tensor) -> Tensor:
    """A factor for each row of `x` that is 0 with probability `rate`, and otherwise 1."""
    shape = (x.size(0),) + (1,) * (x.dim() - 1)
    return (torch.rand(shape, device=x.device) >= rate).to(x.dtype)


def drop_channels(x: Tensor, rate: Tensor) -> Tensor:
    """Dropout on (rows, frames, channels), with one mask for all frames of a row."""
    is_kept = torch.rand(x.size(0), 1, x.size(2), device=x.device) >= rate
    return x * (is_kept / (1 - rate)).to(x.dtype)


class _KeepInRange(torch.autograd.Function):
    """Leaves a parameter's value alone, and turns back a gradient that leads further outside."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, is_low: Tensor, is_high: Tensor) -> Tensor:
        ctx.save_for_backward(is_low, is_high)
        return parameter.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        is_low, is_high = ctx.saved_tensors
        leads_outside = torch.where(gradient > 0, is_low, is_high)
        return torch.where(leads_outside, _RETURN_FACTOR * gradient, gradient), None, None


def keep_in_range(parameter: Tensor, low: Tensor | float, high: float) -> Tensor:
    """Return the parameter, which training will then bring between `low` and `high`.

    A clamp would change what imported weights compute, and leave a value outside with no gradient.
    """
    return _KeepInRange.apply(parameter, parameter < low, parameter > high)
