"""Muon (Jordan et al., 2024): SGD with orthogonalised momentum.

The update is scaled to AdamW's RMS (Liu et al., 2025, arXiv:2502.16982), so one learning rate and
weight decay serve both. AdamW trains everything but the hidden layers' matrices.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from nunatak.runtime.precision import PrecisionConfig
from nunatak.training.optim.batched import (
    BatchedOptimizer,
    add_to_each,
    by_shape,
    gradient_of,
    stacked_gradients,
)

# Each Newton-Schulz step maps a singular value s to a * s + b * s**3 + c * s**5.
COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
ADAMW_UPDATE_RMS = 0.2  # typical RMS of AdamW's update at a learning rate of 1


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of (count, rows, columns) to between about 0.7 and 1.2."""
    if matrices.size(1) > matrices.size(2):  # The products are cheapest over the shorter side.
        return orthogonalize(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if PrecisionConfig().format_on(x.device) == "bf16":  # The result need not be exact.
        x = x.bfloat16()
    a, b, c = COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


class Muon(BatchedOptimizer):
    """A group with `"orthogonal": False` is trained by AdamW, with `betas` and `eps`.

    In the other groups a convolution's kernel counts as a matrix with a row for each output.
    """

    name = "muon"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
    ) -> None:
        shared = {"lr": lr, "weight_decay": weight_decay, "orthogonal": True}
        super().__init__(params, shared | {"momentum": momentum, "betas": betas, "eps": eps})
        for group in self.param_groups:
            if group["orthogonal"] and any(p.ndim < 2 for p in group["params"]):
                raise ValueError('Muon takes vectors only in a group with "orthogonal": False.')

    def _update(self, group: dict[str, Any], parameters: list[Tensor], is_good: Tensor) -> None:
        if not group["orthogonal"]:
            return self._update_as_adamw(group, parameters, is_good)
        taken = is_good.to(parameters[0].dtype)
        lr, gradient_weight = group["lr"] * taken, (1 - group["momentum"]) * taken
        torch._foreach_mul_(parameters, 1 - lr * group["weight_decay"])
        for stack in by_shape(parameters):
            gradient = stacked_gradients(stack, is_good).view(len(stack), len(stack[0]), -1)
            momentum = self._state_of(stack[0], momentum=gradient.shape)["momentum"]
            momentum.lerp_(gradient, gradient_weight)
            direction = orthogonalize(gradient.lerp_(momentum, group["momentum"]))  # Nesterov's
            # An orthogonal matrix has an RMS of one over the root of its longer side.
            size = ADAMW_UPDATE_RMS * math.sqrt(max(direction.shape[1:]))
            add_to_each(stack, direction.mul_(-size * lr))

    def _update_as_adamw(
        self, group: dict[str, Any], parameters: list[Tensor], is_good: Tensor
    ) -> None:
        states = [self._state_of(parameter, steps=()) for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if "mean" not in state:  # The fused kernel needs the parameter's own memory layout.
                state.update(
                    mean=torch.zeros_like(parameter), mean_square=torch.zeros_like(parameter)
                )
        adamw(
            params=parameters,
            grads=[gradient_of(parameter) for parameter in parameters],
            exp_avgs=[state["mean"] for state in states],
            exp_avg_sqs=[state["mean_square"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["steps"] for state in states],
            fused=True,
            found_inf=(~is_good).float(),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
