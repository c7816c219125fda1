"""The options of the optimiser and its schedule. Reading them needs no torch."""

from dataclasses import dataclass
from typing import Literal

from nunatak.config import Flags, Settings, option, refuse_idle_flags

SCALED_ADAM_LR = 0.045  # Its rate is a share of each tensor's size, and so far above the others'.


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimiser."""

    optimizer: Literal["adamw", "adam", "sgd", "muon", "scaled-adam"] = option(
        "adamw",
        "The optimiser. muon leaves embeddings, outputs and vectors to AdamW. sgd has a momentum "
        "of 0.9.",
    )
    lr: float = option(
        1e-3,
        f"The peak learning rate. For scaled-adam the default is {SCALED_ADAM_LR}.",
        at_least=0,
        replaces="lr_factor",
    )
    head_lr_scale: float = option(
        1.0, "All but the encoder learns at so many times --lr, as new heads need to.", at_least=0
    )
    weight_decay: float = option(
        0.01, "The weight decay of matrices. Biases and norms get none.", at_least=0
    )


@dataclass(frozen=True)
class ScheduleConfig:
    """The learning-rate schedule."""

    schedule: Literal["cosine", "noam", "onecycle", "plateau", "eden"] = option(
        "cosine", "How the rate moves. All but onecycle begin with the warm-up."
    )
    warmup_steps: int = option(1000, "The steps that it takes to reach the peak rate.", at_least=1)
    warmup_start: float = option(
        0.5, "With --schedule eden, begin at this share of the rate.", at_least=0, at_most=1
    )
    lr_batches: float = option(
        7500.0, "With --schedule eden, the rate falls markedly after so many steps.", at_least=1
    )
    lr_epochs: float = option(
        3.5,
        "With --schedule eden, it also falls markedly after so many epochs.",
        at_least=0.01,
        replaces="lr_passes",
    )
    lr_passes: float | None = option(
        None,
        "This is --lr-epochs in passes over the audio, however many an epoch has. icefall's has 3.",
        at_least=0.01,
    )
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


def check_optimizer_flags(settings: Settings, flags: Flags) -> None:
    """Refuse the flags of another schedule or optimiser."""
    config = settings[ScheduleConfig]
    no_plateau = config.schedule != "plateau" and f"--schedule {config.schedule}"
    no_eden = config.schedule != "eden" and f"--schedule {config.schedule}"
    is_scaled = settings[OptimizerConfig].optimizer == "scaled-adam"
    causes = {
        **dict.fromkeys(("warmup_start", "lr_batches", "lr_passes"), no_eden),
        "lr_epochs": no_eden or (flags.get("lr_passes") and "--lr-passes"),
        "weight_decay": is_scaled and flags.get("weight_decay") and "--optimizer scaled-adam",
        "warmup_steps": config.schedule == "onecycle" and "--schedule onecycle",
        **dict.fromkeys(("plateau_patience", "plateau_factor"), no_plateau),
        "base_batch_size": config.lr_scaling == "none" and "--lr-scaling none",
    }
    refuse_idle_flags(flags, causes)


def fit_learning_rate(settings: Settings, flags: Flags) -> Flags | None:
    """ScaledAdam's learning rate has a scale of its own, so none carries over to it or from it."""
    is_scaled = was_scaled = False  # The second is as of the layer that set the learning rate.
    for layer in settings.layers:
        if "optimizer" in layer:
            is_scaled = layer["optimizer"] == "scaled-adam"
        if "lr" in layer:
            was_scaled = is_scaled
    if is_scaled == was_scaled:
        return None
    return {"lr": SCALED_ADAM_LR if is_scaled else OptimizerConfig.lr}
