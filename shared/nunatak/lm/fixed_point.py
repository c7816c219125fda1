"""Integer scores, in numpy arrays on the CPU and in torch tensors on any other device.

Integers, because a float `exp` or `log` can differ in its last bit with an element's place in a
tensor, which is enough to turn a tie. Numpy, because a search is many operations on small arrays,
and torch spends several times as long on starting each. The code that runs for every frame uses
what the two libraries spell alike wherever it can, such as `array.take(flat_indexes)`.
"""

import copy
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

FRACTION_BITS = 14
ONE = 1 << FRACTION_BITS  # one nat
IMPOSSIBLE = -(1 << 44)  # far below any real score, with room in int64 to add and to scale it

Array = Any  # np.ndarray or torch.Tensor
Device = torch.device | None  # None stands for numpy
LAST_KEY = np.iinfo(np.int64).max
_T = TypeVar("_T", bound="Tables")


def library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else torch


def place(array: Array, device: Device) -> Array:
    if device is not None:
        return torch.as_tensor(array, device=device)
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def to_fixed(nats: torch.Tensor) -> torch.Tensor:
    return (nats * ONE).round().long()


def log_add(a: Array, b: Array) -> Array:
    """log(exp(a) + exp(b))"""
    gaps = abs(a - b)
    if library(a) is np:
        return np.maximum(a, b) + _log_add_table(None).take(gaps, mode="clip")
    table = _log_add_table(a.device)
    return torch.maximum(a, b) + table.take(gaps.clamp_max(len(table) - 1))


@cache
def _log_add_table(device: Device) -> Array:
    gaps = torch.arange(11 * ONE, dtype=torch.float64) / ONE  # past 11 nats it rounds to 0
    return place(to_fixed(gaps.neg().exp().log1p()), device)


def find(sorted_keys: Array, keys: Array) -> Array:
    """The index of each key, or 0 if it is missing. `sorted_keys` ends in LAST_KEY."""
    indexes = library(keys).searchsorted(sorted_keys, keys)
    return indexes * (sorted_keys.take(indexes) == keys)


class Tables:
    """An object whose numpy attributes can be had on a device."""

    def on(self: _T, device: Device) -> _T:
        """This object, or a copy of it on `device` that is made once."""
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
