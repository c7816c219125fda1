"""Finding the checkpoint in `exp/` from which a run resumes. Only rank 0 does this."""

import itertools
import logging
import math
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nunatak.config import Settings, flag, from_keywords
from nunatak.errors import UserError
from nunatak.files import locked, read_records, remove_unfinished_writes
from nunatak.files.ownership import LEDGER_NAME, is_own, refuse_foreign, remove_own
from nunatak.runtime.checkpoints.base_model import BASE_FOLDER
from nunatak.runtime.checkpoints.baseline import is_baseline
from nunatak.runtime.checkpoints.file import (
    BEST_NAMES,
    DamagedCheckpoint,
    deserialize,
    load_checkpoint,
    numbered_checkpoints,
    serialize,
)
from nunatak.runtime.checkpoints.provenance import changed
from nunatak.runtime.config_files import ForNewRuns
from nunatak.runtime.migrations.checkpoints import with_training_audio
from nunatak.training.checkpointing.divergence import health_of
from nunatak.training.checkpointing.history import trained_config
from nunatak.training.checkpointing.saving import write_checkpoint
from nunatak.training.config import TrainConfig
from nunatak.training.optim.config import OptimizerConfig

logger = logging.getLogger(__name__)

_LOCK_NAME = ".lock"
_LOCK_WAIT_SECONDS = 4  # A run that was just killed may take a moment to die.
# These move with their run, though no ledger lists them.
_PARTS_OF_A_RUN = re.compile(
    rf"{BASE_FOLDER}|log|tensorboard|wandb|media|profile|export|graphs|synthesis|superseded-\d+"
    r"|.*\.pt\.damaged.*"
)


class Saved(NamedTuple):
    """A checkpoint as it was read: its path, its bytes and its content."""

    path: Path
    data: bytes
    state: dict[str, Any]


@dataclass(frozen=True)
class RunFacts:
    """What a checkpoint records of its run, to be compared when the run resumes."""

    identity: dict[str, Any]  # Model, tokenizer and data, which a resumed run must keep.
    settings: dict[str, Any]  # All other options that affect the result.


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Say what differs. A key is an option's name, or else a phrase of several words."""
    return ", ".join(
        f"{name} (changed)" if " " in name else f"{flag(name)} {new} (was {old})"
        for name, (old, new) in changed(before, now).items()
    )


def _changed_settings(saved: Saved, facts: RunFacts) -> str:
    """An option that is part of the identity is compared there, with its default filled in."""
    others = {name: value for name, value in facts.settings.items() if name not in facts.identity}
    return _changes(saved.state["settings"], others)


def _changed_identity(saved: Saved, facts: RunFacts) -> str:
    before = with_training_audio(saved.state["identity"], facts.identity)
    return _changes({"use_lora": False} | before, {"use_lora": False} | facts.identity)


def base_copy_advice(exp: Path) -> str:
    """How to resume a LoRA run whose --init-from is gone or has changed, or ""."""
    copies = sorted((exp / BASE_FOLDER).glob("*.pt"), key=lambda path: path.lstat().st_mtime)
    return f" To resume, give the run's own copy: --init-from {copies[-1]}" if copies else ""


def kept_optimizer(settings: Settings, exp: Path) -> dict[str, Any]:
    """The optimiser and learning rate of the run in `exp`, where they override a shared config's.

    The shared configs choose between AdamW and Muon for new runs. A run that began with the other
    one keeps it, but flags and the user's own configs still win.
    """

    def yields(name: str) -> bool:
        setters = [layer for layer in settings.layers if name in layer]
        return bool(setters) and isinstance(setters[-1], ForNewRuns)

    if not (yields("optimizer") and any(exp.glob("*.pt"))):
        return {}
    stored = dict(re.findall(r"^(optimizer|lr): (\S+)$", trained_config(exp), re.MULTILINE))
    if {stored.get("optimizer"), settings.values["optimizer"]} != {"adamw", "muon"}:
        return {}
    kept = {name: text for name, text in stored.items() if yields(name)}
    return from_keywords([OptimizerConfig], kept)


def _free_name(folder: Path, stem: str) -> Path:
    return next(p for n in itertools.count(1) if not (p := folder / f"{stem}-{n}").exists())


