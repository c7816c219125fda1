"""The optimiser and its learning rate."""

from dataclasses import dataclass
from typing import Literal

import torch

from nunatak.config import option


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
