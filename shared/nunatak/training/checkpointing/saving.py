"""Writing a run's checkpoints, and pruning them to save disk space."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from nunatak.errors import UserError, describe
from nunatak.files import atomic_write
from nunatak.files.ownership import remove_own
from nunatak.runtime.checkpoints.average import shrink_average
from nunatak.runtime.checkpoints.file import (
    BEST_NAMES,
    load_checkpoint,
    numbered_checkpoints,
    serialize,
)
from nunatak.training.config import TrainConfig

logger = logging.getLogger(__name__)


def tensors_in(state: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)]


def _gigabytes(state: Any) -> float:
    return sum(tensor.nbytes for tensor in tensors_in(state)) / 1e9


def _epochs_with_optimizer(state: dict[str, Any], config: TrainConfig) -> int:
    """How many of the newest epoch files keep the optimiser's state. At least one does."""
    return max(1, int(config.keep_optimizer_gb / max(_gigabytes(state["optimizer"]), 1e-9)))


def announce_disk_use(
    folder: Path, state: dict[str, Any], config: TrainConfig, *, steps: int, epochs: int
) -> None:
    """Log the disk space that the whole run will need, estimated from one checkpoint."""
    epoch_files = epochs // config.save_every_n_epochs if config.save_every_n_epochs else 0
    epoch_files = min(epoch_files, config.keep_last_epochs or epoch_files)
    stripped = max(0, epoch_files - _epochs_with_optimizer(state, config))
    step_files = min(config.keep_last_k, 1 + steps // (config.save_every_n or steps + 1))
    files, each = epoch_files + step_files + len(BEST_NAMES), _gigabytes(state)
    saving = _gigabytes(state["optimizer"]) + _gigabytes(state.get("average")) / 2
    total = files * each - stripped * saving
    logger.info(
        f"Checkpoints will take about {total:.3g} GB of disk: {files} files of up to {each:.3g} GB."
    )
    room = shutil.disk_usage(folder).free + sum(p.stat().st_size for p in folder.glob("*.pt"))
    if total * 1e9 > room:
        logger.warning(
            f"{folder} has room for only {room / 1e9:.3g} GB. Free some space, or give "
            "--keep-last-epochs or --save-every-n-epochs."
        )


def write_checkpoint(path: Path, data: bytes | memoryview) -> bool:
    """Write atomically. On failure, warn and return False."""
    try:
        with atomic_write(path) as file:
            file.write(data)
    except OSError as error:
        logger.warning(
            f"{path} could not be saved ({describe(error)}). The last good checkpoint stays; free "
            "some space."
        )
        return False
    return True


def numbered_name(names: Sequence[str]) -> str:
    """Of one step's files, the one to keep for a rollback. A best checkpoint gets overwritten."""
    return min((name for name in names if name not in BEST_NAMES), default="")


def save_under(
    folder: Path, names: Sequence[str], state: dict[str, Any], config: TrainConfig, released: str
) -> bool:
    """Save one state under each name, then prune older files. Return whether all were written.

    The state's `sound_file` stays whole. `released` was the sound file at the last save.
    """
    names = sorted(names, key=lambda name: (name not in BEST_NAMES, name))
    data = serialize({**state, "saved_as": names, "start_epoch": config.start_epoch})
    if not all(write_checkpoint(folder / name, data) for name in names):
        return False
    steps, epochs = (
        list(numbered_checkpoints(folder, k).values()) for k in ("checkpoint", "epoch")
    )
    for path in steps[: -config.keep_last_k] + epochs[: -(config.keep_last_epochs or len(epochs))]:
        if path.name != state["sound_file"]:
            remove_own(path)
    older = epochs[: -_epochs_with_optimizer(state, config)]
    for path in older:
        is_due = path.name == released or (path == older[-1] and epochs[-1].name in names)
        if is_due and path.name != state["sound_file"] and path.exists():
            _drop_optimizer(path)
    return True


def _drop_optimizer(path: Path) -> None:
    try:
        state, status = load_checkpoint(path), path.stat()
    except UserError:  # A damaged file is reported when it is needed.
        return
    # What an earlier release wrote was promised to stay whole.
    if not state.get("migrated") and state.pop("optimizer", None):
        shrink_average(state)
        write_checkpoint(path, serialize(state))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # It must not look new.
