"""Whisper's encoder as a starting point. Its decoder and its tokenizer are not used."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nunatak.audio.whisper_features import WhisperFeatures, whisper_log_mel
from nunatak.errors import UserError
from nunatak.models.encoders.whisper import WhisperConfig, WhisperEncoder
from nunatak.models.pretrained.family import (
    MAX_FINE_TUNING_LR,
    Family,
    State,
    Values,
    encoder_state,
    lacks_heads,
)
from nunatak.models.pretrained.hub_files import read_weights

_SIZES = {
    "dim": "d_model",
    "heads": "encoder_attention_heads",
    "feedforward_dim": "encoder_ffn_dim",
    "num_layers": "encoder_layers",
}
_LR_TIMES_WIDTH = 384 * 1.5e-4  # The learning rate is this over the width, 384 for whisper-tiny.
_HEAD_LR_SCALE = 30.0
_MAX_WARMUP_STEPS = 200
_FRAME_SHIFT = 160


class WhisperFamily(Family):
    """Whisper of any size, under new heads."""

    features = WhisperFeatures
    model_types = ("whisper",)

    def convert(self, folder: Path, config: dict[str, Any]) -> State:
        found = {
            name.removeprefix("model."): tensor for name, tensor in read_weights(folder).items()
        }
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
        return encoder_state("whisper", encoder.config, settings, features, own)

    def tuning_defaults(self, state: State, values: Values, flags: Values) -> dict[str, Any]:
        if flags.get("enable_musan"):
            raise UserError(
                "--enable-musan true mixes stored features, and Whisper has others. Leave it out."
            )
        warmup_steps = min(values["warmup_steps"], _MAX_WARMUP_STEPS)
        defaults = {"enable_musan": False, "warmup_steps": warmup_steps}
        if values["freeze_layers"] is None:
            defaults["freeze_layers"] = 0  # Freezes the convolutions.
        if values["optimizer"] != "scaled-adam":  # Its learning rates are on another scale.
            if values["lr"] > MAX_FINE_TUNING_LR:
                defaults["lr"] = round(_LR_TIMES_WIDTH / state["encoder"]["settings"]["dim"], 6)
            if lacks_heads(state) and values["head_lr_scale"] == 1:
                defaults["head_lr_scale"] = _HEAD_LR_SCALE
        return defaults

    def encode_samples(self, model: Any, samples: Tensor) -> Mapping[str, Tensor]:
        frames = (samples.size(1) + _FRAME_SHIFT // 2) // _FRAME_SHIFT
        features = whisper_log_mel(samples, model.encoder.conv1.in_channels)[:, :frames]
        # A sum keeps the length dynamic in the traced graph.
        return model(features, torch.ones_like(features[:, :, 0]).sum(dim=1).long())._asdict()
