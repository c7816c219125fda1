"""Whisper's encoder as a starting point for new heads, under --init-modules encoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nunatak.audio.whisper_features import WhisperFeatures, whisper_log_mel
from nunatak.errors import UserError
from nunatak.models.pretrained.family import (
    MAX_FINE_TUNING_LR,
    Family,
    State,
    Values,
    lacks_heads,
)

_LR_TIMES_WIDTH = 384 * 1.5e-4  # The learning rate is this over the width, 384 for whisper-tiny.
_HEAD_LR_SCALE = 30.0
_MAX_WARMUP_STEPS = 200
_FRAME_SHIFT = 160


class WhisperEncoderFamily(Family):
    """Whisper of any size, under new heads."""

    features = WhisperFeatures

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
