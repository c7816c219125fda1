"""A model's repeated layers, and activation checkpointing (Chen et al., 2016) on them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nunatak.errors import UserError


def repeated_layers(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost members of an `nn.ModuleList` that have modules of their own, by path.

    A module that sets `runs_per_row = True` is passed over, since ranks call it unequally often.
    """
    found = {}
    for name, child in module.named_children():
        is_layer = (
            isinstance(module, nn.ModuleList)
            and not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Linear)
            and any(True for _ in child.children())
        )
        if is_layer:
            found[prefix + name] = child
        elif not getattr(child, "runs_per_row", False):
            found |= repeated_layers(child, f"{prefix}{name}.")
    return found


def checkpointed_parts(task: nn.Module) -> list[nn.Module]:
    """The layers, and the front end, whose activations have the full frame rate."""
    front_ends = [module for module in task.modules() if getattr(module, "is_front_end", False)]
    return [*front_ends, *repeated_layers(task).values()]


class Recomputed:
    """A module's `forward` that keeps only its inputs, and runs again in the backward pass.

    torch restores the random state for that, so dropout draws the same masks.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def forward(self, *inputs: Any, **named: Any) -> Any:
        """--compile replaces this."""
        return type(self._module).forward(self._module, *inputs, **named)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*inputs, **named)
        return checkpoint(
            self.forward,
            *inputs,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), self._on_copies_of_buffers()),
            **named,
        )

    @contextmanager
    def _on_copies_of_buffers(self) -> Iterator[None]:
        """The second run must not count in batch norm's running statistics."""
        kept = [
            (module, name, buffer)
            for module in self._module.modules()
            if getattr(module, "track_running_stats", False)
            for name, buffer in module.named_buffers(recurse=False)
        ]
        for module, name, buffer in kept:
            setattr(module, name, buffer.clone())
        try:
            yield
        finally:
            for module, name, buffer in kept:
                setattr(module, name, buffer)


def checkpoint_activations(task: nn.Module) -> None:
    """Apply --activation-checkpointing. The task's state dict stays as it is."""
    if not (parts := checkpointed_parts(task)):
        raise UserError(
            "--activation-checkpointing true needs layers in an nn.ModuleList, and this model has "
            "none. Put them in one, or leave the flag out."
        )
    for part in parts:
        part.forward = Recomputed(part)