class Experiment:
    """The `exp/` folder of a run, which may hold checkpoints of this run or of another."""

    def __init__(self, folder: Path, config: TrainConfig) -> None:
        self.folder, self._config = folder, config
        self._damaged: dict[Path, str] = {}

    def refuse_foreign(self, others: list[Path]) -> None:
        """Stop if a user's file has the name of a checkpoint, or of one of `others`."""
        # A file that is no archive at all is taken for a damaged checkpoint, which gets renamed.
        whole = [path for paths in self._series() for path in paths if zipfile.is_zipfile(path)]
        refuse_foreign([*others, *whole], "Move it away, or give another --exp-dir.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        busy = f"{self.folder} is in use by another run. Stop that one, or give another --exp-dir."
        with locked(self.folder / _LOCK_NAME, wait_seconds=_LOCK_WAIT_SECONDS, busy=busy):
            yield

    def find_start(self, facts: RunFacts) -> Saved | None:
        """The checkpoint to resume from. Nothing in the folder changes unless the run may start."""
        saved = self._newest()
        start_epoch = self._config.start_epoch
        # A rerun of a command with --start-epoch must not throw away its own progress.
        rewinds = start_epoch is not None and not (saved and self._has_rewound(saved))
        if start_epoch is not None and rewinds:
            saved = self._epoch_before(start_epoch)
        elif saved and (sound_step := self._rescue_step(saved, facts)) is not None:
            logger.warning("%s was saved while the run diverged.", saved.path)
            saved, rewinds = self._newest(up_to=sound_step), True
        if saved and (conflict := self._conflict(saved, facts)):
            if self._config.if_changed == "refuse" or rewinds:
                advice = base_copy_advice(self.folder) if "the starting model" in conflict else ""
                raise UserError(
                    f"{saved.path} {conflict}. Give another --exp-dir, restore the settings, or "
                    f"start afresh with --if-changed restart.{advice}"
                )
            logger.warning("%s %s. That run is now in %s.", saved.path, conflict, self._move_away())
            return None
        resets = rewinds and self._config.reset_optimizer
        if saved and "optimizer" not in saved.state and not resets:
            raise UserError(
                f"{saved.path} has no optimiser state, since only the newest epochs keep it "
                "(--keep-optimizer-gb). To go on from its weights with a fresh optimiser, give "
                f"--start-epoch {saved.state['epochs_done'] + 1} --reset-optimizer true."
            )
        for path, cause in self._damaged.items():
            aside = path.with_name(f"{path.name}.damaged")
            aside = path.replace(_free_name(self.folder, aside.name) if aside.exists() else aside)
            logger.warning("%s It is now %s.", cause.removesuffix(" Use another one."), aside.name)
        if rewinds:
            self._set_aside_after(saved.state["step"] if saved else 0)
        remove_unfinished_writes(self.folder)
        if saved:
            self._finish_saving(saved)
        if saved and resets:
            state = {key: value for key, value in saved.state.items() if key != "optimizer"}
            return Saved(saved.path, bytes(serialize(state)), state)
        return saved

    def earlier_baseline(self, facts: RunFacts) -> dict[str, Any] | None:
        """The baseline's log record, if this run was killed before its first checkpoint.

        Call it only if there is nothing to resume from. Another run's baseline is removed.
        """
        record = None
        paths = (path for name in BEST_NAMES for path in self.folder.glob(name))
        for saved in (s for s in map(self._read, paths) if s and is_baseline(s.state)):
            if RunFacts(saved.state["identity"], saved.state["settings"]) == facts:
                record = saved.state["baseline"]
            else:
                remove_own(saved.path)
        return record

    def would_restart(self, facts: RunFacts) -> bool:
        saved = self._newest() if self._config.if_changed == "restart" else None
        return bool(saved and self._conflict(saved, facts))

    def _rescue_step(self, saved: Saved, facts: RunFacts) -> int | None:
        """The step to go back to, if the run was stopped while it diverged and --lr is lower."""
        health = health_of(saved.state, read_records(self.folder / "metrics.jsonl"))
        old, new = changed(saved.state["settings"], facts.settings).get("lr", (0, 0))
        is_rescue = health.is_diverging and new < old and not _changed_identity(saved, facts)
        return health.sound_step if is_rescue else None

    def go_back(self, sound_step: int) -> str:
        """Set aside the checkpoints of a diverged run, and say where the next run will start."""
        self._set_aside_after(sound_step)
        if saved := self._newest():
            return f"It will go on from {saved.path}, at step {saved.state['step']}"
        return "It will start afresh, as no checkpoint is from before the divergence"

    def _has_rewound(self, saved: Saved) -> bool:
        return saved.state["start_epoch"] == self._config.start_epoch

    def _read(self, path: Path) -> Saved | None:
        data = path.read_bytes()
        try:
            state = deserialize(data, path)
        except DamagedCheckpoint as error:
            self._damaged[path] = str(error)
            return None
        if "data" not in state and not is_baseline(state):
            raise UserError(
                f"{path} has no optimiser state, so training cannot go on from it. Move it away, "
                "or give another --exp-dir."
            )
        return Saved(path, data, state)

    def _series(self) -> list[list[Path]]:
        """Each kind of checkpoint, newest first."""
        numbered = [numbered_checkpoints(self.folder, kind) for kind in ("checkpoint", "epoch")]
        best = [[*self.folder.glob(name)] for name in BEST_NAMES]
        return [*(list(files.values())[::-1] for files in numbered), *best]

    def _newest(self, up_to: float = math.inf) -> Saved | None:
        newest = None
        for paths in self._series():
            whole = (s for s in map(self._read, paths) if s and not is_baseline(s.state))
            saved = next((each for each in whole if each.state["step"] <= up_to), None)
            if saved and (newest is None or saved.state["step"] > newest.state["step"]):
                newest = saved
        if newest is None and self._damaged:
            raise UserError(
                f"{next(iter(self._damaged))} is damaged, and {self.folder} has no whole "
                "checkpoint. Restore one, or give another --exp-dir to start afresh."
            )
        return newest

    def _epoch_before(self, epoch: int) -> Saved | None:
        if epoch == 1:
            return None
        path = self.folder / f"epoch-{epoch - 1}.pt"
        if not path.is_file():
            raise UserError(
                f"--start-epoch {epoch} needs {path}, which is missing. Leave the flag out to "
                "resume from the newest checkpoint."
            )
        return Saved(path, path.read_bytes(), load_checkpoint(path))

    def _conflict(self, saved: Saved, facts: RunFacts) -> str | None:
        state = saved.state
        if changes := _changed_identity(saved, facts):
            return f"is of another model or other data: {changes}"
        changes = _changed_settings(saved, facts)
        if changes and self._config.is_finished(state["step"], state["epochs_done"]):
            return f"is already at step {state['step']}, so nothing would be trained with {changes}"
        return None

    def _move_away(self) -> Path:
        """Move the run to a folder beside this one. The user's own files stay."""
        target = _free_name(self.folder.parent, f"{self.folder.name}.old")
        target.mkdir()
        if (self.folder / LEDGER_NAME).is_file():
            shutil.copy(self.folder / LEDGER_NAME, target)
        moved = [
            path
            for path in self.folder.iterdir()
            if path in self._damaged or _PARTS_OF_A_RUN.fullmatch(path.name) or is_own(path)
        ]
        # Checkpoints go last and the newest very last, so a crash here changes no decision.
        for path in sorted(moved, key=lambda p: (p.suffix == ".pt", p.lstat().st_mtime)):
            shutil.move(path, target / path.name)
        return target

    def _set_aside_after(self, step: int) -> None:
        target = _free_name(self.folder, "superseded")
        for paths in self._series():
            for path in paths:
                saved = self._read(path)
                if saved and saved.state["step"] <= step:
                    break
                target.mkdir(exist_ok=True)
                path.rename(target / path.name)
        if target.exists():
            logger.warning("The checkpoints after step %d are now in %s.", step, target)

    def _finish_saving(self, saved: Saved) -> None:
        """A kill can fall between the files that one step is saved under."""
        for name in saved.state["saved_as"]:
            path = self.folder / name
            if not path.exists() or (name in BEST_NAMES and path.read_bytes() != saved.data):
                write_checkpoint(path, saved.data)
