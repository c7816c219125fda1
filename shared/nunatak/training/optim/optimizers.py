"""The optimisers that --optimizer names."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from nunatak.errors import UserError
from nunatak.training.optim.config import OptimizerConfig
from nunatak.training.optim.muon import Muon
from nunatak.training.optim.scaled_adam import ScaledAdam

Groups = list[dict[str, Any]]

# Output layers are not orthogonalised, which would inflate the updates of rare tokens' rows.
_OUTPUT_LAYER = re.compile(
    r"(.*\.)?(output|inter_outputs|feedbacks?|simple_frames|simple_context|to_frames)(\.\d+)?"
)


def optimizer_name(optimizer: torch.optim.Optimizer) -> str:
    """What --optimizer calls it, or else the name of its class."""
    return getattr(optimizer, "name", type(optimizer).__name__.lower())


def can_be_sharded(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is known to update each weight from that weight's own gradient alone."""
    optim = torch.optim
    kinds = optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop, optim.Adagrad, optim.RAdam
    return isinstance(optimizer, kinds)


def hidden_matrices(task: nn.Module) -> set[Tensor]:
    """The weights that mix a hidden layer's channels. A depthwise kernel mixes none."""
    return {
        parameter
        for path, module in task.named_modules()
        if not isinstance(module, nn.Embedding)
        and (".encoder." in path or not _OUTPUT_LAYER.fullmatch(path))
        for name, parameter in module.named_parameters(recurse=False)
        if "weight" in name and parameter.ndim > 1 and min(parameter.shape[:2]) > 1
    }


def _with_head_lr(groups: Groups, task: nn.Module, config: OptimizerConfig) -> Groups:
    """Split each group, so that the heads get --head-lr-scale times the encoder's learning rate."""
    if config.head_lr_scale == 1:
        return groups
    encoder = {p for name, p in task.named_parameters() if name.startswith("model.encoder.")}
    if not encoder:
        raise UserError("--head-lr-scale needs a model with an encoder and heads. Leave it out.")
    rates = {True: config.lr, False: config.lr * config.head_lr_scale}
    return [
        group | {"params": members, "lr": rate}
        for is_encoder, rate in rates.items()
        for group in groups
        if (members := [p for p in group["params"] if (p in encoder) == is_encoder])
    ]


def make_optimizer(task: torch.nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    """An optimiser over the task's trainable parameters, with weight decay on matrices only."""
    trained = [parameter for parameter in task.parameters() if parameter.requires_grad]
    # It learns each tensor's scale, so needs no weight decay.
    if config.optimizer == "scaled-adam":
        return ScaledAdam(_with_head_lr([{"params": trained}], task, config), config.lr)
    hidden = hidden_matrices(task) if config.optimizer == "muon" else set()
    others = [parameter for parameter in trained if parameter not in hidden]
    groups: Groups = [
        {"params": [p for p in others if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in others if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.optimizer == "muon":
        matrices: dict[str, Any] = {"params": [p for p in trained if p in hidden]}
        groups = [matrices, *(group | {"orthogonal": False} for group in groups)]
    groups = _with_head_lr(groups, task, config)
    if config.optimizer == "muon":
        return Muon(groups, config.lr, config.weight_decay)
    # A fused optimiser is the fastest, and skips a bad step without a host sync.
    if config.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, config.lr, momentum=0.9, fused=True)
        for parameter in trained:  # a skipped first step would leave these uninitialised
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, config.lr, betas=(0.9, 0.98), fused=True)
