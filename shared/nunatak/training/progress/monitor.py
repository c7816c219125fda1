"""Collects each step's metrics on the device, and reads them back and logs them at intervals."""

import logging
import sys
import time
from collections.abc import Mapping
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from nunatak.data.batching.train_data import Units
from nunatak.logs import FILE_ONLY, progress_bar
from nunatak.reporting.media import Sample
from nunatak.training.checkpointing.divergence import MOST_BAD_SHARE, Diverged, Health
from nunatak.training.loss_scale import OVERFLOW, LossScale
from nunatak.training.progress.sinks import (
    MediaLog,
    StepLog,
    TensorBoard,
    WeightsAndBiases,
    texts_of,
)
from nunatak.training.setup import TrainSetup

logger = logging.getLogger(__name__)

BAD_STREAKS_ALLOWED = 3  # limit on scattered bad steps, as a multiple of --max-bad-steps
_BAD_STEPS_AT_END = 3
SLOW_RANK_WAIT = 0.25  # warn of a rank whose data wait exceeds the others' median by this much


class StepRecord(NamedTuple):
    """What the loop knows of one step without reading from the device."""

    step: int
    epoch: int
    lr: float
    ids: list[str]  # of this rank
    counts: list[float]  # of all ranks, for each loss
    size: float  # of all ranks' batches, in the data's unit
    data_wait: float  # seconds
    figures: Tensor  # on the device: this rank's summed losses, then the gradient norm


