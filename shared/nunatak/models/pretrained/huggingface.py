"""Converting a Hugging Face model, given by its name or its folder, into a cached checkpoint."""

import logging
from pathlib import Path
from typing import Any

from nunatak.errors import UserError
from nunatak.files import cache_folder, digest, file_state, locked
from nunatak.models.pretrained.family import Family
from nunatak.models.pretrained.hub import Snapshot
from nunatak.models.pretrained.hub_files import hub_name, read_json, weight_files
from nunatak.models.pretrained.registry import FAMILIES
from nunatak.runtime.checkpoints.file import save_checkpoint

logger = logging.getLogger(__name__)

# Raise this when a model converts differently, so that earlier copies are not reused. LoRA
# checkpoints name and hash the converted parameters, so a change to those also needs a migration.
_LAYOUT = 4
# All that a family may read, apart from the weights.
_SMALL_FILES = """
    config.json generation_config.json preprocessor_config.json processor_config.json
    tokenizer.json tokenizer_config.json vocab.json merges.txt added_tokens.json
    special_tokens_map.json normalizer.json
""".split()  # noqa: SIM905


def local_checkpoint(path: Path) -> Path:
    """The file for what a user named: a checkpoint, an export's folder, or a Hugging Face model."""
    if name := hub_name(path):
        return hub_checkpoint(name)
    if (path / "config.json").is_file():
        return _converted(path, path.resolve().name)
    if (path / "model.safetensors").is_file():
        return path / "model.safetensors"
    return path


def hub_checkpoint(name: str) -> Path:
    """The file for the Hub's OWNER/NAME[@REVISION]."""
    return _converted(_download(name), name.partition("@")[0])


def _download(name: str) -> Path:
    snapshot = Snapshot(name)
    _identify(snapshot.folder)  # Refuse before the large files.
    snapshot.fetch(_SMALL_FILES)
    snapshot.fetch_weights()
    return snapshot.folder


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
    read = [*map(folder.joinpath, _SMALL_FILES), *weight_files(folder, takes_pickles=True)]
    files = {str(path.resolve()): file_state(path) for path in read if path.is_file()}
    cache = cache_folder("models")
    path = cache / digest(files, _LAYOUT) / f"{name.rpartition('/')[2]}.pt"
    with locked(cache / ".lock", wait_seconds=3600, busy=f"{cache} is busy. Try again."):
        if not path.is_file():
            save_checkpoint(path, family.convert(folder, config))
            logger.info("%s is converted, and kept in %s", name, path)
    return path
