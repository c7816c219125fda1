"""The one training loop. It knows a task, its data and the ranks, and no model or corpus."""

import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nunatak.config import from_values
from nunatak.data.batching.config import BatchingConfig
from nunatak.data.batching.plan import FILLER_BATCH
from nunatak.data.batching.train_data import StepBatches, TrainData
from nunatak.data.run import Run
from nunatak.errors import EXIT_UNFINISHED, UserError
from nunatak.files import read_records, try_writing
from nunatak.logs import FILE_ONLY, log_to_file
from nunatak.runtime.checkpoints.file import BEST_ERROR_NAME, BEST_LOSS_NAME, deserialize
from nunatak.runtime.precision import PrecisionConfig
from nunatak.tasks.base import Task
from nunatak.training.average import RunningAverage
from nunatak.training.checkpointing.divergence import Diverged, Health, health_of, rescue_advice
from nunatak.training.checkpointing.record import RunRecord, files_to_write
from nunatak.training.checkpointing.resume import Experiment, RunFacts
from nunatak.training.checkpointing.saving import (
    announce_disk_use,
    numbered_name,
    save_under,
    tensors_in,
)
from nunatak.training.checkpointing.state import Position, Stateful, StepHook, TrainingState
from nunatak.training.config import InitConfig, SpeedConfig, TrainConfig
from nunatak.training.memory import (
    check_memory,
    check_memory_beside_graphs,
    find_max_frames,
    is_out_of_memory,
)
from nunatak.training.optim.optimizers import optimizer_name
from nunatak.training.optim.schedules import Progress, Schedule
from nunatak.training.progress.monitor import Monitor, StepRecord
from nunatak.training.progress.profile import Profile
from nunatak.training.speed.choice import choose_paths
from nunatak.training.speed.paths import OVERLAP
from nunatak.training.stepper import Stepper
from nunatak.training.validation import OutOfMemory, validate

logger = logging.getLogger(__name__)


def _is_due(count: int, interval: int) -> bool:
    return interval > 0 and count % interval == 0


@contextmanager
def _keeping_buffers(task: Task) -> Iterator[None]:
    """The dummy batches of the start-up must leave no trace in running statistics."""
    before = {name: buffer.clone() for name, buffer in task.named_buffers()}
    yield
    for name, buffer in task.named_buffers():
        buffer.copy_(before[name])