class Monitor:
    """Collects the steps' metrics, and writes them to the terminal, the logs and the dashboards.

    They stay on the device until `read_back`, so that other steps need no sync.
    """

    def __init__(
        self,
        setup: TrainSetup,
        loss_weights: Mapping[str, float],
        units: Units,
        step: int,
        health: Health,
        loss_scale: LossScale | None,
        *,
        is_resumed: bool,
    ) -> None:
        exp_dir, group = setup.exp, setup.group
        kept = step if is_resumed else -1  # the last step whose logs stay
        self._config, self._loss_weights, self._group = setup.train, loss_weights, group
        self._items, self._throughput = units.items, units.throughput or units.unit
        self._health = health  # as of the last read-back
        self._loss_scale = loss_scale
        self._pending: list[StepRecord] = []
        self._metrics = StepLog(exp_dir / "metrics.jsonl")
        self._ids = StepLog(exp_dir / f"cuts-rank-{group.rank}.jsonl")
        self._boards: list[MediaLog | TensorBoard | WeightsAndBiases] = []
        if group.is_leader:
            # Every rank's ids, since the crashed run may have had more ranks.
            for log in (self._metrics, *map(StepLog, exp_dir.glob("cuts-rank-*.jsonl"))):
                log.rewind(kept)
            self._boards.append(MediaLog(exp_dir, kept))
            if self._config.tensorboard:
                self._boards.append(TensorBoard(exp_dir / "tensorboard", kept))
            if self._config.wandb:
                self._boards.append(
                    WeightsAndBiases(exp_dir, setup.settings.plain("result", "run"))
                )
        group.barrier()
        self._ids.rewind(kept)  # Rank 0 cannot see it on another node's disk.
        self._has_bar = group.is_leader and sys.stderr.isatty()
        self._bar = progress_bar("training", None, "step", shown=self._has_bar)
        self._bar.n = self._bar.last_print_n = self._bar.initial = self._first_step = step
        self._started = self._window_start = time.monotonic()
        self._total_steps = step

    def add(self, record: StepRecord, total_steps: int) -> None:
        self._pending.append(record)
        if self._config.log_cut_ids:
            self._ids.write({"step": record.step, "epoch": record.epoch, "ids": record.ids})
        self._bar.total = self._total_steps = total_steps
        self._bar.set_description(f"epoch {record.epoch}", refresh=False)
        self._bar.update()

    def read_back(self) -> dict[str, Any]:
        """The log record of the steps since the last call. All ranks call it together."""
        steps, self._pending = self._pending, []
        with self._group.watch("finishing its steps"):
            figures = torch.stack([step.figures for step in steps]).double().cpu().numpy()
        elapsed = time.monotonic() - self._window_start
        is_bad = ~np.isfinite(figures[:, -1])  # the norm is the same on all ranks
        bad_ids = {step.step: step.ids for step, bad in zip(steps, is_bad, strict=True) if bad}
        wait = min(1.0, sum(step.data_wait for step in steps) / elapsed)
        sums, waits, bad_ids_by_rank = zip(
            *self._group.gather((np.where(is_bad[:, None], 0, figures[:, :-1]), wait, bad_ids)),
            strict=True,
        )
        totals = np.sum(sums, axis=0)  # (steps, losses), over all ranks
        counts = np.array([step.counts for step in steps])
        step_losses = totals / np.maximum(counts, 1) @ [*self._loss_weights.values()]
        # In fp16 an overflow is how the loss scale is found, and says nothing about the run.
        is_judged = figures[:, -1] != OVERFLOW
        judged = list(compress(steps, is_judged))
        self._check_steps(judged, step_losses[is_judged].tolist(), bad_ids_by_rank)
        means = totals[~is_bad].sum(axis=0) / np.maximum(counts[~is_bad].sum(axis=0), 1)
        losses = dict(zip(self._loss_weights, means.tolist(), strict=True))
        has_good = not is_bad.all()
        record: dict[str, Any] = {
            "step": steps[-1].step,
            "epoch": steps[-1].epoch,
            "loss": weighted_loss(losses, self._loss_weights) if has_good else None,
            "lr": steps[-1].lr,
            f"{self._throughput}_per_s": sum(step.size for step in steps) / elapsed,
            "data_wait": max(waits),
            "grad_norm": float(figures[~is_bad, -1].mean()) if has_good else None,
            "skipped_steps": len(bad_ids),
        }
        if self._loss_scale:
            record["loss_scale"] = self._loss_scale.value.item()
        if len(losses) > 1 and has_good:
            record |= {f"{name}_loss": loss for name, loss in losses.items()}
        if len(waits) > 1:
            record["data_wait_rank"] = slowest = int(np.argmax(waits))
            others = float(np.median(np.delete(waits, slowest)))
            if self._group.is_leader and max(waits) > others + SLOW_RANK_WAIT:
                logger.warning(
                    f"rank {slowest} is slow: its data wait is {max(waits):.0%} of the time, "
                    f"against {others:.0%} on the others. Check its disk, or raise --num-workers."
                )
        return record

    def _check_steps(
        self,
        steps: list[StepRecord],
        losses: list[float],
        bad_ids: tuple[dict[int, list[str]], ...],
    ) -> None:
        health = self._health
        for step, loss in zip(steps, losses, strict=True):
            if step.step in bad_ids[0]:
                health.add(step.step, None)
            elif any(step.counts):  # A step of fillers alone says nothing about the weights.
                health.add(step.step, loss)
            if step.step in bad_ids[0] and self._group.is_leader:
                by_rank = (f"rank {r}: {' '.join(ids[step.step])}" for r, ids in enumerate(bad_ids))
                logger.warning(
                    f"Step {step.step} had a non-finite loss or gradient, and was skipped on all "
                    f"ranks. Its {self._items}: {'; '.join(by_rank)}"
                )
            if health.bad_streak >= self._config.max_bad_steps:
                self._fail_on_bad_steps(step.step)
            if health.bad_score >= BAD_STREAKS_ALLOWED * self._config.max_bad_steps:
                raise Diverged(
                    f"up to step {step.step}, over {MOST_BAD_SHARE:.0%} of the recent steps had a "
                    f"non-finite loss or gradient; the log names their {self._items}."
                )

    def check_end(self, step: int) -> None:
        """Refuse to finish on diverged weights, which no later step can mend."""
        health = self._health
        if health.bad_streak >= min(_BAD_STEPS_AT_END, step):
            self._fail_on_bad_steps(step)
        if health.has_exploded(step):
            raise Diverged(
                f"the loss has risen from {health.lowest_loss:.3g} to {health.mean_loss:.3g} by "
                f"the last step, {step}."
            )

    def _fail_on_bad_steps(self, step: int) -> None:
        raise Diverged(
            f"the last {self._health.bad_streak} steps, up to step {step}, had a non-finite loss "
            f"or gradient; the log names their {self._items}."
        )

    def report(self, record: dict[str, Any], samples: Mapping[str, Sample]) -> None:
        if not self._group.is_leader:
            return
        self._metrics.write(record)
        for board in self._boards:
            board.write(record, samples)
        if record["epoch"]:
            self._log_progress(record)
        valid = [
            f"{k[6:]} {v:.4g}"
            for k, v in record.items()
            if k.startswith("valid_") and v is not None
        ]
        if valid:
            model = f"epoch {record['epoch']}" if record["epoch"] else "starting model"
            logger.info("%s, step %d: validation %s", model, record["step"], ", ".join(valid))
        for name, text in texts_of(samples).items():
            logger.info("  %s: %s", name, text, extra=FILE_ONLY)

    def _log_progress(self, record: dict[str, Any]) -> None:
        step = record["step"]
        loss = "none" if record["loss"] is None else f"{record['loss']:.3f}"
        speed = f"{record[f'{self._throughput}_per_s']:.0f} {self._throughput.replace('_', ' ')}/s"
        self._bar.set_postfix_str(f"loss {loss}, {speed}", refresh=False)
        pace = (time.monotonic() - self._started) / max(1, step - self._first_step)
        left = tqdm.format_interval(pace * max(0, self._total_steps - step))
        rank = f" (rank {record['data_wait_rank']})" if "data_wait_rank" in record else ""
        logger.info(
            f"epoch {record['epoch']}, step {step}/{self._total_steps}: loss {loss}, lr "
            f"{record['lr']:.2e}, {speed}, data wait {record['data_wait']:.0%}{rank}, {left} left",
            extra=FILE_ONLY if self._has_bar else None,
        )

    def restart_clock(self) -> None:
        """Exclude validation and saving from the throughput."""
        self._window_start = time.monotonic()

    def close(self) -> None:
        self._bar.close()
        for board in self._boards:
            board.close()


def weighted_loss(losses: Mapping[str, float], weights: Mapping[str, float]) -> float:
    return sum(weight * losses[name] for name, weight in weights.items())
