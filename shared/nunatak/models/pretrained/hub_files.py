"""Reading a Hugging Face model's files: only JSON and safetensors, so that no code can run."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nunatak.errors import UserError, describe


def hub_name(path: Path) -> str | None:
    """The OWNER/NAME that the user typed, or None if it looks like a path, even a mistyped one.

    A flag's value has been made absolute by now, so it is first made relative again.
    """
    name = os.path.relpath(path)
    is_file_name = path.suffix in (".pt", ".pth", ".safetensors", ".onnx", ".bin", ".ckpt")
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    return name if is_name and not is_file_name and not path.parent.exists() else None


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Report a failed download of the hub's repository `name` as the user's error."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # its own errors, and those of its HTTP client
        raise UserError(
            f"{name} is no file here, and fetching it from Hugging Face failed "
            f"({describe(error)}). Check the name and the network, or give the model's folder."
        ) from None


def read_json(path: Path, *, is_needed: bool = True) -> dict[str, Any]:
    if not is_needed and not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"{path}: cannot be read ({describe(error)}). Use a CTC model that was saved with its "
            "processor."
        ) from None


def weight_files(folder: Path) -> list[Path]:
    """As in transformers: model.safetensors, or else the shards that the index lists."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if not index.is_file():
        raise UserError(
            f"{folder} has neither model.safetensors nor {index.name}. Use a model that has one; "
            "pytorch_model.bin is not read, as loading it could run code."
        )
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise UserError(f"{index} has no weight_map. Fetch it again.")
    names = sorted(set(map(str, shards.values())))
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise UserError(f"{index} lists {name}, which is not beside it. Fetch the model again.")
    return [folder / name for name in names]


def read_weights(folder: Path) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in weight_files(folder):
        try:
            weights |= load_file(path)
        except SafetensorError as error:
            raise UserError(f"{path}: damaged ({describe(error)}). Fetch it again.") from None
    return weights