class Trainer:
    """Trains `task` on `data` with any torch optimiser, validating and saving as the flags say.

    The same command resumes from the newest checkpoint, unless the task, the data or the kind of
    optimiser differs from that checkpoint's. Each of `hooks` runs after every step, and is saved
    in checkpoints under its name.
    """

    def __init__(
        self,
        task: Task,
        data: TrainData,
        optimizer: torch.optim.Optimizer,
        schedule: Schedule,
        run: Run,
        hooks: Mapping[str, StepHook] | None = None,
    ) -> None:
        self.task, self.data, self.optimizer, self._schedule = task, data, optimizer, schedule
        self._run, self._group, self._folder = run, run.group, run.folders.exp
        self._config, self._hooks = run[TrainConfig], dict(hooks or {})
        if schedule.config.schedule == "plateau" and not data.can_validate:
            raise UserError("--schedule plateau needs a dev part. Prepare one, or use another.")
        kind = optimizer_name(optimizer)
        if run.flags.get("optimizer", kind) != kind:
            raise UserError(
                f"--optimizer has no effect, as this recipe builds {kind}. Leave it out."
            )
        identity = task.identity() | data.identity() | {"optimizer": kind}
        self._facts = RunFacts(identity=identity, settings=run.settings.plain("result"))
        self._position, self._health = Position(), Health()
        self._last_step = math.inf  # This is an estimate, from the first step on.

    def run(self) -> int:
        """Train to the end or until a signal comes, and return the exit status."""
        group, config = self._group, self._config
        group.check_agreement(self._run.settings.plain("result", "run") | self._facts.identity)
        experiment = Experiment(self._folder, config)
        with ExitStack() as stack:
            if group.is_leader:
                experiment.refuse_foreign(files_to_write(self._run))
                stack.enter_context(experiment.lock())
            saved = self._find_checkpoint(experiment)
            position = self._position
            if self._is_finished() and not position.unvalidated:
                logger.info("Training finished at step %d already; nothing to do.", position.step)
                return 0
            self._start(saved)
            del saved
            stack.enter_context(closing(self._monitor))
            stack.enter_context(self._going_back_if_diverged(experiment))
            steps, profile = self.data.steps(config.accum_grad), None
            if self._run[SpeedConfig].profile:
                profile = stack.enter_context(closing(Profile(self._folder, group)))
            stops = False
            if record := position.unvalidated:
                stops = self._validate_and_save(record, [f"checkpoint-{position.step}.pt"])
            while not (stops or self._is_finished()):
                if profile:
                    profile.before_step(
                        min(self._last_step, config.max_steps or math.inf) - position.step
                    )
                stops = self._train_step(steps)
        if position.unvalidated or not self._is_finished():
            logger.info("Stopped at step %d. Run the same command to go on.", position.step)
            return EXIT_UNFINISHED
        logger.info("Training finished at step %d, in %s", position.step, self._folder)
        return 0

    @contextmanager
    def _going_back_if_diverged(self, experiment: Experiment) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            if not self._group.is_leader:
                self._group.fail_together(str(error))
            outlook = experiment.go_back(self._health.sound_step)
            self._record.note_divergence(self._position.step)
            raise Diverged(f"{error} {rescue_advice(self._run)} {outlook}.") from None

    @property
    def best_valid_error(self) -> float:
        """The lowest error rate on dev so far, in per cent. It is infinite before the first."""
        return self._position.best_valid_error[0]

    def _is_finished(self) -> bool:
        return self._config.is_finished(self._position.step, self._position.epochs_done)

    def _find_checkpoint(self, experiment: Experiment) -> tuple[dict[str, Any], Path] | None:
        """The leader sends its checkpoint, so the other nodes need no shared disk."""
        group = self._group
        saved = experiment.find_start(self._facts) if group.is_leader else None
        data = group.broadcast_bytes(saved.data if saved else b"")
        with try_writing(self._folder / "log"):
            log_to_file(self._folder / "log" / f"log-train-rank-{group.rank}.txt")
        if not data:
            return None
        path = saved.path if saved else Path("the leader's checkpoint")
        state = saved.state if saved else deserialize(data, path)
        self._position = from_values(Position, state)
        self._health = health_of(state, read_records(self._folder / "metrics.jsonl"))
        if name := numbered_name(state["saved_as"]):
            self._position.newest_file = (state["step"], name)
        if state["settings"] != self._facts.settings and not self._health.is_diverging:
            self._health.rebase()
        logger.info("Resuming from %s, at step %d.", path, self._position.step)
        return state, path

    def _start(self, saved: tuple[dict[str, Any], Path] | None) -> None:
        run, group, task, data = self._run, self._group, self.task, self.data
        precision = run[PrecisionConfig].for_training(group.device)
        size = sum(p.numel() for p in task.parameters())
        logger.info(
            f"Training {size / 1e6:.2f}M parameters on {group.device.type} in "
            f"{precision.format_on(group.device)}, world size "
            f"{group.world_size} ({group.launcher})."
        )
        logger.info("Rank %d is process %d.", group.rank, os.getpid(), extra=FILE_ONLY)
        paths = choose_paths(run, task, data)
        if OVERLAP in paths.taken:
            data.overlap_copies()
        with ExitStack() as stack:
            try:
                self._stepper = Stepper(
                    task,
                    self.optimizer,
                    group,
                    precision=precision,
                    grad_clip=self._config.grad_clip,
                    paths=paths,
                    gradient_sum=run[SpeedConfig].gradient_sum,
                    few_shapes=run[BatchingConfig].sampler == "plan",
                )
                self._load(saved)
                stack.enter_context(_keeping_buffers(task))
                with group.watch("warming up", meets_peers=True):
                    self._stepper.warm_up(data.dummy_batch(FILLER_BATCH.shape))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                raise UserError(
                    "out of memory before the first batch. Use a smaller model."
                ) from None
            if run.settings.is_auto("max_duration") and not self._facts.settings["batch_size"]:
                self._choose_max_duration(saved[0] if saved else None)
            if group.is_leader:
                data.report(self._folder)
                self._record = RunRecord(run, task, self._facts.identity, saved and saved[0])
                self._record.write(data)
            batches_per_step = group.world_size * self._config.accum_grad
            task.step_seconds = batches_per_step * data.max_frames / data.frames_per_second
            check_memory(self._stepper, data)
            self._stepper.speed_up(map(data.dummy_batch, data.shapes), self._config.accum_grad)
            with group.apart():
                check_memory_beside_graphs(self._stepper, data)
        self._rate_scale = self._schedule.scale(data.batch_size, batches_per_step)
        if self._rate_scale != 1:
            peak = self._stepper.updater.peak_rate * self._rate_scale
            logger.info("Scaled to the size of a step, the peak rate is %.3g.", peak)
        step, loss_scale = self._position.step, self._stepper.loss_scale
        self._monitor = Monitor(run, task.loss_weights, step, self._health, loss_scale)

    def _load(self, saved: tuple[dict[str, Any], Path] | None) -> None:
        """Restore a resumed run, or take over what --init-optimizer and --init-step ask for."""
        updater, init = self._stepper.updater, self._run[InitConfig]
        parts: dict[str, Stateful] = {
            "optimizer": updater,
            "schedule": self._schedule,
            "data": self.data,
        }
        if self._stepper.loss_scale:
            parts["loss_scale"] = self._stepper.loss_scale
        self._average = RunningAverage(self.task.model) if self._config.average_period else None
        self._state = TrainingState(self.task, parts, self._hooks, self._average)
        if saved:
            self._state.load(*saved)
        elif self._run.starting_model:
            earlier = self._run.starting_model[0]
            self._position.step = earlier["step"] if init.init_step else 0
            if init.init_optimizer:
                updater.load_state_dict(earlier["optimizer"])
        self._run.starting_model = None  # It may hold gigabytes.
        self.task.step.fill_(self._position.step)

    def _choose_max_duration(self, state: dict[str, Any] | None) -> None:
        """A resumed run keeps the limit that it found, so that its batches stay the same."""
        if state and state["settings"]["max_duration"] == "auto":
            frames = state["max_frames"]
        else:
            frames = find_max_frames(self._stepper, self.data, self._group)
        self.data.set_max_frames(frames)
        logger.info("--max-duration auto is %.0f s.", frames / self.data.frames_per_second)

    def _train_step(self, steps: Iterator[StepBatches]) -> bool:
        """Take one step, and do all that falls due after it. True if a rank was asked to stop."""
        group, config, position = self._group, self._config, self._position
        names, started = list(self.task.loss_weights), time.monotonic()
        with group.watch("loading data"):
            step = next(steps)
        data_wait = time.monotonic() - started

        unreadable = [message for batch in step.batches for message in batch.unreadable]
        for message in unreadable:
            logger.warning("%s Skipped.", message)
        own_counts = [self.task.counts(batch) for batch in step.batches]
        stops, lost, seconds, *counts = group.sum(
            [group.stop_requested, len(unreadable), sum(batch.seconds for batch in step.batches)]
            + [sum(batch_counts[name] for batch_counts in own_counts) for name in names]
        )
        self._count_unreadable(int(lost), unreadable, step)

        position.step, position.epoch = position.step + 1, step.epoch
        position.prefers_average = False
        position.epochs_done = step.epoch - 1 if step.steps_left else step.epoch
        self.task.step.fill_(position.step)
        epochs = step.epoch - 1 + step.epoch_share + 0.5 / step.epoch_steps
        share = config.share_done(position.step - 0.5, epochs)
        progress = Progress(step=position.step, epochs=epochs, share=share, epoch=step.epoch)
        factor = self._schedule.factor(progress) * self._rate_scale
        ids = [name for batch in step.batches for name in batch.ids]
        seeds = [(config.seed, *seed) for seed in step.seeds]
        try:
            with group.watch("computing a step", meets_peers=True):
                totals = dict(zip(names, counts, strict=True))
                figures = self._stepper.step(step.batches, seeds, totals, factor)
                for hook in self._hooks.values():
                    hook.after_step(self.task, skipped=~figures[-1].isfinite())
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            logger.error("Out of memory on the cuts %s", " ".join(ids), extra=FILE_ONLY)
            raise UserError(
                f"out of memory at step {position.step}, on {len(ids)} cuts ({' '.join(ids[:3])} "
                "...; the log has all). Run again with a lower --max-duration: it will resume."
            ) from None
        record = StepRecord(
            step=position.step,
            epoch=step.epoch,
            lr=self._stepper.updater.peak_rate * factor,
            ids=ids,
            counts=counts,
            audio_seconds=seconds,
            data_wait=data_wait,
            figures=figures,
        )
        self._monitor.add(record, self._estimate_last_step(step))
        return self._after_step(step, stops > 0)

    def _estimate_last_step(self, step: StepBatches) -> int:
        """A length in epochs gives only an estimate, as speed factors change an epoch's size."""
        config, epoch_end = self._config, self._position.step + step.steps_left
        last = config.max_steps or 0
        if config.num_epochs is not None:
            by_epochs = epoch_end + (config.num_epochs - step.epoch) * step.epoch_steps
            last = min(by_epochs, last or by_epochs)
        if self._last_step == math.inf and self._group.is_leader:
            # Only after a step is it known how much state an optimiser keeps.
            epochs = step.epoch + (last - epoch_end) // step.epoch_steps
            state = self._state.gather()
            if self._average:  # It has no sample yet, but every later checkpoint will hold it.
                state["average"] = self._average.state_dict()
            announce_disk_use(self._folder, state, config, steps=last, epochs=epochs)
        self._last_step = last
        return last

    def _count_unreadable(self, lost: int, own: list[str], step: StepBatches) -> None:
        position, share = self._position, self._config.max_unreadable_share
        position.unreadable += lost
        if lost and position.unreadable > math.ceil(share * self.data.num_cuts):
            last = next(message for messages in self._group.gather(own) for message in messages)
            self._group.fail_together(
                f"{position.unreadable} of {self.data.num_cuts} cuts could not be read in epoch "
                f"{step.epoch}, more than --max-unreadable-share {share:g}. The last: {last}"
            )
        if not step.steps_left:
            position.unreadable = 0

    def _after_step(self, step: StepBatches, stops: bool) -> bool:
        config, monitor, number = self._config, self._monitor, self._position.step
        is_last, ends_epoch = self._is_finished(), not step.steps_left
        validates = is_last or _is_due(number, config.valid_interval)
        validates |= ends_epoch and _is_due(step.epoch, config.valid_every_n_epochs)
        saves_epoch = ends_epoch and _is_due(step.epoch, config.save_every_n_epochs)
        names = [f"epoch-{step.epoch}.pt"] if saves_epoch else []
        if self._average:
            if self._position.restarts_average:
                self._average.restart()
            if ends_epoch or is_last or _is_due(number, config.average_period):
                self._average.add()
        self._position.restarts_average = saves_epoch if config.save_every_n_epochs else ends_epoch
        if is_last or stops or _is_due(number, config.save_every_n):
            names.append(f"checkpoint-{number}.pt")
        if not (names or validates or number == 1 or _is_due(number, config.log_interval)):
            return False
        record = monitor.read_back()
        if is_last and self._health.bad_streak >= min(3, number):  # It ended before the limit.
            monitor.fail_on_bad_steps(number)
        if validates and self.data.can_validate:
            return self._validate_and_save(record, names, stops)
        monitor.report(record, {})
        self._save(names, must_succeed=is_last or stops)
        return stops

    def _validate_and_save(
        self, record: dict[str, Any], names: list[str], stops: bool = False
    ) -> bool:
        """Return True if the run must stop, which leaves this validation to the resumed run.

        A launcher kills a run soon after it asks it to stop, so the checkpoint cannot wait.
        """
        position = self._position
        batches = self.data.valid_batches
        others = self.data.other_valid_sets()
        result, fits = None, True
        try:
            if not stops:
                result = validate(self._stepper, batches, others, self._average, self._group)
        except OutOfMemory:
            fits = False
        position.unvalidated = record if result is None else None
        if result is None:
            self._save(list({*names, f"checkpoint-{position.step}.pt"}), must_succeed=True)
            if not fits:
                self._group.fail_together(
                    f"out of memory in the validation of step {position.step}, which is saved. "
                    "Run again with a lower --max-duration: it will resume with that validation."
                )
            return True
        position.prefers_average = result.prefers_average
        if (loss := result.figures["valid_loss"]) is not None and loss < position.best_valid_loss:
            position.best_valid_loss = loss
            names.append(BEST_LOSS_NAME)
        if self.task.metric and result.score < position.best_valid_error:
            position.best_valid_error = result.score
            names.append(BEST_ERROR_NAME)
        self._schedule.after_validation(is_best=BEST_LOSS_NAME in names)
        self._monitor.report(record | result.figures, result.samples)
        self._save(names, must_succeed=self._is_finished())
        return False

    def _save(self, names: list[str], *, must_succeed: bool) -> None:
        # When the leader saves, every rank's log of cuts is whole, since they met in read_back.
        if names and self._group.is_leader:
            position = self._position
            position.max_frames = self.data.max_frames
            released = position.sound_file
            self._update_sound_file(names)
            state = self._state.gather() | asdict(self._facts) | asdict(position)
            state |= {"health": asdict(self._health), "history": self._record.history}
            tensors = [tensor for tensor in tensors_in(state) if tensor.is_floating_point()]
            if not torch.nn.utils.get_total_norm(tensors, math.inf).isfinite():
                raise Diverged(f"the weights are non-finite at step {position.step}.")
            if save_under(self._folder, names, state, self._config, released):
                if name := numbered_name(names):
                    position.newest_file = (position.step, name)
            elif must_succeed:
                raise UserError(
                    f"{self._folder}: step {position.step} could not be saved. Free some space and "
                    "run the same command: it will resume from the last good checkpoint."
                )
        if names:
            self._group.barrier()
        self._monitor.restart_clock()

    def _update_sound_file(self, names: list[str]) -> None:
        position, sound_step = self._position, self._health.sound_step
        if self._is_finished() and sound_step == position.step - 1:  # It ends well: keep no extra.
            position.sound_file = numbered_name(names) or position.newest_file[1]
        elif position.newest_file[0] <= sound_step:
            position.sound_file = position.newest_file[1]
