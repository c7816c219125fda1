"""Learning-rate schedules."""

import math
from typing import Any, NamedTuple

from nunatak.training.optim.config import ScheduleConfig

MAX_WARMUP_FRACTION = 0.2  # of the run, so that a short run still reaches the peak learning rate
FINAL_LR_FRACTION = 0.01
# OneCycle (Smith and Topin, 2017), with torch's defaults: the fraction of the run spent rising, and
# the initial and final learning rates over the peak.
ONE_CYCLE_RISE, ONE_CYCLE_START, ONE_CYCLE_END = 0.3, 1 / 25, 1 / 25e4

_LEAST_CAUTION = 0.2


class Progress(NamedTuple):
    """Training progress, at the middle of the next step."""

    step: int  # Steps count from 1.
    epochs: float  # epochs completed, with the fraction of the current one
    share: float  # fraction of the run completed, from 0 to 1
    epoch: int  # the current epoch, counted from 1


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


def _eden(config: ScheduleConfig, progress: Progress) -> float:
    """Eden (Yao et al., 2024) does not depend on the run's length. It counts whole epochs."""
    by_steps = (1 + (progress.step / config.lr_batches) ** 2) ** -0.25
    # ASR has turned --lr-passes into epochs. Any other task has one pass in an epoch.
    by_epochs = (1 + ((progress.epoch - 1) / (config.lr_passes or config.lr_epochs)) ** 2) ** -0.25
    warmed = min(1.0, progress.step / config.warmup_steps)
    return by_steps * by_epochs * (config.warmup_start + (1 - config.warmup_start) * warmed)


class Schedule:
    """A learning-rate schedule, as a multiplier of each parameter group's peak learning rate.

    This class has the schedules that --schedule names. Override `factor` for one of your own.
    """

    def __init__(self, config: ScheduleConfig) -> None:
        self.config = config
        self._reductions = self._validations_without_gain = 0

    def factor(self, progress: Progress) -> float:
        """This step's learning rate as a fraction of the peak."""
        config, step, share = self.config, progress.step, progress.share
        warm = min(1.0, max(step / config.warmup_steps, share / MAX_WARMUP_FRACTION))
        if config.schedule == "cosine":
            return warm * _cosine(1, FINAL_LR_FRACTION, share)
        if config.schedule == "plateau":
            return warm * config.plateau_factor**self._reductions
        if config.schedule == "eden":
            return _eden(config, progress)
        if config.schedule == "noam":
            return min(step / config.warmup_steps, math.sqrt(config.warmup_steps / step))
        if share < ONE_CYCLE_RISE:
            return _cosine(ONE_CYCLE_START, 1, share / ONE_CYCLE_RISE)
        return _cosine(1, ONE_CYCLE_END, (share - ONE_CYCLE_RISE) / (1 - ONE_CYCLE_RISE))

    def scale(self, batch_size: float, batches_per_step: int) -> float:
        """A constant multiplier, by which --lr-scaling follows the effective batch size."""
        growth = batch_size * batches_per_step / (self.config.base_batch_size or batch_size)
        return growth ** {"none": 0, "sqrt": 0.5, "linear": 1}[self.config.lr_scaling]

    def caution(self, baseline_error: float) -> float:
        """A constant multiplier, by which --full-lr-error spares a model that is good already."""
        full = self.config.full_lr_error
        return min(1.0, max(_LEAST_CAUTION, baseline_error / full)) if full else 1.0

    def after_validation(self, *, is_best: bool) -> None:
        if self.config.schedule == "plateau":
            self._validations_without_gain = 0 if is_best else self._validations_without_gain + 1
            if self._validations_without_gain > self.config.plateau_patience:
                self._reductions, self._validations_without_gain = self._reductions + 1, 0

    def state_dict(self) -> dict[str, Any]:
        return {"reductions": self._reductions, "without_gain": self._validations_without_gain}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reductions = state["reductions"]
        self._validations_without_gain = state["without_gain"]
