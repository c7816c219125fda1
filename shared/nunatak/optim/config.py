"""The options of the optimiser and its schedule. Reading them needs no torch."""

from dataclasses import dataclass
from typing import Literal

from nunatak.config import option


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimiser."""

    optimizer: Literal["adamw", "adam", "sgd"] = option(
        "adamw", "The optimiser. sgd has a momentum of 0.9."
    )
    lr: float = option(1e-3, "The peak learning rate.", at_least=0, replaces="lr_factor")
    weight_decay: float = option(
        0.01, "The weight decay of matrices. Biases and norms get none.", at_least=0
    )


@dataclass(frozen=True)
class ScheduleConfig:
    """The learning-rate schedule."""

    schedule: Literal["cosine", "noam", "onecycle", "plateau"] = option(
        "cosine", "How the rate moves. All but onecycle begin with the warm-up."
    )
    warmup_steps: int = option(1000, "The steps that it takes to reach the peak rate.", at_least=1)
    plateau_patience: int = option(
        2, "With --schedule plateau, sit out so many validations without a gain.", at_least=0
    )
    plateau_factor: float = option(
        0.5,
        "With --schedule plateau, multiply the rate by this when validation stops improving.",
        at_least=0,
        at_most=1,
    )
    lr_scaling: Literal["none", "sqrt", "linear"] = option(
        "none", "Scale --lr by the size of a step over all ranks, against --base-batch-size."
    )
    base_batch_size: float | None = option(
        None,
        "The size of the step that --lr is meant for, in seconds, or in cuts with --batch-size. "
        "The default is one batch.",
        at_least=0.01,
    )
