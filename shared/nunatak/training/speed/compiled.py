"""torch.compile on a model's repeated layers, its front end and its losses.

Modules of one class share their compiled code. Sizes are symbolic, so that batch shapes can share
it too, but inductor may still specialise: on the CPU it compiles each shape anew.
"""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nunatak.errors import describe
from nunatak.files import cache_folder
from nunatak.training.layers import Recomputed
from nunatak.training.speed.paths import COMPILE, FastPaths
from nunatak.training.speed.randomness import Randomness

logger = logging.getLogger(__name__)

BACKEND = "inductor"
_MAX_VARIANTS = 128  # With torch's limit of 8 for each class, further shapes would run uncompiled.


def compilable_parts(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that lie in an `nn.ModuleList` or that set `is_compiled = True`.

    torch's own modules are skipped, because each of them is a single kernel already.
    """
    found = []
    for child in module.children():
        # FSDP puts a class of its own in front of a layer's.
        is_from_torch = all(k.__module__.startswith("torch.") for k in type(child).__mro__[:-1])
        is_layer = isinstance(module, nn.ModuleList) and not is_from_torch
        found += [child] if getattr(child, "is_compiled", is_layer) else compilable_parts(child)
    return found


def _holder(part: nn.Module) -> Any:
    """Whose `forward` the compiled code replaces. Activation checkpointing stays around it."""
    return part.forward if isinstance(part.forward, Recomputed) else part


def _variant(part: nn.Module) -> tuple[Any, ...]:
    """Modules of one class share their compiled code only if their weights have the same shapes."""
    return type(part), *(parameter.shape for parameter in part.parameters())


def count_variants(task: nn.Module) -> int:
    """A lower bound on the number of compilations that the task needs."""
    return len(set(map(_variant, compilable_parts(task))))


def code_folder(given: Path | None) -> Path:
    """torch's own place is under /tmp, which a cluster clears between jobs."""
    return given or cache_folder("compiled")


class CompiledParts:
    """Makes a task's parts run compiled code in training, and leaves its state dict as it is."""

    def __init__(self, task: nn.Module, paths: FastPaths, device: torch.device) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(code_folder(paths.compile_cache))
        # Only sizes vary. With symbolic dropout rates, torch would trace each layer twice.
        torch._dynamo.config.specialize_float = True
        torch._dynamo.config.recompile_limit = _MAX_VARIANTS
        self._parts, self._paths = compilable_parts(task), paths
        self._randomness = Randomness(device, is_on=True)
        self._variants = {part: _variant(part) for part in self._parts}
        self._waiting = set(self._variants.values())  # not yet compiled
        kinds = {type(part) for part in self._parts}
        compiled = {k: torch.compile(k.forward, backend=BACKEND, dynamic=True) for k in kinds}
        for part in self._parts:
            _holder(part).forward = functools.partial(self._call, compiled[type(part)], part)

    def _call(
        self, compiled: Callable[..., Any], part: nn.Module, *inputs: Any, **named: Any
    ) -> Any:
        # Validation, and a filler's single row, would each cost a compilation of their own.
        is_one_row = bool(inputs) and isinstance(inputs[0], Tensor) and len(inputs[0]) == 1
        if part.training and not is_one_row:
            if getattr(part, "is_compiled", False) and inputs[0].dim() > 2:
                # Inductor cannot order a convolution's strides if the number of bins is a symbol.
                torch._dynamo.mark_static(inputs[0], 2)
            if self._waiting and self._variants[part] in self._waiting:
                self._announce(part)
            try:
                with self._randomness.unless_set():
                    return compiled(part, *inputs, **named)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.give_up(describe(error))
        return type(part).forward(part, *inputs, **named)

    def _announce(self, part: nn.Module) -> None:
        self._waiting.remove(self._variants[part])
        total = len(set(self._variants.values()))
        logger.info(
            "Compiling %s, %d of %d.", type(part).__name__, total - len(self._waiting), total
        )

    def give_up(self, reason: str) -> None:
        """Fall back to eager mode, unless the user has required the compiled one."""
        self._paths.drop(COMPILE, reason)
        while self._parts:
            del _holder(self._parts.pop()).forward
