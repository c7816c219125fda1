"""Reading a Hugging Face model's files: only JSON and tensors, so that no code can run."""

import json
import os
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from nunatak.errors import UserError, describe, first_few

# In transformers' order of preference.
WEIGHT_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_NEVER = -1e4  # the bias of a token that the model lacks


def hub_name(path: Path) -> str | None:
    """The OWNER/NAME[@REVISION] that the user typed, or None for a path, even a mistyped one.

    A flag's value has been made absolute by now, so it is first made relative again.
    """
    name = os.path.relpath(path)
    is_file_name = path.suffix in (".pt", ".pth", ".safetensors", ".onnx", ".bin", ".ckpt")
    is_name = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*(@\w[\w./-]*){0,2}", name, re.ASCII)
    return name if is_name and not is_file_name and not os.path.exists(is_name[1]) else None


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
            f"{path}: cannot be read ({describe(error)}). Use a model that was saved with its "
            "processor."
        ) from None


def read_audio_settings(folder: Path, *, is_needed: bool = True) -> dict[str, Any]:
    """The feature extractor's settings, which transformers 5 nests in the processor's."""
    nested = read_json(folder / "processor_config.json", is_needed=False).get("feature_extractor")
    return nested or read_json(folder / "preprocessor_config.json", is_needed=is_needed)


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise UserError(f"{index} has no weight_map. Fetch it again.")
    return sorted(set(map(str, shards.values())))


def weight_files(folder: Path, *, takes_pickles: bool = False) -> list[Path]:
    """The first of `WEIGHT_NAMES` that is there, or the shards that it lists."""
    names = WEIGHT_NAMES if takes_pickles else WEIGHT_NAMES[:2]
    first = next((folder / name for name in names if (folder / name).is_file()), None)
    if first is None:
        unread = "" if takes_pickles else "; pytorch_model.bin is not read"
        raise UserError(
            f"{folder} has neither {' nor '.join(names)}. Use a model that has one{unread}."
        )
    if first.suffix != ".json":
        return [first]
    shards = shard_names(first)
    for name in shards:
        if Path(name).name != name or not (folder / name).is_file():
            raise UserError(f"{first} lists {name}, which is not beside it. Fetch the model again.")
    return [folder / name for name in shards]


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with warnings.catch_warnings(action="ignore"):
            found = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path}: it is damaged, or holds Python objects whose loading could run code. Fetch "
            "it again, or use a model that has model.safetensors."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Damage can show as almost any error.
        raise UserError(f"{path}: damaged ({describe(error)}). Fetch it again.") from None
    if not (isinstance(found, dict) and all(map(torch.is_tensor, found.values()))):
        raise UserError(f"{path}: it is no state dict. Save the model with save_pretrained.")
    return {str(name): tensor for name, tensor in found.items()}


def read_weights(folder: Path) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in weight_files(folder, takes_pickles=True):
        weights |= _read_tensors(path)
    return weights


def fitting_weights(
    found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], folder: Path
) -> dict[str, Tensor]:
    """The tensors of `found` that the state dict `wanted` names, in its number formats."""
    if faults := [k for k, t in wanted.items() if k not in found or found[k].shape != t.shape]:
        raise UserError(
            f"{folder}: the weights do not fit config.json, as they lack or have another shape "
            f"for {first_few(faults, 3)}. Fetch both again."
        )
    return {name: found[name].to(tensor.dtype) for name, tensor in wanted.items()}


def ctc_weights(
    encoder: Mapping[str, Tensor], output: Mapping[str, Tensor], rows: Sequence[int | None]
) -> dict[str, Tensor]:
    """An `AsrModel`'s weights. Token i takes row `rows[i]` of `output`, or is never emitted."""
    weights = {f"encoder.{name}": tensor for name, tensor in encoder.items()}
    absent = [i for i, row in enumerate(rows) if row is None]
    for name, filling in (("weight", 0.0), ("bias", _NEVER)):
        weights[f"output.{name}"] = output[name][[row or 0 for row in rows]]
        weights[f"output.{name}"][absent] = filling
    return weights
