"""A checkpoint file holds plain data and tensors. It is checked on reading, and runs no code."""

import hashlib
import io
import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch

from nunatak.errors import UserError, describe, first_few
from nunatak.files import atomic_write
from nunatak.runtime.migrations.checkpoints import from_format_1, resolve_icefall_settings

FORMAT_VERSION = 2
BEST_ERROR_NAME, BEST_LOSS_NAME = "best-valid-error.pt", "best-valid-loss.pt"
BEST_NAMES = (BEST_ERROR_NAME, BEST_LOSS_NAME)  # Decoding takes the first that is there.


class DamagedCheckpoint(UserError):
    """The file is cut short or its bytes have changed."""


def numbered_checkpoints(exp_dir: Path, kind: str) -> dict[int, Path]:
    """The files `KIND-N.pt` in the order of N, where `kind` is `epoch` or `checkpoint`."""
    matches = (re.fullmatch(rf"{kind}-(\d+)\.pt", path.name) for path in exp_dir.glob("*.pt"))
    return dict(sorted((int(match[1]), exp_dir / match[0]) for match in matches if match))


def serialize(state: Mapping[str, Any]) -> memoryview:
    buffer = io.BytesIO()
    torch.save({**state, "format_version": FORMAT_VERSION}, buffer)
    buffer.seek(0)
    _refuse_objects(buffer)
    return buffer.getbuffer()


def _refuse_objects(file: IO[bytes] | str) -> None:
    if objects := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise UserError(
            f"a checkpoint would hold a {objects[0]}, which cannot be loaded without running code. "
            "Keep only tensors, numbers, strings, lists and dicts in configs and state dicts."
        )


def _split_safetensors(data: bytes) -> tuple[bytes, str]:
    """Return a file's header, and a checksum of its tensors, which the format itself lacks."""
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end], hashlib.sha256(memoryview(data)[end:]).hexdigest()


def serialize_weights(description: Mapping[str, Any], weights: Mapping[str, torch.Tensor]) -> bytes:
    """A safetensors file that loads as a checkpoint does, though training cannot resume from it."""
    tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in weights.items()}
    checksum = _split_safetensors(safetensors.torch.save(tensors))[1]
    facts = {**description, "format_version": FORMAT_VERSION, "sha256": checksum}
    return safetensors.torch.save(tensors, {"nunatak": json.dumps(facts)})


def _load_safetensors(data: bytes) -> dict[str, Any] | None:
    header, checksum = _split_safetensors(data)
    facts = json.loads(header).get("__metadata__", {}).get("nunatak")
    if facts is None:
        return None
    state = json.loads(facts)
    if state.pop("sha256") != checksum:
        raise ValueError("its checksum is wrong")
    return {**state, "model": safetensors.torch.load(data)}


def _load_torch(file: IO[bytes]) -> Any:
    # torch.load does not verify the checksums that torch.save writes.
    with zipfile.ZipFile(file) as archive:
        if archive.testzip() is not None:
            raise zipfile.BadZipFile("a checksum is wrong")
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def save_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    """Write straight to the file, since a large model leaves no memory for a copy."""
    with atomic_write(path) as file:
        try:
            torch.save({**state, "format_version": FORMAT_VERSION}, file)
        except RuntimeError as error:  # torch hides a failed write behind an error of its own.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        file.flush()
        _refuse_objects(file.name)


def load_checkpoint(path: Path, *, lazily: bool = False) -> dict[str, Any]:
    """`lazily` maps the file unchecked, so that tensors take no memory until they are read."""
    if not path.is_file():
        raise UserError(f"{path}: there is no such checkpoint. Check the path, or train first.")
    with path.open("rb") as file:  # Mapping is no default: on NFS, pruning would be a SIGBUS.
        return _read(file, path, lazily)


def deserialize(data: bytes, path: Path) -> dict[str, Any]:
    """Read a checkpoint's bytes. `path` is for messages."""
    return _read(io.BytesIO(data), path)


def _read(file: IO[bytes], path: Path, lazily: bool = False) -> dict[str, Any]:
    is_safetensors = file.read(10)[8:] == b'{"'
    file.seek(0)
    try:
        if is_safetensors:
            state = _load_safetensors(file.read())
        elif lazily and zipfile.is_zipfile(path):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        else:
            state = _load_torch(file)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path}: it holds Python objects, and loading those could run code. "
            "Use a checkpoint that nunatak wrote; `nunatak import-icefall` converts icefall's."
        ) from None
    except (MemoryError, UserError):
        raise
    except Exception as error:  # Damage can show as almost any error.
        raise DamagedCheckpoint(
            f"{path}: damaged, or not a checkpoint ({describe(error)}). Use another one."
        ) from None
    if not isinstance(state, dict) or not {"format_version", "model"} <= state.keys():
        raise UserError(
            f"{path}: not a nunatak checkpoint. Use one that train.py wrote, the folder of a "
            "Hugging Face model, or `nunatak import-icefall` for icefall's."
        )
    if state["format_version"] == 1:
        state = from_format_1(state)
    if state["format_version"] != FORMAT_VERSION:
        raise UserError(
            f"{path}: it has format {state['format_version']}, and this release reads formats up "
            f"to {FORMAT_VERSION}. Upgrade nunatak."
        )
    for record in (state, *state.get("history", ())):
        resolve_icefall_settings(record.get("settings", {}))
    return state


def load_weights(
    model: torch.nn.Module, weights: Mapping[str, torch.Tensor], path: Path, *, shares: bool = False
) -> None:
    """Load strictly: a missing, extra or misshapen tensor is an error.

    With `shares`, the parameters take over the memory of `weights`, which saves a copy.
    """
    wanted = model.state_dict()
    faults = [f"{name} is missing" for name in wanted if name not in weights]
    for name, tensor in weights.items():
        if name not in wanted:
            faults.append(f"{name} is not in the model")
        elif tensor.shape != wanted[name].shape:
            faults.append(f"{name} is {tuple(tensor.shape)}, not {tuple(wanted[name].shape)}")
    if faults:
        raise UserError(
            f"{path}: the weights do not fit the model: {first_few(faults, 3, '; ')}. "
            "Use an unedited checkpoint."
        )
    for name, parameter in model.named_parameters() if shares else ():
        given = weights.get(name)
        if given is not None and (given.dtype, given.stride()) == (
            parameter.dtype,
            parameter.stride(),
        ):
            parameter.data = given
    model.load_state_dict(weights)
