"""The base model of a LoRA checkpoint: the frozen weights that the checkpoint leaves out.

Such a checkpoint has the key `lora`, with `rank`, `alpha`, and `base`, a `BaseModel` as a dict.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

BASE_FOLDER = "lora-base"  # in exp/


class BaseModel(NamedTuple):
    """Where the frozen weights are, and how they are recognised."""

    source: str  # a Hub name with its commit, or an absolute path
    copy: str  # the path of the run's own copy; "" for a Hub model
    names: list[str]  # of the frozen tensors
    sha256: str  # their `hash_weights`


def base_of(state: Mapping[str, Any]) -> BaseModel | None:
    base = state.get("lora", {}).get("base")
    return BaseModel(**base) if base else None


def hash_weights(weights: Mapping[str, Tensor], names: Iterable[str]) -> str:
    """A hash of the named tensors' values in fp32, whatever file or format they came from."""
    checksum = hashlib.sha256()
    for name in sorted(names):
        checksum.update(f"{name} {tuple(weights[name].shape)}".encode())
        checksum.update(weights[name].detach().float().contiguous().numpy().data)
    return checksum.hexdigest()
