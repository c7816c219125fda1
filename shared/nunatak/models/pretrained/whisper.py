"""Whisper's encoder as a starting point. Its decoder and its tokens are not used."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nunatak.audio.whisper_features import WhisperFeatures
from nunatak.errors import UserError
from nunatak.models.encoders.whisper import WhisperConfig, WhisperEncoder

_SIZES = {
    "dim": "d_model",
    "heads": "encoder_attention_heads",
    "feedforward_dim": "encoder_ffn_dim",
    "num_layers": "encoder_layers",
}


def whisper_state(
    folder: Path, config: Mapping[str, Any], weights: Mapping[str, Tensor]
) -> dict[str, Any]:
    """A checkpoint of the task `encoder`: one that has no heads, and only --init-from can use."""
    found = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
    try:
        settings = {ours: config[theirs] for ours, theirs in _SIZES.items()}
        features = WhisperFeatures(num_mel_bins=config["num_mel_bins"])
        with torch.device("meta"):
            encoder = WhisperEncoder(WhisperConfig(), features.num_mel_bins, **settings)
        own = {name: found[f"encoder.{name}"].float() for name in encoder.state_dict()}
        encoder.load_state_dict(own, assign=True)
    except (KeyError, TypeError, RuntimeError):
        raise UserError(
            f"{folder} has no Whisper encoder in model.safetensors that fits its config.json. "
            "Fetch both again; pytorch_model.bin is not read, as loading it could run code."
        ) from None
    return {
        "task": "encoder",
        "encoder": {"name": "whisper", "config": asdict(encoder.config), "settings": settings},
        "features": asdict(features),
        "model": own,
    }
