"""The training loop. It sees tensors, batch shapes and counts, and no particular task or data."""

import functools
import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NoReturn

import torch

from nunatak.config import flag
from nunatak.data.batching.train_data import StepBatches, TrainData
from nunatak.data.run import Run
from nunatak.errors import EXIT_UNFINISHED, UserError
from nunatak.logs import FILE_ONLY
from nunatak.reporting.media import Sample
from nunatak.runtime.checkpoints.baseline import read_outcome, score_of
from nunatak.runtime.checkpoints.file import BEST_ERROR_NAME, BEST_LOSS_NAME
from nunatak.runtime.precision import PrecisionConfig
from nunatak.tasks.base import Start, Task
from nunatak.training import startup
from nunatak.training.average import RunningAverage
from nunatak.training.checkpointing.checkpointer import Checkpointer
from nunatak.training.checkpointing.divergence import rescue_advice
from nunatak.training.checkpointing.saving import announce_disk_use
from nunatak.training.checkpointing.state import Stateful, StepHook, TrainingState
from nunatak.training.config import InitConfig, SpeedConfig, TrainConfig
from nunatak.training.memory_advice import is_out_of_memory, memory_advice
from nunatak.training.optim.config import unsharded_optimizer
from nunatak.training.optim.optimizers import can_be_sharded, optimizer_name
from nunatak.training.optim.schedules import Progress, Schedule
from nunatak.training.progress.monitor import Monitor, StepRecord
from nunatak.training.progress.profile import Profile
from nunatak.training.setup import TrainSetup
from nunatak.training.stepper import Stepper
from nunatak.training.validation import Interrupted, OutOfMemory, validate

logger = logging.getLogger(__name__)


