"""The optimiser and its learning rate."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from nunatak.config import option

MAX_WARMUP_SHARE = 0.2  # a short run still gets to its peak rate
FINAL_LR_SHARE = 0.01


@dataclass(frozen=True)
class OptimizerConfig:
    """Optimiser."""

    lr: float = option(1e-3, "Peak learning rate", at_least=0, replaces="lr_factor")
    schedule: Literal["cosine", "noam"] = option(
        "cosine", "After the warm-up: a cosine to the run's end, or one over the root of the step"
    )
    warmup_steps: int = option(1000, "Steps to reach the peak rate", at_least=1)
    weight_decay: float = option(0.01, "Of matrices; biases and norms have none", at_least=0)
    grad_clip: float = option(5.0, "Largest gradient norm; 0 for no clipping", at_least=0)


def make_optimizer(model: torch.nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    # Fused on the CPU too: only that form can skip a bad step without a read-back.
    return torch.optim.AdamW(groups, config.lr, betas=(0.9, 0.98), fused=True)


def learning_rate(config: OptimizerConfig, step: int, share_done: float) -> float:
    """For step number `step`, from 1, whose middle lies at `share_done` of the run."""
    if config.schedule == "noam":
        return config.lr * min(step / config.warmup_steps, math.sqrt(config.warmup_steps / step))
    warm = min(1.0, max(step / config.warmup_steps, share_done / MAX_WARMUP_SHARE))
    decay = (1 + math.cos(math.pi * share_done)) / 2
    return config.lr * warm * (FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * decay)
