"""Converting a Hugging Face model, given by its name or its folder, into a cached checkpoint."""

import logging
from pathlib import Path
from typing import Any

from nunatak.errors import UserError
from nunatak.files import cache_folder, digest, file_state, locked
from nunatak.models.pretrained.family import Family
from nunatak.models.pretrained.hub_files import fetching, hub_name, read_json, weight_files
from nunatak.models.pretrained.registry import FAMILIES
from nunatak.runtime.checkpoints.file import save_checkpoint

logger = logging.getLogger(__name__)

_LAYOUT = 3  # Raise this when a model converts differently, so that earlier copies are not reused.


def local_checkpoint(path: Path) -> Path:
    """The file for what a user named: a checkpoint, an export's folder, or a Hugging Face model."""
    if name := hub_name(path):
        return _converted(_download(name), name)
    if (path / "config.json").is_file():
        return _converted(path, path.resolve().name)
    if (path / "model.safetensors").is_file():
        return path / "model.safetensors"
    return path


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download  # Slow to import, and seldom needed.

    with fetching(name):
        _identify(Path(snapshot_download(name, allow_patterns=["config.json"])))  # Refuse early.
        return Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))


def _identify(folder: Path) -> tuple[Family, dict[str, Any]]:
    """The model's family, and its config.json."""
    config = read_json(folder / "config.json")
    families = {kind: family for family in FAMILIES.values() for kind in family.model_types}
    if (kind := str(config.get("model_type"))) not in families:
        raise UserError(f"{folder} holds a {kind} model. Use one of type {', '.join(families)}.")
    return families[kind], config


def _converted(folder: Path, name: str) -> Path:
    """The model as a checkpoint in the user's cache. It is converted again if its files change."""
    family, config = _identify(folder)
    unread = set(folder.glob("model*.safetensors")) - set(weight_files(folder))
    files = {str(p.resolve()): file_state(p) for p in folder.iterdir() if p not in unread}
    cache = cache_folder("models")
    path = cache / digest(files, _LAYOUT) / f"{name.rpartition('/')[2]}.pt"
    with locked(cache / ".lock", wait_seconds=3600, busy=f"{cache} is busy. Try again."):
        if not path.is_file():
            save_checkpoint(path, family.convert(folder, config))
            logger.info("%s is converted, and kept in %s", name, path)
    return path
