"""Finds the last step before a run diverged, so that a checkpoint from before it is kept.

The weights blow up some time before the loss turns non-finite, so a finite checkpoint need not be
"sound", that is, from before the divergence. A step's loss judges the weights before that step.
"""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nunatak.data.run import Run
from nunatak.errors import UserError
from nunatak.runtime.precision import PrecisionConfig
from nunatak.training.config import InitConfig
from nunatak.training.optim.config import SCALED_ADAM_LR, OptimizerConfig

MOST_BAD_SHARE = 0.2  # Above this fraction of non-finite steps, `Health.bad_score` keeps growing.
_SMOOTHING = 0.1  # The mean loss is an exponential moving average over about ten steps.
_SPIKE_RISE, _DIVERGED_RISE = 2, 10  # multiples of the lowest mean loss so far
_LOSS_NOISE = 0.5  # In nats per token. Near a loss of zero, a ratio alone means nothing.
_HOPELESS_LOSS = 12  # nats per token: worse than guessing among 100,000 tokens
_WHERE = "(for run.sh, after `--`)"
_USUAL_LR_FACTOR = 5  # icefall's, for the Noam schedule
# Diverging weights give some ordinary losses between the spikes, so those count only after a while.
_PROBATION_STEPS, _LONG_PROBATION_STEPS = 10, 100


class Diverged(UserError):
    """Training cannot continue from the current weights."""


@dataclass
class Health:
    """The state of the divergence detector, which checkpoints store."""

    sound_step: int = 0  # the latest step whose weights are known to be sound
    bad_streak: int = 0  # consecutive non-finite steps
    bad_score: float = 0  # rises with each non-finite step, and decays with finite ones
    probation: int = 0  # normal steps still needed before one counts as sound
    mean_loss: float | None = None
    lowest_loss: float = math.inf  # the lowest `mean_loss` so far

    def add(self, step: int, loss: float | None) -> None:
        """`loss` is None if the step was skipped as non-finite."""
        if loss is None:
            self.bad_streak, self.bad_score = self.bad_streak + 1, self.bad_score + 1
            self.probation = max(self.probation, _PROBATION_STEPS)
            return
        self.bad_streak, self.probation = 0, max(0, self.probation - 1)
        self.bad_score = max(0, self.bad_score - MOST_BAD_SHARE / (1 - MOST_BAD_SHARE))
        if self._has_risen(loss, _DIVERGED_RISE):
            self.probation = _LONG_PROBATION_STEPS
        elif self._has_risen(loss, _SPIKE_RISE):
            self.probation = max(self.probation, _PROBATION_STEPS)
        if not self.probation:
            self.sound_step = step - 1
        mean = loss if self.mean_loss is None else self.mean_loss
        self.mean_loss = mean + _SMOOTHING * (loss - mean)
        self.lowest_loss = min(self.lowest_loss, self.mean_loss)

    def _has_risen(self, loss: float, factor: float) -> bool:
        # A recipe's own loss may be negative.
        return loss - self.lowest_loss > (factor - 1) * abs(self.lowest_loss) + _LOSS_NOISE

    @property
    def _is_mean_high(self) -> bool:
        return self.mean_loss is not None and self._has_risen(self.mean_loss, _DIVERGED_RISE)

    @property
    def is_diverging(self) -> bool:
        return self.bad_streak > 1 or self._is_mean_high

    def has_exploded(self, step: int) -> bool:
        """Whether the loss is far too high, for longer than one bad batch explains."""
        # Where no run of normal steps confirms the lowest loss, it may be one easy first batch's.
        is_sure = self.sound_step >= _PROBATION_STEPS or (self.mean_loss or 0) > _HOPELESS_LOSS
        return is_sure and self._is_mean_high and step - self.sound_step > _PROBATION_STEPS

    def rebase(self) -> None:
        """Reset the baseline loss, which new settings may legitimately raise."""
        self.mean_loss, self.lowest_loss, self.probation = None, math.inf, 0


def health_of(state: Mapping[str, Any], metrics: Iterable[Mapping[str, Any]]) -> Health:
    """A checkpoint's health. If it holds none, the logged losses stand in for each step's."""
    if "health" in state:
        return Health(**state["health"])
    health = Health()
    for record in metrics:
        if record["step"] <= state["step"]:
            health.add(record["step"], record["loss"])
    health.bad_streak = state.get("bad_streak", 0)
    return health


def rescue_advice(run: Run) -> str:
    is_fp16 = run.settings[PrecisionConfig].precision == "fp16"
    overflow = " If the activations overflow fp16, give --precision fp32 too." if is_fp16 else ""
    return _rate_advice(run) + overflow


def _rate_advice(run: Run) -> str:
    """Name the flag to change, as the user spelled it, and a learning rate that should hold."""
    if "lr" not in run.options_read:
        return f"Lower the learning rate in {run.recipe / 'train.py'}, and run the same command."
    if factor := run.flags.get("lr_factor"):
        lower = min(factor / 2, _USUAL_LR_FACTOR)
        return f"Run the same command with --lr-factor {lower:g} {_WHERE}."
    config = run.settings[OptimizerConfig]
    usual = SCALED_ADAM_LR if config.optimizer == "scaled-adam" else OptimizerConfig.lr
    if run.settings[InitConfig].init_from:
        usual /= 10
    is_icefalls = any(word.replace("_", "-").startswith("--base-lr") for word in sys.argv)
    name = "--base-lr" if is_icefalls else "--lr"
    # A learning rate near the usual one is halved. One far above it is a mistake.
    lower = config.lr / 2 if config.lr <= 10 * usual else usual
    return f"Run the same command with {name} {lower:g} {_WHERE}, in place of {config.lr:g}."
