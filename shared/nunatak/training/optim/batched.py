"""The base of ScaledAdam and Muon: updates on stacked tensors, and skipping without a host sync."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def by_shape(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group the tensors by shape, in order of first appearance."""
    lists: dict[torch.Size, list[Tensor]] = {}
    for parameter in parameters:
        lists.setdefault(parameter.shape, []).append(parameter)
    return list(lists.values())


def gradient_of(parameter: Tensor) -> Tensor:
    """A parameter that the loss did not reach has a gradient of zero, so its stack stays whole."""
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def stacked_gradients(parameters: Sequence[Tensor], is_good: Tensor) -> Tensor:
    """Return (tensors, numel). After a bad step it is all zeros, so no NaN reaches the state."""
    stack = torch.stack([gradient_of(parameter) for parameter in parameters])
    return stack.reshape(len(parameters), -1).masked_fill_(~is_good, 0)


def add_to_each(parameters: list[Tensor], changes: Tensor) -> None:
    """Add to each parameter its row of `changes`."""
    torch._foreach_add_(parameters, changes.reshape(-1, *parameters[0].shape).unbind())


class BatchedOptimizer(torch.optim.Optimizer):
    """An optimiser with no host sync, not even to skip a bad step.

    A stack's state is kept under its first parameter. torch moves that state to the parameter's
    device, counters included, as long as none of them is named `step`.
    """

    name: str  # its value of --optimizer
    _step_supports_amp_scaling = True  # With this, Updater and GradScaler set `found_inf`.
    # Everything that changes between steps is on the device, where a CUDA graph can read it.
    _inputs: Tensor | None = None  # (1 + groups,): `found_inf`, then each learning rate
    _replay: Callable[[], None] | None = None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every group, unless `self.found_inf` holds a value other than zero."""
        with torch.enable_grad():
            loss = closure() if closure else None
        if (loss_scale := getattr(self, "grad_scale", None)) is not None:
            parameters = [p for group in self.param_groups for p in group["params"]]
            torch._foreach_div_([p.grad for p in parameters if p.grad is not None], loss_scale)
        self._set_inputs(getattr(self, "found_inf", 0))
        if self._replay and self._captured_settings == self._settings():
            self._replay()
        else:
            self._update_groups()
        return loss

    def work_to_capture(self) -> Callable[[], None]:
        """The device's part of a step. Until the next `step`, running it changes nothing."""
        self._set_inputs(found_inf=1)
        return self._update_groups

    def use_graph(self, replay: Callable[[], None] | None) -> None:
        """Replay a capture of that work, for as long as only the learning rates change."""
        self._replay, self._captured_settings = replay, self._settings()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._replay = None  # The graph holds the addresses of the earlier state.

    def _settings(self) -> list[dict[str, Any]]:
        """The values that a capture freezes."""
        return [group | {"lr": None, "params": None} for group in self.param_groups]

    def _set_inputs(self, found_inf: Tensor | float) -> None:
        like = next(p for group in self.param_groups for p in group["params"])
        values = [found_inf, *(group["lr"] for group in self.param_groups)]
        inputs = self._inputs
        if inputs is None or (inputs.device, len(inputs)) != (like.device, len(values)):
            inputs = self._inputs = like.new_zeros(len(values))
        for slot, value in zip(inputs, values, strict=True):
            slot.copy_(value.reshape(())) if isinstance(value, Tensor) else slot.fill_(value)

    @torch.no_grad()
    def _update_groups(self) -> None:
        assert self._inputs is not None
        is_good = self._inputs[0] == 0
        for group, rate in zip(self.param_groups, self._inputs[1:], strict=True):
            if parameters := [p for p in group["params"] if p.requires_grad]:
                self._update(group | {"lr": rate}, parameters, is_good)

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
