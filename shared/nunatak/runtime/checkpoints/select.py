"""Which weights to decode with: the run's best, an epoch, or an average of epochs."""

import logging
from pathlib import Path

from nunatak.errors import UserError
from nunatak.runtime.checkpoints.average import average_checkpoints
from nunatak.runtime.checkpoints.config import WeightsConfig
from nunatak.runtime.checkpoints.file import (
    BEST_NAMES,
    DamagedCheckpoint,
    load_checkpoint,
    numbered_checkpoints,
)

logger = logging.getLogger(__name__)


def choose_checkpoint(exp_dir: Path, config: WeightsConfig) -> Path:
    """The file to decode. An average is made and saved here."""
    if config.checkpoint:
        return config.checkpoint
    if config.epoch is None and config.avg == 1:
        return _best(exp_dir)
    epochs = numbered_checkpoints(exp_dir, "epoch")
    last = max(epochs, default=1) if config.epoch is None else config.epoch
    wanted = range(last - config.avg + 1, last + 1)
    if missing := [number for number in wanted if number not in epochs]:
        have = f"epochs {min(epochs)} to {max(epochs)}" if epochs else "no whole epoch"
        raise UserError(
            f"--epoch {last} --avg {config.avg} needs {exp_dir}/epoch-{missing[-1]}.pt, which is "
            f"missing. The run has {have}; they count from 1."
        )
    if config.avg == 1:
        return epochs[last]
    path = exp_dir / f"epoch-{last}-avg-{config.avg}.pt"
    average_checkpoints([epochs[number] for number in wanted], path)
    return path


def _best(exp_dir: Path) -> Path:
    numbered = [
        p for kind in ("epoch", "checkpoint") for p in numbered_checkpoints(exp_dir, kind).values()
    ]
    damage = None
    best = [path for name in BEST_NAMES for path in exp_dir.glob(name)]
    for path in [*best, *sorted(numbered, key=lambda p: -p.stat().st_mtime)]:
        try:
            load_checkpoint(path)
        except DamagedCheckpoint as error:
            damage = damage or error
            continue
        if damage:
            logger.warning("%s Decoding %s.", damage, path.name)
        return path
    raise damage or UserError(
        f"{exp_dir} holds no checkpoint. Run stage 3 (train.py) first, or give --checkpoint."
    )
