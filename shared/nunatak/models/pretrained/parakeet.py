"""NVIDIA's Parakeet CTC models, in the form that transformers saves."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nunatak.audio.nemo_features import FFT_SIZE, HOP, PREEMPHASIS, WINDOW, NemoFeatures
from nunatak.config import flag
from nunatak.errors import UserError, describe
from nunatak.models.config import FastConformerConfig, HeadsConfig
from nunatak.models.encoders.fastconformer import Parakeet
from nunatak.models.pretrained.family import (
    MAX_FINE_TUNING_LR,
    Family,
    State,
    Values,
    encoder_state,
    with_heads,
)
from nunatak.models.pretrained.hub_export import ctc_parts, write_model
from nunatak.models.pretrained.hub_files import (
    ctc_weights,
    fitting_weights,
    read_audio_settings,
    read_weights,
)
from nunatak.models.pretrained.parakeet_vocabulary import (
    read_vocabulary,
    tokenizer_file,
    tokenizer_for,
)
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.make import TrainingText

# Our options, with their keys in the encoder's config and transformers' defaults for those.
_SIZES = {
    "attention_dim": ("hidden_size", 1024),
    "num_encoder_layers": ("num_hidden_layers", 24),
    "nhead": ("num_attention_heads", 8),
    "feedforward_dim": ("intermediate_size", 4096),
    "cnn_module_kernel": ("conv_kernel_size", 9),
    "subsampling_factor": ("subsampling_factor", 8),
    "subsampling_channels": ("subsampling_conv_channels", 256),
    "dropout": ("dropout", 0.1),
}
_SWITCHES = ("scale_input", "attention_bias", "convolution_bias")
_FIXED = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
_AUDIO = {
    "sampling_rate": NemoFeatures.sample_rate,
    "hop_length": HOP,
    "n_fft": FFT_SIZE,
    "win_length": WINDOW,
    "preemphasis": PREEMPHASIS,
}
_LR = 5e-5
_MAX_WARMUP_STEPS = 200
_HEAD_LR_SCALE = 10.0  # for new tokens and new heads


def _their_shape(name: str, tensor: Tensor, heads: int) -> Tensor:
    """transformers has 1-d convolutions for our linear and 2-d ones, and a bias row per head."""
    if name.endswith(("bias_u", "bias_v")):
        return tensor.view(heads, -1)
    if name.endswith("depthwise_conv.weight"):
        return tensor.flatten(2)
    is_pointwise = name.endswith(("pointwise_conv1.weight", "pointwise_conv2.weight"))
    return tensor[:, :, None] if is_pointwise else tensor


def _refuse_other(found: Values, fixed: Values, folder: Path) -> None:
    for key, value in fixed.items():
        if found.get(key, value) != value:
            raise UserError(
                f"{folder}: its {key} is {found[key]}, and only {value} is supported. Use a model "
                "like nvidia/parakeet-ctc-0.6b."
            )


class ParakeetFamily(Family):
    """A FastConformer with a CTC output."""

    features = NemoFeatures
    model_types = ("parakeet_ctc",)

    def convert(self, folder: Path, config: dict[str, Any]) -> State:
        theirs = config.get("encoder_config") or {}
        try:
            _refuse_other(theirs, _FIXED, folder)
            sizes = FastConformerConfig(**{k: theirs.get(*entry) for k, entry in _SIZES.items()})
            settings = {key: bool(theirs.get(key, True)) for key in _SWITCHES}
            features = NemoFeatures(num_mel_bins=theirs.get("num_mel_bins", 80))
            with torch.device("meta"):
                ours = Parakeet(sizes, features.width, **settings).state_dict()
                size = config.get("vocab_size", 1025)
                head = {
                    "weight": torch.empty(size, sizes.attention_dim, 1),
                    "bias": torch.empty(size),
                }
        except (AttributeError, TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
            raise UserError(
                f"{folder / 'config.json'}: its sizes are unusable ({describe(error)}). Fetch it "
                "again."
            ) from None
        fixed = _AUDIO | {"feature_size": features.width}
        _refuse_other(read_audio_settings(folder), fixed, folder)
        tokenizer, rows = read_vocabulary(
            folder / "tokenizer.json", size, blank=config.get("pad_token_id", size - 1)
        )
        wanted = {f"encoder.{k}": _their_shape(k, t, sizes.nhead) for k, t in ours.items()}
        wanted |= {f"ctc_head.{name}": tensor for name, tensor in head.items()}
        found = fitting_weights(read_weights(folder), wanted, folder)
        encoder = {name: found[f"encoder.{name}"].reshape(t.shape) for name, t in ours.items()}
        output = {"weight": found["ctc_head.weight"][:, :, 0], "bias": found["ctc_head.bias"]}
        weights = ctc_weights(encoder, output, rows)
        state = encoder_state("parakeet", sizes, settings, features, weights)
        return with_heads(state, HeadsConfig(), tokenizer)

    def tuning_defaults(self, state: State, values: Values, flags: Values) -> dict[str, Any]:
        for name in ("enable_musan", "join_seconds"):
            if flags.get(name):
                raise UserError(
                    f"{flag(name)} needs plain filterbanks, and Parakeet's are normalised over "
                    "each utterance. Leave it out."
                )
        warmup_steps = min(values["warmup_steps"], _MAX_WARMUP_STEPS)
        defaults = {"enable_musan": False, "join_seconds": None, "warmup_steps": warmup_steps}
        if values["optimizer"] != "scaled-adam":  # Its learning rates are on another scale.
            if values["lr"] > MAX_FINE_TUNING_LR:
                defaults["lr"] = _LR
            if values["head_lr_scale"] == 1:
                defaults["head_lr_scale"] = _HEAD_LR_SCALE
        return defaults

    def default_tokenizer(self, old: Tokenizer | None, text: TrainingText) -> Tokenizer:
        return tokenizer_for(old, text)

    def to_huggingface(self, task: Any, folder: Path) -> None:
        encoder, output = ctc_parts(task)
        sizes, tokenizer = encoder.config, task.tokenizer
        weights = {
            f"encoder.{name}": _their_shape(name, tensor, sizes.nhead)
            for name, tensor in encoder.state_dict().items()
        }
        weights |= {"ctc_head.weight": output.weight[:, :, None], "ctc_head.bias": output.bias}
        theirs = {key: getattr(sizes, name) for name, (key, _) in _SIZES.items()}
        theirs |= {"model_type": "parakeet_encoder", "num_mel_bins": task.features.width}
        processor = {"processor_class": "ParakeetProcessor"}
        files = {
            "config.json": {
                "architectures": ["ParakeetForCTC"],
                "model_type": "parakeet_ctc",
                "encoder_config": theirs | _FIXED | encoder.settings(),
                "vocab_size": tokenizer.vocab_size,
                "pad_token_id": tokenizer.blank_id,
            },
            "preprocessor_config.json": processor
            | _AUDIO
            | {
                "feature_extractor_type": "ParakeetFeatureExtractor",
                "feature_size": task.features.width,
                "return_attention_mask": True,
            },
            "tokenizer.json": tokenizer_file(tokenizer),
            "tokenizer_config.json": processor
            | {
                "tokenizer_class": "ParakeetTokenizer",
                "pad_token": tokenizer.blank_symbol,
                "unk_token": tokenizer.unk_symbol,
                "clean_up_tokenization_spaces": False,
            },
        }
        write_model(folder, weights, files)
