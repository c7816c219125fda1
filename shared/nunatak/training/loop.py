"""The one training loop. It knows a task, its data and the ranks, and no model or corpus."""

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nunatak.batching.plan import FILLER_BATCH
from nunatak.batching.train_data import PlannedData, StepBatches
from nunatak.checkpoints.file import BEST_NAME, deserialize, load_weights
from nunatak.config import Settings
from nunatak.errors import EXIT_UNFINISHED, UserError
from nunatak.files import try_writing, write_text
from nunatak.logs import FILE_ONLY, log_to_file
from nunatak.optim.optimizers import OptimizerConfig
from nunatak.optim.schedules import Schedule
from nunatak.precision import PrecisionConfig
from nunatak.ranks.group import Group
from nunatak.reporting.media import Sample
from nunatak.tasks.base import Task
from nunatak.training.config import SpeedConfig, TrainConfig
from nunatak.training.memory import check_memory, find_max_frames, is_out_of_memory
from nunatak.training.monitor import Monitor, StepRecord
from nunatak.training.profile import Profile
from nunatak.training.resume import Experiment, RunFacts
from nunatak.training.stepper import Stepper
from nunatak.training.validation import validate

logger = logging.getLogger(__name__)

OPTION_GROUPS = (TrainConfig, OptimizerConfig, PrecisionConfig, SpeedConfig)


def _is_due(count: int, interval: int) -> bool:
    return interval > 0 and count % interval == 0


class WarmStart(NamedTuple):
    """What a new run takes from an earlier one, beside the weights. A resumed run has its own."""

    step: int = 0
    optimizer: dict[str, Any] | None = None


