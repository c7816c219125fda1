"""Which weights to decode with: the run's best, an epoch, a step, or an average of several."""

import logging
from pathlib import Path

from nunatak.errors import UserError
from nunatak.runtime.checkpoints.average import average_checkpoints
from nunatak.runtime.checkpoints.baseline import is_baseline, read_outcome
from nunatak.runtime.checkpoints.config import WeightsConfig
from nunatak.runtime.checkpoints.file import (
    BEST_ERROR_NAME,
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
    if not config.iter and config.epoch is None and config.avg == 1:
        return _best(exp_dir)
    if (outcome := read_outcome(exp_dir)) and not outcome.has_improved:
        logger.warning(f"{outcome} Leave out --epoch, --iter and --avg to use {BEST_ERROR_NAME}.")
    if config.iter:
        return _by_step(exp_dir, config.iter, config.avg)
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


def _by_step(exp_dir: Path, step: int, count: int) -> Path:
    """As in icefall, the running average spans the steps since the checkpoint before these."""
    saved = [p for n, p in numbered_checkpoints(exp_dir, "checkpoint").items() if n <= step]
    if len(saved) < count:
        raise UserError(
            f"--iter {step} --avg {count} needs {count} checkpoint-STEP.pt up to that step, and "
            f"{exp_dir} has {len(saved)}. Change either flag, or train with a higher --keep-last-k."
        )
    terms = _running_terms(saved[-count - 1], saved[-1]) if len(saved) > count else []
    if not terms:
        logger.info(
            f"A running average needs the checkpoint before {saved[-count].name}, and every epoch "
            "file since. One is missing, so only the plain weights are averaged."
        )
    path = exp_dir / f"iter-{step}-avg-{count}.pt"
    average_checkpoints(saved[-count:], path, terms)
    return path


def _running_terms(start: Path, end: Path) -> list[tuple[Path, int]]:
    """The files whose running sums, with these signs, add up to the steps from `start` to `end`.

    A file's sum begins after the last epoch file. If one of those is gone, the list is empty.
    """
    first, last = load_checkpoint(start), load_checkpoint(end)
    every = last["settings"].get("save_every_n_epochs") or 1
    restarts = [n for n in range(first["epoch"], last["epoch"]) if n % every == 0]
    terms = [(start, -1), *((end.with_name(f"epoch-{n}.pt"), 1) for n in restarts), (end, 1)]
    return terms if all(path.is_file() for path, _ in terms) else []


def _best(exp_dir: Path) -> Path:
    numbered = [
        p for kind in ("epoch", "checkpoint") for p in numbered_checkpoints(exp_dir, kind).values()
    ]
    damage = None
    best = [path for name in BEST_NAMES for path in exp_dir.glob(name)]
    for path in [*best, *sorted(numbered, key=lambda p: -p.stat().st_mtime)]:
        try:
            state = load_checkpoint(path)
        except DamagedCheckpoint as error:
            damage = damage or error
            continue
        if damage:
            logger.warning("%s Decoding %s.", damage, path.name)
        if is_baseline(state):
            logger.warning(
                f"{path} is the starting model, as fine-tuning has not beaten it on dev. --epoch "
                "or --iter chooses trained weights."
            )
        return path
    raise damage or UserError(
        f"{exp_dir} holds no checkpoint. Run stage 3 (train.py) first, or give --checkpoint."
    )
