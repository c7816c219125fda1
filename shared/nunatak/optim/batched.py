"""What ScaledAdam and Muon share: work on stacks of tensors, and steps skipped on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def by_shape(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Sort the tensors into lists of one shape each, in the order in which the shapes appear."""
    lists: dict[torch.Size, list[Tensor]] = {}
    for parameter in parameters:
        lists.setdefault(parameter.shape, []).append(parameter)
    return list(lists.values())


def gradient_of(parameter: Tensor) -> Tensor:
    """A parameter that the loss did not reach has a gradient of zero, so its stack stays whole."""
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def stacked_gradients(parameters: Sequence[Tensor], is_good: Tensor) -> Tensor:
    """Return (tensors, values of each). After a bad step it is all zeros, so no NaN gets in."""
    stack = torch.stack([gradient_of(parameter) for parameter in parameters])
    return stack.reshape(len(parameters), -1).masked_fill_(~is_good, 0)


def add_to_each(parameters: list[Tensor], changes: Tensor) -> None:
    """Add to each parameter its row of `changes`."""
    torch._foreach_add_(parameters, changes.reshape(-1, *parameters[0].shape).unbind())


class BatchedOptimizer(torch.optim.Optimizer):
    """An optimiser that never reads a tensor on the host, not even to skip a bad step.

    A stack's state is kept under its first parameter. torch moves that state to the parameter's
    device, counters included, as long as none of them is named `step`.
    """

    name: str  # This is its value of --optimizer.
    _step_supports_amp_scaling = True  # With this, Updater and GradScaler set `found_inf`.

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every group, unless `self.found_inf` holds a value other than zero."""
        with torch.enable_grad():
            loss = closure() if closure else None
        found_inf, loss_scale = (getattr(self, name, None) for name in ("found_inf", "grad_scale"))
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.requires_grad]:
                if loss_scale is not None:
                    torch._foreach_div_([gradient_of(p) for p in parameters], loss_scale)
                faults = parameters[0].new_zeros(()) if found_inf is None else found_inf
                self._update(group, parameters, is_good=faults.reshape(()) == 0)
        return loss

    def _update(self, group: dict[str, Any], parameters: list[Tensor], is_good: Tensor) -> None:
        """If `is_good` is false, this must allocate its state and otherwise change nothing."""
        raise NotImplementedError

    def _state_of(self, parameter: Tensor, **shapes: Sequence[int]) -> dict[str, Tensor]:
        """Return the state under `parameter`, in which each of the named tensors begins as zero."""
        state = self.state[parameter]
        for name, shape in shapes.items():
            if name not in state:
                state[name] = parameter.new_zeros(shape)
        return state
