"""The optimisers that --optimizer names."""

import torch

from nunatak.optim.config import OptimizerConfig


def make_optimizer(task: torch.nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    """An optimiser over the task's trainable parameters, with weight decay on matrices only."""
    trained = [parameter for parameter in task.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    # A fused optimiser is the fastest, and skips a bad step without making the host wait.
    if config.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, config.lr, momentum=0.9, fused=True)
        for parameter in trained:  # a skipped first step would leave these uninitialised
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, config.lr, betas=(0.9, 0.98), fused=True)
