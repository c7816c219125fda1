"""What the CTC families share in writing a model for transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from nunatak.errors import UserError
from nunatak.files import writing_to


def ctc_parts(task: Any) -> tuple[Any, Any]:
    """The encoder and the CTC output layer, if those alone compute the task's CTC output."""
    model = task.model
    if not model.config.has_ctc:
        fault = "no CTC head"
    elif model.inner and model.inner.feeds_back:
        fault = "self-conditioning"
    elif task.tokenizer.splits_characters:
        fault = "byte tokens"
    else:
        return model.encoder, model.output
    raise UserError(
        f"this model has {fault}, so transformers has no class for it. Use --format onnx or "
        "safetensors."
    )


def write_model(folder: Path, weights: Mapping[str, Tensor], files: Mapping[str, Any]) -> None:
    """Write model.safetensors, and each of `files` as JSON, into an export's draft folder."""
    tensors = {name: tensor.detach().contiguous() for name, tensor in weights.items()}
    with writing_to(folder):
        (folder / "model.safetensors").write_bytes(
            safetensors.torch.save(tensors, {"format": "pt"})
        )
        for name, content in files.items():
            (folder / name).write_bytes(json.dumps(content, ensure_ascii=False, indent=2).encode())
