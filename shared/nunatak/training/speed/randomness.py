"""A switch on the device that turns dropout and other random draws off.

Masks differ between precisions, and between compiled and plain code, so the trial compares
steps without them. As the switch is a tensor, the code that it checks is the code that trains, and
needs compiling only once.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_UNIFORM, _NORMAL = (torch.rand, torch.rand_like), (torch.randn, torch.randn_like)


class Randomness(TorchFunctionMode):
    """While `is_on` is false, dropout drops nothing and every draw gives its mean."""

    def __init__(self, device: torch.device, *, is_on: bool) -> None:
        self.is_on = torch.full((), is_on, device=device)

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _DROPOUTS:
            return self._dropout(function, *args, **(kwargs or {}))
        result = function(*args, **(kwargs or {}))
        if (function in _UNIFORM or function in _NORMAL) and result.device == self.is_on.device:
            return result.where(self.is_on, 0.5 if function in _UNIFORM else 0.0)
        return result

    def _dropout(
        self,
        function: Callable[..., Tensor],
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
    ) -> Tensor:
        return function(input, p, training).where(self.is_on, input) if p and training else input

    def unless_set(self) -> AbstractContextManager[Any]:
        """Apply this switch, unless the caller runs under one already."""
        is_set = any(isinstance(mode, Randomness) for mode in _get_current_function_mode_stack())
        return nullcontext() if is_set else self