def _is_due(count: int, interval: int) -> bool:
    return interval > 0 and count % interval == 0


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
        self._group, self._config, self._hooks = run.group, run[TrainConfig], dict(hooks or {})
        if schedule.config.schedule == "plateau" and not data.valid_names:
            raise UserError("--schedule plateau needs a dev part. Prepare one, or use another.")
        kind = optimizer_name(optimizer)
        if run.flags.get("optimizer", kind) != kind:
            raise UserError(
                f"--optimizer has no effect, as this recipe builds {kind}. Leave it out."
            )
        self.setup = TrainSetup(
            group=run.group,
            exp=run.folders.exp,
            recipe=run.recipe,
            train=self._config,
            speed=run[SpeedConfig],
            precision=run[PrecisionConfig],
            settings=run.settings,
            rebuild=run.rebuild,
        )
        if self._config.shard_model and not can_be_sharded(optimizer):
            raise UserError(unsharded_optimizer(kind))
        if self._config.shard_model and self._hooks:
            raise UserError(
                f"the hook {min(self._hooks)} would see only a part of the weights. Leave out "
                "--shard-model, and save memory with --activation-checkpointing true."
            )
        self._rescue_advice = rescue_advice(run)
        # What a new run takes from --init-from's checkpoint, besides the weights.
        init, earlier = run[InitConfig], run.starting_model[0] if run.starting_model else {}
        wanted = {"step": init.init_step, "optimizer": init.init_optimizer}
        self._inherited = {key: earlier[key] for key in wanted if earlier and wanted[key]}
        self._files = task.start.files
        self._baseline = task.start.baseline if data.valid_names else None
        task.start = Start()
        identity = task.identity() | data.identity() | {"optimizer": kind}
        if task.lora:
            identity |= {"use_lora": True, "lora_r": init.lora_r, "lora_alpha": init.lora_alpha}
        self.checkpoints = Checkpointer(self.setup, data, identity)
        self._last_step = math.inf  # estimated from the first step on

    def run(self) -> int:
        """Train to the end or until a signal comes, and return the exit status."""
        config, checkpoints = self._config, self.checkpoints
        with ExitStack() as stack:
            saved = checkpoints.open(stack)
            self._position = position = checkpoints.position
            if checkpoints.is_finished and not position.unvalidated:
                logger.info("Training finished at step %d already; nothing to do.", position.step)
                self._log_outcome()
                return 0
            try:
                self._start(saved)
            except Interrupted:
                logger.info("Stopped before the first step. Run the same command to go on.")
                return EXIT_UNFINISHED
            del saved
            stack.enter_context(closing(self._monitor))
            stack.enter_context(checkpoints.rolling_back_if_diverged(self._rescue_advice))
            steps, profile = self.data.steps(config.accum_grad), None
            if self.setup.speed.profile:
                profile = stack.enter_context(closing(Profile(self.setup.exp, self._group)))
            stops = False
            if record := position.unvalidated:
                stops = self._validate_and_save(record, [f"checkpoint-{position.step}.pt"])
            while not (stops or checkpoints.is_finished):
                if profile:
                    profile.before_step(
                        min(self._last_step, config.max_steps or math.inf) - position.step
                    )
                stops = self._train_step(steps)
        if position.unvalidated or not checkpoints.is_finished:
            logger.info("Stopped at step %d. Run the same command to go on.", position.step)
            return EXIT_UNFINISHED
        logger.info("Training finished at step %d, in %s", position.step, self.setup.exp)
        self._log_outcome()
        return 0

    def _log_outcome(self) -> None:
        if not (self._group.is_leader and (outcome := read_outcome(self.setup.exp))):
            return
        if outcome.has_improved:
            logger.info("%s", outcome)
        else:
            logger.warning(
                f"{outcome} So {BEST_ERROR_NAME}, which decoding and export use, holds the "
                "starting model. Try a lower --lr, or more data."
            )

    @property
    def best_valid_error(self) -> float:
        """The lowest value of the task's metric on dev so far. Infinite before the first."""
        return self.checkpoints.position.best_valid_error[0]

    def _start(self, saved: tuple[dict[str, Any], Path] | None) -> None:
        setup, task, data, checkpoints = self.setup, self.task, self.data, self.checkpoints
        state, restore = saved[0] if saved else None, functools.partial(self._restore, saved)
        checkpoints.keep(self._files)
        self._files = {}
        if self._baseline and self._position.baseline:  # The task still has the starting weights.
            checkpoints.save_baseline(self._baseline)
        self._stepper = stepper = startup.make_stepper(setup, task, data, self.optimizer, restore)
        if data.is_auto:
            startup.choose_batch_limit(setup, stepper, data, checkpoints.auto_limit(state))
        checkpoints.record_start(task, state)
        batches_per_step = setup.group.world_size * setup.train.accum_grad
        task.step_size = batches_per_step * data.max_size / data.units.length_per_unit
        samples = {} if saved or self._position.baseline else self._validate_baseline()
        self._baseline = None  # It may be a second model, whose memory the batches need.
        startup.prepare_shapes(setup, stepper, data)
        self._rate_scale = self._schedule.scale(data.batch_size, batches_per_step)
        if self._rate_scale != 1:
            peak = stepper.updater.peak_rate * self._rate_scale
            logger.info("Scaled to the total batch size, the peak learning rate is %.3g.", peak)
        error = score_of(self._position.baseline or {}, task.metric)[0]
        if (caution := self._schedule.caution(error)) != 1:
            self._rate_scale *= caution
            logger.info(
                f"The starting model's {task.metric.upper()} is only {error:.1f}%, so the peak "
                f"learning rate is {stepper.updater.peak_rate * self._rate_scale:.2g}."
            )
        step, health = self._position.step, checkpoints.health
        self._monitor = Monitor(
            setup,
            task.loss_weights,
            data.units,
            step,
            health,
            stepper.loss_scale,
            is_resumed=bool(saved),
        )
        if self._position.baseline and not saved:
            self._monitor.report(self._position.baseline, samples)

    def _validate_baseline(self) -> dict[str, Sample]:
        """Validate and save the starting model, if there is one, and return its samples."""
        if self._baseline is None:
            return {}
        logger.info("Validating the starting model.")
        try:
            task, stepper = self._baseline, self._stepper
            shards = stepper.shards if task is self.task else startup.place(self.setup, task)
            result = validate(task, shards, stepper, self.data, None, self._group)
        except OutOfMemory:
            self._group.fail_together(
                "out of memory in the validation of the starting model. Run again with a lower "
                f"{flag(self.data.units.limit_option)}."
            )
        record = {"step": self._position.step, "epoch": 0, "loss": None}
        self._position.baseline = record | result.figures
        self.checkpoints.save_baseline(task, shards)
        return result.samples

    def _restore(self, saved: tuple[dict[str, Any], Path] | None, stepper: Stepper) -> None:
        """Load a resumed run's state, or what --init-optimizer and --init-step ask for."""
        parts: dict[str, Stateful] = {
            "optimizer": stepper.updater,
            "schedule": self._schedule,
            "data": self.data,
        }
        if stepper.loss_scale:
            parts["loss_scale"] = stepper.loss_scale
        self._average = RunningAverage(self.task.model) if self._config.average_period else None
        self._state = TrainingState(self.task, parts, self._hooks, self._average, stepper.shards)
        if saved:
            self._state.load(*saved)
        else:
            self._position.step = self._inherited.get("step", 0)
            if "optimizer" in (earlier := self._inherited):
                earlier = stepper.shards.distribute(earlier) if stepper.shards else earlier
                stepper.updater.load_state_dict(earlier["optimizer"])
        self._inherited.clear()  # It may hold gigabytes.
        self.task.step.fill_(self._position.step)

    def _train_step(self, steps: Iterator[StepBatches]) -> bool:
        """Take one step, then log, validate and save as due. True if a rank was asked to stop."""
        group, config, position = self._group, self._config, self._position
        names, started = list(self.task.loss_weights), time.monotonic()
        with group.watch("loading data"):
            step = next(steps)
        data_wait = time.monotonic() - started

        unreadable = [message for batch in step.batches for message in batch.unreadable]
        for message in unreadable:
            logger.warning("%s Skipped.", message)
        own_counts = [self.task.counts(batch) for batch in step.batches]
        stops, lost, size, *counts = group.sum(
            [group.stop_requested, len(unreadable), sum(batch.size for batch in step.batches)]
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
        figures: torch.Tensor | None
        try:
            with group.watch("computing a step", meets_peers=True):
                totals = dict(zip(names, counts, strict=True))
                figures = self._stepper.step(step.batches, seeds, totals, factor)
                for hook in self._hooks.values():
                    hook.after_step(self.task, skipped=~figures[-1].isfinite())
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            figures = None
        if figures is None:  # Out here, the exception no longer holds the step's tensors.
            self._fail_out_of_memory(step, ids)
        record = StepRecord(
            step=position.step,
            epoch=step.epoch,
            lr=self._stepper.updater.peak_rate * factor,
            ids=ids,
            counts=counts,
            size=size,
            data_wait=data_wait,
            figures=figures,
        )
        self._monitor.add(record, self._estimate_last_step(step))
        return self._after_step(step, stops > 0)

    def _fail_out_of_memory(self, step: StepBatches, ids: list[str]) -> NoReturn:
        items, limit = self.data.units.items, flag(self.data.units.limit_option)
        logger.error("Out of memory on the %s %s", items, " ".join(ids), extra=FILE_ONLY)
        largest = max(step.batches, key=lambda batch: batch.size)
        raise UserError(
            f"out of memory at step {self._position.step}, on {len(ids)} {items} "
            f"({' '.join(ids[:3])} ...; the log has all). Run again with a lower {limit}: it will "
            f"resume.{memory_advice(self.setup, self.task, self.optimizer, largest)}"
        )

    def _estimate_last_step(self, step: StepBatches) -> int:
        """With --num-epochs this is an estimate, as epochs can differ in their number of steps."""
        config, epoch_end = self._config, self._position.step + step.steps_left
        last = config.max_steps or 0
        if config.num_epochs is not None:
            by_epochs = epoch_end + (config.num_epochs - step.epoch) * step.epoch_steps
            last = min(by_epochs, last or by_epochs)
        if self._last_step == math.inf and self._group.is_leader:
            # The size of the optimiser's state is known only after a step.
            epochs = step.epoch + (last - epoch_end) // step.epoch_steps
            state = self._state.view()
            announce_disk_use(self.setup.exp, state, config, steps=last, epochs=epochs)
        self._last_step = last
        return last

    def _count_unreadable(self, lost: int, own: list[str], step: StepBatches) -> None:
        position, share = self._position, self._config.max_unreadable_share
        position.unreadable += lost
        if lost and position.unreadable > math.ceil(share * self.data.num_items):
            last = next(message for messages in self._group.gather(own) for message in messages)
            self._group.fail_together(
                f"{position.unreadable} of {self.data.num_items} {self.data.units.items} could not "
                f"be read in epoch {step.epoch}, more than --max-unreadable-share {share:g}. The "
                f"last: {last}"
            )
        if not step.steps_left:
            position.unreadable = 0

    def _after_step(self, step: StepBatches, stops: bool) -> bool:
        config, monitor, number = self._config, self._monitor, self._position.step
        is_last, ends_epoch = self.checkpoints.is_finished, not step.steps_left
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
        if is_last:
            monitor.check_end(number)
        if validates and self.data.valid_names:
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
        result, fits = None, True
        try:
            if not stops:
                stepper, group = self._stepper, self._group
                result = validate(
                    self.task, stepper.shards, stepper, self.data, self._average, group
                )
        except Interrupted as cause:
            fits = not isinstance(cause, OutOfMemory)
        position.unvalidated = record if result is None else None
        if result is None:
            self._save(list({*names, f"checkpoint-{position.step}.pt"}), must_succeed=True)
            if not fits:
                self._group.fail_together(
                    f"out of memory in the validation of step {position.step}, which is saved. "
                    f"Run again with a lower {flag(self.data.units.limit_option)}: it will resume "
                    "with that validation."
                )
            return True
        position.prefers_average = result.prefers_average
        loss = score_of(result.figures, self.task.metric)[1]
        self._schedule.after_validation(is_best=loss < position.best_valid_loss)
        if loss < position.best_valid_loss:
            position.best_valid_loss = loss
            if loss < score_of(position.baseline or {}, self.task.metric)[1]:
                names.append(BEST_LOSS_NAME)
        if self.task.metric and result.score < position.best_valid_error:
            position.best_valid_error = result.score
            names.append(BEST_ERROR_NAME)
        self._monitor.report(record | result.figures, result.samples)
        self._save(names, must_succeed=self.checkpoints.is_finished)
        return False

    def _save(self, names: list[str], *, must_succeed: bool) -> None:
        # Every rank's log of ids is complete by now, since all ranks met in `read_back`.
        self.checkpoints.save(self._state, names, must_succeed=must_succeed)
        self._monitor.restart_clock()
