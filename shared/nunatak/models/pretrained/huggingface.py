"""Converting a Hugging Face model, given by its name or its folder, into a checkpoint.

Only JSON and safetensors files are read, so no code from the hub can run.
"""

import json
import logging
import os
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nunatak.audio.fbank import FRAMES_PER_SECOND, FeatureConfig
from nunatak.errors import UserError, describe
from nunatak.files import cache_folder, digest, file_state, locked
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.huggingface import ARCHITECTURES, NETWORK_KEYS, build_network
from nunatak.models.pretrained.huggingface_vocabulary import Vocabulary
from nunatak.models.pretrained.whisper import whisper_state
from nunatak.runtime.checkpoints.file import save_checkpoint
from nunatak.runtime.checkpoints.migrate import split_weight_name
from nunatak.text.tokenizer.characters import CharTokenizer

logger = logging.getLogger(__name__)

_LAYOUT = 3  # Raise this when a model converts differently, so that earlier copies are not reused.
_PROBE_SAMPLES = 32_000
_NEVER = -1e4  # the bias of a special token that the model lacks
_OLD_NAMES = {
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}


def local_checkpoint(path: Path) -> Path:
    """The file for what a user named: a checkpoint, an export's folder, or a Hugging Face model."""
    if name := hub_name(path):
        return _converted(_download(name), name)
    if (path / "config.json").is_file():
        return _converted(path, path.resolve().name)
    if (path / "model.safetensors").is_file():
        return path / "model.safetensors"
    return path


def hub_name(path: Path) -> str | None:
    """The OWNER/NAME that the user typed, or None if it looks like a path, even a mistyped one.

    A flag's value has been made absolute by now, so it is first made relative again.
    """
    name = os.path.relpath(path)
    is_file_name = path.suffix in (".pt", ".pth", ".safetensors", ".onnx", ".bin", ".ckpt")
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    return name if is_name and not is_file_name and not path.parent.exists() else None


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise UserError(f"to fetch {name} from Hugging Face: pip install huggingface-hub") from None
    try:
        folder = Path(snapshot_download(name, allow_patterns=["config.json"]))
        _architecture(folder)  # before any weights are fetched
        return Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
    except UserError:
        raise
    except Exception as error:  # its own errors, and those of its HTTP client
        raise UserError(
            f"{name} is no file here, and Hugging Face did not give it ({describe(error)}). Check "
            "the name and the network, or give the model's folder."
        ) from None


def _read_json(path: Path, *, is_needed: bool = True) -> dict[str, Any]:
    if not is_needed and not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"{path}: cannot be read ({describe(error)}). Use a CTC model that was saved with its "
            "processor."
        ) from None


def _architecture(folder: Path) -> dict[str, Any]:
    config = _read_json(folder / "config.json")
    if config.get("model_type") not in (*ARCHITECTURES, "whisper") or config.get("add_adapter"):
        raise UserError(
            f"{folder} holds a {config.get('model_type')} model. Use a CTC model of type "
            f"{', '.join(ARCHITECTURES)}, with no output adapter, or Whisper."
        )
    return config