class Trainer:
    """`identity` must stay the same over a resume. Its keys are option names, or phrases."""

    def __init__(
        self,
        task: Task,
        data: PlannedData,
        settings: Settings,
        identity: dict[str, Any],
        exp_dir: Path,
        group: Group,
        warm_start: WarmStart | None = None,
    ) -> None:
        self._task, self._data, self._settings, self._group = task, data, settings, group
        self._config, self._optimizer_config = settings[TrainConfig], settings[OptimizerConfig]
        self._schedule = self._new_schedule()
        if self._optimizer_config.schedule == "plateau" and not data.can_validate:
            raise UserError("--schedule plateau needs a dev part. Prepare one, or use another.")
        identity = identity | {"optimizer": self._optimizer_config.optimizer}
        self._facts = RunFacts(identity, settings.plain("result"))
        self._experiment = Experiment(exp_dir, self._config)
        self._step, self._first_optimizer = warm_start or WarmStart()
        self._last_step = self._config.max_steps or math.inf  # as far as is known
        self._best_loss = math.inf
        self._unreadable = 0  # cuts, in this epoch

    def run(self) -> int:
        """Train to the end or until a signal, and return the exit status."""
        group = self._group
        group.check_agreement(self._settings.plain("result", "run") | self._facts.identity)
        with ExitStack() as stack:
            if group.is_leader:
                stack.enter_context(self._experiment.lock())
            state = self._resume()
            if self._is_finished():
                logger.info("Training finished at step %d already; nothing to do.", self._step)
                return 0
            self._start(state)
            del state
            stack.enter_context(closing(self._monitor))
            steps = self._data.steps(self._config.accum_grad)
            profile = None
            if self._settings[SpeedConfig].profile:
                profile = stack.enter_context(closing(Profile(self._experiment.folder, group)))
            while not self._is_finished():
                if profile:
                    profile.before_step(self._last_step - self._step)
                if self._train_step(steps) and not self._is_finished():
                    logger.info("Stopped at step %d. Run the same command to go on.", self._step)
                    return EXIT_UNFINISHED
        logger.info("Training finished at step %d, in %s", self._step, self._experiment.folder)
        return 0

    def _new_schedule(self) -> Schedule:
        batches_per_step = self._group.world_size * self._config.accum_grad
        return Schedule(self._optimizer_config, self._data.batch_size, batches_per_step)

    def _is_finished(self) -> bool:
        return self._config.is_finished(self._step, self._data.epoch - 1)

    def _resume(self) -> dict[str, Any] | None:
        """The leader sends its checkpoint, so the other nodes need no shared disk."""
        group, folder = self._group, self._experiment.folder
        saved = self._experiment.find_start(self._facts) if group.is_leader else None
        data = group.broadcast_bytes(saved.data if saved else b"")
        with try_writing(folder / "log"):
            log_to_file(folder / "log" / f"log-train-rank-{group.rank}.txt")
        if not data:
            return None
        path = saved.path if saved else Path("the leader's checkpoint")
        state = saved.state if saved else deserialize(data, path)
        load_weights(self._task.model, state["model"], path)
        self._data.load_state_dict(state["data"])
        self._step, self._best_loss = state["step"], state["best_valid_loss"]
        self._unreadable = state["unreadable"]
        self._schedule.load_state_dict(state["schedule"])
        logger.info("Resuming from %s, at step %d.", path, self._step)
        return state

    def _start(self, state: dict[str, Any] | None) -> None:
        group, folder, task = self._group, self._experiment.folder, self._task
        precision = self._settings[PrecisionConfig]
        logger.info(
            "Training %.2fM parameters on %s in %s, world size %d (%s).",
            sum(parameter.numel() for parameter in task.parameters()) / 1e6,
            *(group.device.type, "bf16" if precision.uses_bf16(group.device) else "fp32"),
            *(group.world_size, group.launcher),
        )
        logger.info("Rank %d is process %d.", group.rank, os.getpid(), extra=FILE_ONLY)
        speed, data = self._settings[SpeedConfig], self._data
        try:
            self._stepper = Stepper(task, self._optimizer_config, precision, group, speed)
            if moments := state["optimizer"] if state else self._first_optimizer:
                self._stepper.load_optimizer(moments)
            self._first_optimizer = None
            with group.watch("warming up", meets_peers=True):
                self._stepper.warm_up(self._data.dummy_batch(FILLER_BATCH.shape))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError("out of memory before the first batch. Use a smaller model.") from None
        if self._settings.is_auto("max_duration") and not data.planner.settings.max_rows:
            self._choose_max_duration(state)
        if self._schedule.peak != self._optimizer_config.lr:
            logger.info("Scaled to the size of a step, the peak rate is %.3g.", self._schedule.peak)
        data.report(folder)
        check_memory(self._stepper, data)
        self._stepper.speed_up(map(data.dummy_batch, data.planner.shapes))
        if group.is_leader:
            with try_writing(folder / "config.yaml"):
                write_text(folder / "config.yaml", self._settings.to_yaml())
        streak = state["bad_streak"] if state else 0
        self._monitor = Monitor(
            folder, self._settings, task.loss_weights, group, self._step, streak
        )

    def _choose_max_duration(self, state: dict[str, Any] | None) -> None:
        """A resumed run keeps what it found, so that its batches stay the same."""
        if state and state["settings"]["max_duration"] == "auto":
            frames = state["data"]["trained"][-1][0]["max_frames"]
        else:
            frames = find_max_frames(self._stepper, self._data, self._group)
        self._data.set_max_frames(frames)
        self._schedule = self._new_schedule()
        if state:
            self._data.load_state_dict(state["data"])
            self._schedule.load_state_dict(state["schedule"])
        logger.info("--max-duration auto is %.0f s.", frames / self._data.frames_per_second)

    def _train_step(self, steps: Iterator[StepBatches]) -> bool:
        """Take one step, and all that falls due after it. True if a rank was asked to stop."""
        group, config, names = self._group, self._config, list(self._task.loss_weights)
        started = time.monotonic()
        with group.watch("loading data"):
            step = next(steps)
        data_wait = time.monotonic() - started

        unreadable = [message for batch in step.batches for message in batch.unreadable]
        for message in unreadable:
            logger.warning("%s Skipped.", message)
        own_counts = [self._task.counts(batch) for batch in step.batches]
        stops, lost, seconds, *counts = group.sum(
            [group.stop_requested, len(unreadable), sum(batch.seconds for batch in step.batches)]
            + [sum(batch_counts[name] for batch_counts in own_counts) for name in names]
        )
        self._count_unreadable(int(lost), unreadable, step)

        self._step += 1
        epochs = step.epoch - 1 + step.epoch_share + 0.5 / step.epoch_steps
        share = config.share_done(self._step - 0.5, epochs)
        lr = self._schedule.rate(self._step, share)
        ids = [name for batch in step.batches for name in batch.ids]
        seeds = [(config.seed, *seed) for seed in step.seeds]
        try:
            with group.watch("computing a step", meets_peers=True):
                totals = dict(zip(names, counts, strict=True))
                figures = self._stepper.step(step.batches, seeds, totals, lr)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            logger.error("Out of memory on the cuts %s", " ".join(ids), extra=FILE_ONLY)
            raise UserError(
                f"out of memory at step {self._step}, on {len(ids)} cuts ({' '.join(ids[:3])} ...; "
                "the log has all). Run again with a lower --max-duration: it will resume."
            ) from None
        record = StepRecord(self._step, step.epoch, lr, ids, counts, seconds, data_wait, figures)
        self._last_step = total_steps = self._total_steps(step)
        self._monitor.add(record, total_steps)
        self._after_step(step, stops > 0)
        return stops > 0

    def _total_steps(self, step: StepBatches) -> int:
        """An estimate if the length is in epochs, since speed factors change an epoch's size."""
        config = self._config
        if config.num_epochs is None:
            return config.max_steps or 0
        total = self._step + step.steps_left + (config.num_epochs - step.epoch) * step.epoch_steps
        return min(total, config.max_steps or total)

    def _count_unreadable(self, lost: int, own: list[str], step: StepBatches) -> None:
        self._unreadable += lost
        share = self._config.max_unreadable_share
        if lost and self._unreadable > math.ceil(share * self._data.num_cuts):
            last = next(message for messages in self._group.gather(own) for message in messages)
            self._group.fail_together(
                f"{self._unreadable} of {self._data.num_cuts} cuts could not be read in epoch "
                f"{step.epoch}, more than --max-unreadable-share {share:g}. The last: {last}"
            )
        if not step.steps_left:
            self._unreadable = 0

    def _after_step(self, step: StepBatches, stops: bool) -> None:
        config, monitor = self._config, self._monitor
        is_last, ends_epoch = self._is_finished(), not step.steps_left
        validates = is_last or _is_due(self._step, config.valid_interval)
        validates |= ends_epoch and _is_due(step.epoch, config.valid_every_n_epochs)
        saves_epoch = ends_epoch and _is_due(step.epoch, config.save_every_n_epochs)
        names = [f"epoch-{step.epoch}.pt"] if saves_epoch else []
        if is_last or stops or _is_due(self._step, config.save_every_n):
            names.append(f"checkpoint-{self._step}.pt")
        if not (names or validates or self._step == 1 or _is_due(self._step, config.log_interval)):
            return
        record = monitor.read_back()
        if is_last and monitor.bad_streak >= min(3, self._step):  # it ended before the limit
            monitor.fail_on_bad_steps(self._step)
        samples: dict[str, Sample] = {}
        if validates and (batches := self._data.valid_batches()) is not None:
            figures, samples = validate(self._stepper, batches, self._group)
            record |= figures
            if record["valid_loss"] is not None and record["valid_loss"] < self._best_loss:
                self._best_loss = record["valid_loss"]
                names.append(BEST_NAME)
            self._schedule.after_validation(is_best=BEST_NAME in names)
        monitor.report(record, samples)
        if names:
            # If the leader saves, every rank's log of cuts is already whole: they met in read_back.
            if self._group.is_leader:
                self._save(step.epoch, names, must_succeed=is_last or stops)
            self._group.barrier()
        monitor.restart_clock()

    def _save(self, epoch: int, names: list[str], *, must_succeed: bool) -> None:
        state = {
            **self._task.description(),
            **asdict(self._facts),
            "model": self._task.model.state_dict(),
            "optimizer": self._stepper.optimizer.state_dict(),
            "data": self._data.state_dict(),
            "schedule": self._schedule.state_dict(),
            "step": self._step,
            "epoch": epoch,
            "best_valid_loss": self._best_loss,
            "bad_streak": self._monitor.bad_streak,
            "unreadable": self._unreadable,
        }
        moments = [t for entry in state["optimizer"]["state"].values() for t in entry.values()]
        tensors = [t for t in (*state["model"].values(), *moments) if t.is_floating_point()]
        if not torch.nn.utils.get_total_norm(tensors, math.inf).isfinite():
            raise UserError(
                f"the weights are non-finite at step {self._step}, so they were not saved. "
                "Lower --lr and run again: it will resume from the last checkpoint."
            )
        if not self._experiment.save(state, names) and must_succeed:
            raise UserError(
                f"{self._experiment.folder}: step {self._step} could not be saved. Free some space "
                "and run the same command: it will resume from the last good checkpoint."
            )
