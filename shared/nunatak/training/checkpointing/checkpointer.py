"""Resuming and saving one run, on all ranks. Rank 0 alone touches the checkpoint files."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nunatak.config import from_values
from nunatak.data.batching.train_data import TrainData
from nunatak.errors import UserError
from nunatak.files import read_records, try_writing
from nunatak.logs import log_to_file
from nunatak.runtime.checkpoints.baseline import score_of
from nunatak.runtime.checkpoints.file import (
    BEST_ERROR_NAME,
    BEST_LOSS_NAME,
    deserialize,
    load_checkpoint,
    save_checkpoint,
    serialize,
)
from nunatak.tasks.base import Task
from nunatak.training.checkpointing.divergence import Diverged, Health, health_of
from nunatak.training.checkpointing.record import RunRecord, files_to_write
from nunatak.training.checkpointing.resume import Experiment, RunFacts
from nunatak.training.checkpointing.saving import (
    numbered_name,
    save_under,
    tensors_in,
    write_checkpoint,
)
from nunatak.training.checkpointing.state import Position, TrainingState
from nunatak.training.setup import TrainSetup

if TYPE_CHECKING:
    from nunatak.training.sharding import Shards

logger = logging.getLogger(__name__)

_LIMIT_KEY = "max_frames"  # the stored name of `TrainData.max_size`


class Checkpointer:
    """Holds the run's position and health, which `open` restores and `save` writes."""

    def __init__(self, setup: TrainSetup, data: TrainData, identity: Mapping[str, Any]) -> None:
        self._setup, self._data, self._group = setup, data, setup.group
        self._facts = RunFacts(identity=dict(identity), settings=setup.settings.plain("result"))
        self._experiment = Experiment(setup.exp, setup.train)
        self.position, self.health = Position(), Health()

    @property
    def is_finished(self) -> bool:
        return self._setup.train.is_finished(self.position.step, self.position.epochs_done)

    def would_restart(self) -> bool:
        """Whether `open` would move another run out of exp/. All ranks call this."""
        group = self._group
        return group.broadcast(group.is_leader and self._experiment.would_restart(self._facts))

    def open(self, stack: ExitStack) -> tuple[dict[str, Any], Path] | None:
        """Lock exp/ until `stack` closes, and return the checkpoint to resume from, if any.

        Rank 0 broadcasts its checkpoint, so the other nodes need no shared disk. In a sharded run
        they get no tensors yet: `TrainingState.load` sends each rank its part.
        """
        group, folder, saved = self._group, self._setup.exp, None
        group.check_agreement(self._setup.settings.plain("result", "run") | self._facts.identity)
        if group.is_leader:
            self._experiment.refuse_foreign(files_to_write(self._setup))
            stack.enter_context(self._experiment.lock())
            saved = self._experiment.find_start(self._facts)
        path, state = (saved.path, saved.state) if saved else (Path("rank 0's checkpoint"), {})
        if self._setup.is_sharded:
            outline = group.broadcast_outline(state)
            state = state or outline
        elif (data := group.broadcast_bytes(saved.data if saved else b"")) and not saved:
            state = deserialize(data, path)
        with try_writing(folder / "log"):
            log_to_file(folder / "log" / f"log-train-rank-{group.rank}.txt")
        if not state:
            record = self._experiment.earlier_baseline(self._facts) if group.is_leader else None
            self.position.baseline = group.broadcast(record)
            return None
        self.position = from_values(Position, state)
        self.health = health_of(state, read_records(folder / "metrics.jsonl"))
        if name := numbered_name(state["saved_as"]):
            self.position.newest_file = (state["step"], name)
        if state["settings"] != self._facts.settings and not self.health.is_diverging:
            self.health.rebase()
        logger.info("Resuming from %s, at step %d.", path, self.position.step)
        return state, path

    def auto_limit(self, state: dict[str, Any] | None) -> int | None:
        """The batch limit in the checkpoint `state`, if `auto` found it."""
        if state and state["settings"][self._data.units.limit_option] == "auto":
            return state[_LIMIT_KEY]
        return None

    def record_start(self, task: Task, state: dict[str, Any] | None) -> None:
        """Write the data's report, and the run's config and history."""
        if self._group.is_leader:
            self._data.report(self._setup.exp)
            self._record = RunRecord(self._setup, task, self._facts.identity, state)
            self._record.write(self._data)

    def keep(self, files: Mapping[Path, dict[str, Any]]) -> None:
        """Save the files that checkpoints will depend on, unless they are there and whole."""
        with self._group.apart():
            for path, state in files.items() if self._group.is_leader else ():
                try:
                    load_checkpoint(path)
                except UserError:
                    save_checkpoint(path, state)
                    logger.info("The checkpoints need %s. Keep it with them.", path)

    def save_baseline(self, task: Task, shards: "Shards | None" = None) -> None:
        """Save the validated starting model as each best checkpoint that is missing.

        All ranks call this, also on a resume, since a rollback may have set the best aside.
        """
        position, folder, group = self.position, self._setup.exp, self._group
        assert position.baseline
        names = [BEST_ERROR_NAME, *([BEST_LOSS_NAME] if task.loss_weights else [])]
        names = group.broadcast([name for name in names if not (folder / name).exists()])
        if BEST_ERROR_NAME in names or position.best_valid_error[0] == math.inf:
            position.best_valid_error = score_of(position.baseline, task.metric)
        stored = shards.collect(task.stored()) if shards and names else task.stored()
        if names and group.is_leader:
            state = stored | asdict(self._facts)
            state |= {"is_baseline": True, "baseline": position.baseline}
            state |= {"step": position.baseline["step"], "epoch": 0, "epochs_done": 0}
            data = serialize(state)
            if not all(write_checkpoint(folder / name, data) for name in names):
                raise UserError(
                    f"{folder}: the starting model could not be saved. Free some space and run "
                    "the same command."
                )
        group.barrier()

    @contextmanager
    def rolling_back_if_diverged(self, advice: str) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            if not self._group.is_leader:
                self._group.fail_together(str(error))
            outlook = self._experiment.go_back(self.health.sound_step)
            self._record.note_divergence(self.position.step)
            raise Diverged(f"{error} {advice} {outlook}.") from None

    def save(self, training: TrainingState, names: list[str], *, must_succeed: bool) -> None:
        """Save one checkpoint under each of `names`. All ranks call this."""
        if not names:
            return
        gathered = training.gather() if self._group.is_leader or self._setup.is_sharded else {}
        if self._group.is_leader:
            position, folder = self.position, self._setup.exp
            released = position.sound_file
            self._update_sound_file(names)
            state = gathered | asdict(self._facts) | asdict(position)
            state |= {"health": asdict(self.health), "history": self._record.history}
            state[_LIMIT_KEY] = self._data.max_size
            tensors = [tensor for tensor in tensors_in(state) if tensor.is_floating_point()]
            if not torch.nn.utils.get_total_norm(tensors, math.inf).isfinite():
                raise Diverged(f"the weights are non-finite at step {position.step}.")
            if save_under(folder, names, state, self._setup.train, released):
                if name := numbered_name(names):
                    position.newest_file = (position.step, name)
            elif must_succeed:
                raise UserError(
                    f"{folder}: step {position.step} could not be saved. Free some space and "
                    "run the same command: it will resume from the last good checkpoint."
                )
        self._group.barrier()

    def _update_sound_file(self, names: list[str]) -> None:
        position, sound_step = self.position, self.health.sound_step
        if self.is_finished and sound_step == position.step - 1:  # A healthy end needs no fallback.
            position.sound_file = numbered_name(names) or position.newest_file[1]
        elif position.newest_file[0] <= sound_step:
            position.sound_file = position.newest_file[1]
