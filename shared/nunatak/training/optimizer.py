"""The optimiser and its learning rate."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from nunatak.config import option

MAX_WARMUP_SHARE = 0.2  # a short run still gets to its peak rate
FINAL_LR_SHARE = 0.01
# OneCycle (Smith and Topin, 2017) with torch's defaults: the rise, and the first and last rates.
ONE_CYCLE_RISE, ONE_CYCLE_START, ONE_CYCLE_END = 0.3, 1 / 25, 1 / 25e4


@dataclass(frozen=True)
class OptimizerConfig:
    """Optimiser."""

    optimizer: Literal["adamw", "adam", "sgd"] = option("adamw", "sgd has momentum 0.9")
    lr: float = option(1e-3, "Peak learning rate", at_least=0, replaces="lr_factor")
    schedule: Literal["cosine", "noam", "onecycle", "plateau"] = option(
        "cosine", "How the rate moves; all but onecycle begin with the warm-up"
    )
    warmup_steps: int = option(1000, "Steps to reach the peak rate", at_least=1)
    plateau_patience: int = option(2, "plateau: validations without gain to sit out", at_least=0)
    plateau_factor: float = option(0.5, "plateau: what a cut multiplies by", at_least=0, at_most=1)
    lr_scaling: Literal["none", "sqrt", "linear"] = option(
        "none", "Scale --lr by the size of a step, over all ranks, against --base-batch-size"
    )
    base_batch_size: float | None = option(
        None,
        "The step that --lr is meant for: seconds, or cuts with --batch-size (default: one batch)",
        at_least=0.01,
    )
    weight_decay: float = option(0.01, "Of matrices; biases and norms have none", at_least=0)
    grad_clip: float = option(5.0, "Largest gradient norm; 0 for no clipping", at_least=0)


def make_optimizer(model: torch.nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    # Fused on the CPU too: only that form can skip a bad step without a read-back.
    if config.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, config.lr, momentum=0.9, fused=True)
        for parameter in trained:  # a skipped first step would leave these uninitialised
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, config.lr, betas=(0.9, 0.98), fused=True)


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


class Schedule:
    """`batch_size` is one batch's limit, and a step holds `batches_per_step` over all ranks."""

    def __init__(self, config: OptimizerConfig, batch_size: float, batches_per_step: int) -> None:
        self._config = config
        growth = batch_size * batches_per_step / (config.base_batch_size or batch_size)
        self.peak = config.lr * growth ** {"none": 0, "sqrt": 0.5, "linear": 1}[config.lr_scaling]
        self._cuts = self._validations_without_gain = 0

    def rate(self, step: int, share_done: float) -> float:
        """For step number `step`, from 1, whose middle lies at `share_done` of the run."""
        config = self._config
        warm = min(1.0, max(step / config.warmup_steps, share_done / MAX_WARMUP_SHARE))
        if config.schedule == "cosine":
            factor = warm * _cosine(1, FINAL_LR_SHARE, share_done)
        elif config.schedule == "plateau":
            factor = warm * config.plateau_factor**self._cuts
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
                self._cuts, self._validations_without_gain = self._cuts + 1, 0

    def state_dict(self) -> dict[str, Any]:
        return {"cuts": self._cuts, "validations_without_gain": self._validations_without_gain}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cuts = state["cuts"]
        self._validations_without_gain = state["validations_without_gain"]
