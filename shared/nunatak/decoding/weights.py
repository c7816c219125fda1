"""Which weights to decode with: the run's best, an epoch, or an average of epochs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nunatak.checkpoint import (
    BEST_NAME,
    DamagedCheckpoint,
    load_checkpoint,
    numbered_checkpoints,
    save_checkpoint,
)
from nunatak.config import option
from nunatak.errors import UserError
from nunatak.tasks.pretrained import local_checkpoint

logger = logging.getLogger(__name__)

_TRAINING_ONLY = ("optimizer", "data", "saved_as")


@dataclass(frozen=True)
class WeightsConfig:
    """Weights."""

    checkpoint: Path | None = option(
        None, "A file, or a Hugging Face name or folder (default: the run's best)"
    )
    epoch: int | None = option(None, "Decode epoch-N.pt; epochs count from 1")
    avg: int = option(1, "Average this many epochs, up to --epoch or the last", at_least=1)

    def __post_init__(self) -> None:
        if self.checkpoint and (self.epoch is not None or self.avg > 1):
            raise UserError("--checkpoint names one file. Leave out --epoch and --avg, or it.")


def choose_checkpoint(exp_dir: Path, config: WeightsConfig) -> Path:
    """The file to decode. An average is made and saved here."""
    if config.checkpoint:
        return local_checkpoint(config.checkpoint)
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
    for path in [*exp_dir.glob(BEST_NAME), *sorted(numbered, key=lambda p: -p.stat().st_mtime)]:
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


def average_checkpoints(paths: Sequence[Path], output: Path) -> None:
    state = load_checkpoint(paths[-1])
    sums = {name: t.double() for name, t in state["model"].items() if t.is_floating_point()}
    for path in paths[:-1]:
        other = load_checkpoint(path)
        if other["identity"] != state["identity"] or other["model"].keys() != state["model"].keys():
            raise UserError(f"{path} and {paths[-1]} are of different runs. Lower --avg.")
        for name in sums:
            sums[name] += other["model"][name]
    for name, total in sums.items():
        state["model"][name].copy_(total / len(paths))
    kept = {key: value for key, value in state.items() if key not in _TRAINING_ONLY}
    save_checkpoint(output, {**kept, "averaged": [path.name for path in paths]})
