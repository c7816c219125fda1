"""How the learning rate moves over a run."""

import math
from typing import Any

from nunatak.optim.optimizers import OptimizerConfig

MAX_WARMUP_SHARE = 0.2  # a short run still gets to its peak rate
FINAL_LR_SHARE = 0.01
# OneCycle (Smith and Topin, 2017) with torch's defaults: the rise, and the first and last rates.
ONE_CYCLE_RISE, ONE_CYCLE_START, ONE_CYCLE_END = 0.3, 1 / 25, 1 / 25e4


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


class Schedule:
    """`batch_size` is one batch's limit, and a step holds `batches_per_step` over all ranks."""

    def __init__(self, config: OptimizerConfig, batch_size: float, batches_per_step: int) -> None:
        self._config = config
        growth = batch_size * batches_per_step / (config.base_batch_size or batch_size)
        self.peak = config.lr * growth ** {"none": 0, "sqrt": 0.5, "linear": 1}[config.lr_scaling]
        self._reductions = self._validations_without_gain = 0

    def rate(self, step: int, share_done: float) -> float:
        """For step number `step`, from 1, whose middle lies at `share_done` of the run."""
        config = self._config
        warm = min(1.0, max(step / config.warmup_steps, share_done / MAX_WARMUP_SHARE))
        if config.schedule == "cosine":
            factor = warm * _cosine(1, FINAL_LR_SHARE, share_done)
        elif config.schedule == "plateau":
            factor = warm * config.plateau_factor**self._reductions
        elif config.schedule == "noam":
            factor = min(step / config.warmup_steps, math.sqrt(config.warmup_steps / step))
        elif share_done < ONE_CYCLE_RISE:
            factor = _cosine(ONE_CYCLE_START, 1, share_done / ONE_CYCLE_RISE)
        else:
            factor = _cosine(1, ONE_CYCLE_END, (share_done - ONE_CYCLE_RISE) / (1 - ONE_CYCLE_RISE))
        return self.peak * factor

    def after_validation(self, *, is_best: bool) -> None:
        if self._config.schedule == "plateau":
            self._validations_without_gain = 0 if is_best else self._validations_without_gain + 1
            if self._validations_without_gain > self._config.plateau_patience:
                self._reductions, self._validations_without_gain = self._reductions + 1, 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "cuts": self._reductions,
            "validations_without_gain": self._validations_without_gain,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reductions = state["cuts"]
        self._validations_without_gain = state["validations_without_gain"]
