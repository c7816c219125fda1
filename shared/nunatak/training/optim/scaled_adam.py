"""ScaledAdam (Yao et al., 2024, arXiv:2310.11230, section 3.5), with icefall's constants.

A tensor's update is Adam's times that tensor's RMS, so all tensors have the same relative change. A
second, smaller update learns the RMS itself. The step counters are on the device, so periodic
updates are computed at every step and selected with `where`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nunatak.training.optim.batched import (
    BatchedOptimizer,
    add_to_each,
    by_shape,
    stacked_gradients,
)

SCALAR_LR_SCALE = 0.1  # learning-rate multiplier for scalars and for each tensor's RMS
MIN_RMS, MAX_RMS, MAX_SCALAR = 1e-5, 3.0, 10.0
MAX_GROWTH = 0.1  # maximum relative change of a tensor's RMS in one update
SIZE_PERIOD = 4  # steps between updates of the RMS
CLIP_PERIOD = 100  # steps between updates of the clipping threshold, from their gradient norms
EARLY_CLIP_STEPS = (10, 20, 40)  # These steps set a first threshold, which is twice as lenient.


class ScaledAdam(BatchedOptimizer):
    """Gradients are clipped to `clipping_scale` times their recent median norm, in each group."""

    name = "scaled-adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.045,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
        clipping_scale: float = 2.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "clipping_scale": clipping_scale}
        super().__init__(params, defaults)

    def _update(self, group: dict[str, Any], parameters: list[Tensor], is_good: Tensor) -> None:
        stacks = by_shape(parameters)
        counts = [len(stack) for stack in stacks]
        state = self._group_state(stacks)
        weights = [torch.stack(stack).reshape(len(stack), -1) for stack in stacks]
        gradients = [stacked_gradients(stack, is_good) for stack in stacks]

        # From here to the loop, each vector has one value for each tensor of the group.
        steps, is_scalar = state["steps"], state["num_values"] == 1
        rms_now = torch.cat([each.norm(dim=1) for each in weights]) / state["num_values"].sqrt()
        norms = torch.cat([each.norm(dim=1) for each in gradients])
        scaled_norm = (norms * state["rms"].where(~is_scalar, SCALAR_LR_SCALE)).norm()
        torch._foreach_mul_(gradients, _clipping(group, state, scaled_norm, is_good))

        resizes = is_good & (steps % SIZE_PERIOD == SIZE_PERIOD - 1)
        state["rms"].copy_(rms_now.where(resizes | (is_good & (steps == 0)), state["rms"]))
        size_gradient = torch.cat(list(map(torch.linalg.vecdot, weights, gradients)))
        growth = _growth(group, state, size_gradient, resizes).where(~is_scalar, 0)
        rates = group["lr"] * state["rms"].clamp(min=MIN_RMS).where(~is_scalar, SCALAR_LR_SCALE)

        # A bad step has weight zero in the moving averages, which leaves them unchanged.
        taken = is_good.to(steps.dtype)
        momentum_weight, square_weight = (taken * (1 - beta) for beta in group["betas"])
        # No bias correction for the first moment, and only early on for the second.
        correction = 1 - group["betas"][1] ** (steps + 1)
        correction = correction.where(correction < 0.99, 1)
        for stack, weight, gradient, rate, grows_by in zip(
            stacks, weights, gradients, rates.split(counts), growth.split(counts), strict=True
        ):
            moments = self._state_of(stack[0], mean_square=weight.shape, momentum=weight.shape)
            moments["mean_square"].lerp_(gradient.square(), square_weight)
            gradient /= (moments["mean_square"] / correction).sqrt_().add_(group["eps"])
            change = weight.mul_(grows_by[:, None]).addcmul_(gradient, rate[:, None], value=-1)
            add_to_each(stack, moments["momentum"].lerp_(change, momentum_weight) * taken)
            if stack[0].numel() == 1:
                _limit_scalars(stack, is_good)
        steps += taken

    def _group_state(self, stacks: list[list[Tensor]]) -> dict[str, Tensor]:
        first, each = stacks[0][0], (sum(map(len, stacks)),)
        state = self._state_of(
            first,
            steps=(),
            rms=each,
            size_gradient_sum=each,
            size_gradient_squares=each,
            size_mean_square=each,
            recent_norms=(CLIP_PERIOD,),
            clip_threshold=(),
        )
        if "num_values" not in state:
            state["num_values"] = first.new_tensor([p.numel() for stack in stacks for p in stack])
        return state


def _clipping(
    group: dict[str, Any], state: dict[str, Tensor], norm: Tensor, is_good: Tensor
) -> Tensor:
    """Record this step's gradient norm, and return the clipping factor. Step 0 is not clipped."""
    steps, recent, threshold = state["steps"], state["recent_norms"], state["clip_threshold"]
    counts = is_good & (steps > 0)
    is_slot = torch.arange(CLIP_PERIOD, device=steps.device) == steps % CLIP_PERIOD
    recent.copy_(norm.where(counts & is_slot, recent))
    # The slots that are still empty hold zeros, which sort to the front.
    filled = steps.clamp(min=1, max=CLIP_PERIOD).long()
    median = recent.sort().values.gather(0, (CLIP_PERIOD - filled + filled // 4 * 2)[None])[0]
    is_early = torch.stack([steps == step for step in EARLY_CLIP_STEPS]).any()
    renewed = group["clipping_scale"] * (2 * median).where(is_early, median)
    threshold.copy_(renewed.where(counts & (is_early | (steps % CLIP_PERIOD == 0)), threshold))
    return (threshold / norm).clamp(max=1).where(threshold > 0, 1)  # Zero is no threshold yet.


def _growth(
    group: dict[str, Any], state: dict[str, Tensor], size_gradient: Tensor, resizes: Tensor
) -> Tensor:
    """Return each tensor's relative growth, which is zero unless `resizes` is true.

    It is Adam without momentum on the log of the RMS, over the steps since the last such update.
    """
    total = state["size_gradient_sum"].add_(size_gradient)
    squares = state["size_gradient_squares"].add_(size_gradient.square())
    beta = group["betas"][1] ** SIZE_PERIOD
    mean_square = state["size_mean_square"].lerp_(squares / SIZE_PERIOD, resizes * (1 - beta))
    correction = 1 - beta ** ((state["steps"] + 1) / SIZE_PERIOD)
    rate = group["lr"] * SCALAR_LR_SCALE * correction.sqrt()
    growth = (-rate * total / (mean_square.sqrt() + group["eps"])).clamp(-MAX_GROWTH, MAX_GROWTH)
    growth = growth.where(state["rms"] >= MIN_RMS, 0).minimum(MAX_RMS / state["rms"] - 1)
    total.masked_fill_(resizes, 0)
    squares.masked_fill_(resizes, 0)
    return growth.where(resizes, 0)


def _limit_scalars(scalars: list[Tensor], is_good: Tensor) -> None:
    values = torch.stack(scalars)
    limited = values.clamp(-MAX_SCALAR, MAX_SCALAR).where(is_good, values)
    torch._foreach_copy_(scalars, limited.unbind())
