"""torch.compile on a model's repeated layers.

Layers of one kind share their compiled code. Sizes are symbolic, so that batch shapes can share it
too, but inductor may still specialise: on the CPU it compiles each shape anew.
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

logger = logging.getLogger(__name__)

BACKEND = "inductor"
_MOST_VARIANTS = 128  # of a layer; beyond torch's 8, further shapes would run uncompiled


def _repeated_layers(module: nn.Module) -> list[nn.Module]:
    """The outermost members of module lists, less torch's own, which are single kernels."""
    found = []
    for child in module.children():
        is_own = type(child).__module__.startswith("torch.")
        is_layer = isinstance(module, nn.ModuleList) and not is_own
        found += [child] if is_layer else _repeated_layers(child)
    return found


class CompiledLayers:
    """Changes the layers in place, and leaves their state dict as it is."""

    def __init__(self, model: nn.Module, cache: Path | None) -> None:
        # torch's own place is under /tmp, which a cluster clears between jobs.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache or cache_folder("compiled"))
        # Only sizes vary. Left to find that out of dropout rates, torch traces each layer twice.
        torch._dynamo.config.specialize_float = True
        torch._dynamo.config.recompile_limit = _MOST_VARIANTS
        self._layers = _repeated_layers(model)
        kinds = {type(layer) for layer in self._layers}
        compiled = {k: torch.compile(k.forward, backend=BACKEND, dynamic=True) for k in kinds}
        for layer in self._layers:
            layer.forward = functools.partial(self._call, compiled[type(layer)], layer)
        if not self._layers:
            self.give_up("the model has no layers of its own in an nn.ModuleList")

    def __len__(self) -> int:
        return len(self._layers)

    def _call(
        self, compiled: Callable[..., Any], layer: nn.Module, *inputs: Any, **named: Any
    ) -> Any:
        # Validation, and a filler's single row, would each cost a compilation of their own.
        is_one_row = bool(inputs) and isinstance(inputs[0], Tensor) and len(inputs[0]) == 1
        if layer.training and not is_one_row:
            try:
                return compiled(layer, *inputs, **named)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.give_up(describe(error))
        return type(layer).forward(layer, *inputs, **named)

    def give_up(self, reason: str) -> None:
        logger.warning("Training without --compile: %s.", reason.rstrip("."))
        while self._layers:
            del self._layers.pop().forward
