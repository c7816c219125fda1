"""Integer scores, in numpy arrays on the CPU and in torch tensors on any other device.

Scores are integers because the last bit of a float `exp` or `log` can depend on an element's place
in a tensor, which is enough to break a tie differently. The CPU uses numpy because a search is many
operations on small arrays, and torch takes several times as long to start each. Code that runs for
every frame uses calls that both libraries have, such as `array.take(flat_indexes)`.
"""

import copy
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

FRACTION_BITS = 14
ONE = 1 << FRACTION_BITS  # This is a score of one nat.
IMPOSSIBLE = -(1 << 44)  # It is far below any real score, and int64 can still add and scale it.

Array = Any  # It is an np.ndarray or a torch.Tensor.
Device = torch.device | None  # None stands for numpy.
LAST_KEY = np.iinfo(np.int64).max
_T = TypeVar("_T", bound="Tables")


def library(array: Array) -> Any:
    """Return the module, numpy or torch, whose functions take this array."""
    return np if isinstance(array, np.ndarray) else torch


def place(array: Array, device: Device) -> Array:
    """Return the array as a tensor on `device`, or as a numpy array if `device` is None."""
    if device is not None:
        return torch.as_tensor(array, device=device)
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def to_fixed(nats: torch.Tensor) -> torch.Tensor:
    return (nats * ONE).round().long()


def log_add(a: Array, b: Array) -> Array:
    """Compute log(exp(a) + exp(b)) in fixed point, from a table."""
    gaps = abs(a - b)
    if library(a) is np:
        return np.maximum(a, b) + _log_add_table(None).take(gaps, mode="clip")
    table = _log_add_table(a.device)
    return torch.maximum(a, b) + table.take(gaps.clamp_max(len(table) - 1))


@cache
def _log_add_table(device: Device) -> Array:
    gaps = torch.arange(11 * ONE, dtype=torch.float64) / ONE  # Past 11 nats it rounds to 0.
    return place(to_fixed(gaps.neg().exp().log1p()), device)


def find(sorted_keys: Array, keys: Array) -> Array:
    """Return the index of each key, or 0 if it is missing. `sorted_keys` ends in LAST_KEY."""
    indexes = library(keys).searchsorted(sorted_keys, keys)
    return indexes * (sorted_keys.take(indexes) == keys)


class Tables:
    """A base class for objects that hold numpy arrays, which `on` can copy to a device."""

    def on(self: _T, device: Device) -> _T:
        """Return this object, or a copy of it on `device` that is made once."""
        if device is None:
            return self
        copies = vars(self).setdefault("_copies", {})
        if device not in copies:
            moved = copy.copy(self)
            for name, value in vars(self).items():
                if isinstance(value, np.ndarray):
                    setattr(moved, name, place(value, device))
                elif isinstance(value, Tables):
                    setattr(moved, name, value.on(device))
            copies[device] = moved
        return copies[device]