def _weight_files(folder: Path) -> list[Path]:
    """As in transformers: model.safetensors, or else the shards that the index lists."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if not index.is_file():
        raise UserError(
            f"{folder} has neither model.safetensors nor {index.name}. Use a model that has one; "
            "pytorch_model.bin is not read, as loading it could run code."
        )
    shards = _read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise UserError(f"{index} has no weight_map. Fetch it again.")
    names = sorted(set(map(str, shards.values())))
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise UserError(f"{index} lists {name}, which is not beside it. Fetch the model again.")
    return [folder / name for name in names]


def _read_weights(folder: Path) -> dict[str, Tensor]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError:
        raise UserError("a Hugging Face model needs: pip install safetensors") from None
    weights: dict[str, Tensor] = {}
    for path in _weight_files(folder):
        try:
            weights |= load_file(path)
        except SafetensorError as error:
            raise UserError(f"{path}: damaged ({describe(error)}). Fetch it again.") from None
    return weights


def _ctc_weights(folder: Path) -> dict[str, Tensor]:
    weights = _read_weights(folder)
    if "lm_head.weight" not in weights:
        raise UserError(f"{folder} has no CTC model: its weights lack lm_head. Use one that has.")
    renamed = {}
    for name, tensor in weights.items():
        head, _, rest = name.partition(".")
        for old, new in _OLD_NAMES.items():
            rest = rest.replace(old, new)
        if rest != "masked_spec_embed":
            renamed[f"output.{rest}" if head == "lm_head" else rest] = tensor.float()
    return renamed


@torch.no_grad()
def _probabilities_without_speech(
    folder: Path, config: dict[str, Any], weights: dict[str, Tensor]
) -> list[float]:
    """Each output's mean probability over noise. Digital silence would not survive normalising."""
    with torch.random.fork_rng(devices=[]):  # converting must not change a run's random numbers
        torch.default_generator.manual_seed(0)
        network = build_network(config).eval()
        try:
            network.load_state_dict(weights, strict=False, assign=True)
        except RuntimeError:
            raise UserError(
                f"{folder}: the weights do not fit config.json. Fetch both again."
            ) from None
        hidden = network(torch.randn(1, _PROBE_SAMPLES)).last_hidden_state[0]
    logits = hidden @ weights["output.weight"].T + weights["output.bias"]
    return logits.softmax(dim=1).mean(dim=0).tolist()


def _state(folder: Path) -> dict[str, Any]:
    config = _architecture(folder)
    if config["model_type"] == "whisper":
        return whisper_state(folder, config, _read_weights(folder))
    weights = _ctc_weights(folder)
    audio = _read_json(folder / "processor_config.json", is_needed=False).get("feature_extractor")
    audio = audio or _read_json(folder / "preprocessor_config.json")
    vocabulary = Vocabulary(
        folder / "vocab.json",
        table=_read_json(folder / "vocab.json"),
        settings=_read_json(folder / "tokenizer_config.json", is_needed=False),
        size=len(weights["output.bias"]),
    )
    probe = partial(_probabilities_without_speech, folder, config, weights)
    blank = vocabulary.find_blank(config.get("pad_token_id") or 0, probe)
    symbols, rows = vocabulary.symbols_and_rows(blank)
    absent = [i for i, row in enumerate(rows) if row is None]
    for name, filling in (("output.weight", 0.0), ("output.bias", _NEVER)):
        weights[name] = weights[name][[row or 0 for row in rows]]
        weights[name][absent] = filling
    rate, tokenizer = audio.get("sampling_rate", 16000), CharTokenizer(symbols)
    settings = {
        "network": {key: config[key] for key in NETWORK_KEYS if key in config},
        "normalizes": audio.get("do_normalize", True),
        "frame_shift": rate // FRAMES_PER_SECOND,
    }
    return {
        "task": "ctc",
        "model_config": asdict(HeadsConfig(model="huggingface")),
        "encoder": {"name": "huggingface", "config": {}, "settings": settings},
        "tokenizer": tokenizer.state(),
        "features": asdict(FeatureConfig(rate, num_mel_bins=0)),
        "metric": "wer" if tokenizer.has_words else "cer",
        "model": {split_weight_name(name): tensor for name, tensor in weights.items()},
    }


def _converted(folder: Path, name: str) -> Path:
    """The model as a checkpoint in the user's cache. It is converted again if its files change."""
    _architecture(folder)  # A model of another type is refused as that, whatever its files.
    unread = set(folder.glob("model*.safetensors")) - set(_weight_files(folder))
    files = {str(p.resolve()): file_state(p) for p in folder.iterdir() if p not in unread}
    cache = cache_folder("models")
    path = cache / digest(files, _LAYOUT) / f"{name.rpartition('/')[2]}.pt"
    with locked(cache / ".lock", wait_seconds=3600, busy=f"{cache} is busy. Try again."):
        if not path.is_file():
            save_checkpoint(path, _state(folder))
            logger.info("%s is converted, and kept in %s", name, path)
    return path
