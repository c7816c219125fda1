"""The options of the optimiser and its schedule. Reading them needs no torch."""

from dataclasses import dataclass
from typing import Any, Literal

from nunatak.config import Flags, Settings, option, refuse_idle_flags
from nunatak.errors import UserError

SCALED_ADAM_LR = 0.045  # ScaledAdam's learning rate is relative to each tensor's RMS.
LORA_LR = 1e-3  # Adapters need about ten times the learning rate of full fine-tuning.


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimiser."""

    optimizer: Literal["adamw", "adam", "sgd", "muon", "scaled-adam"] = option(
        "adamw",
        "Optimiser. muon uses AdamW for embeddings, outputs and vectors; sgd has momentum 0.9.",
    )
    lr: float = option(
        1e-3,
        "Peak learning rate.",
        at_least=0,
        replaces="lr_factor",
    )
    head_lr_scale: float = option(1.0, "Learning-rate multiplier for the heads.", at_least=0)
    weight_decay: float = option(
        0.01, "Weight decay of matrices; biases and norms have none.", at_least=0
    )


@dataclass(frozen=True)
class ScheduleConfig:
    """The learning-rate schedule."""

    schedule: Literal["cosine", "noam", "onecycle", "plateau", "eden"] = option(
        "cosine", "Learning-rate schedule."
    )
    warmup_steps: int = option(1000, "Warm-up steps.", at_least=1)
    warmup_start: float = option(
        0.5, "Eden: fraction of --lr at which the warm-up starts.", at_least=0, at_most=1
    )
    lr_batches: float = option(7500.0, "Eden: steps after which the decay sets in.", at_least=1)
    lr_epochs: float = option(
        3.5,
        "Eden: epochs after which the decay sets in.",
        at_least=0.01,
        replaces="lr_passes",
    )
    lr_passes: float | None = option(
        None,
        "--lr-epochs, counted in passes over the audio. An icefall epoch has 3.",
        at_least=0.01,
    )
    plateau_patience: int = option(
        2, "Plateau: validations without improvement before a decay.", at_least=0
    )
    plateau_factor: float = option(
        0.5,
        "Plateau: learning-rate multiplier at each decay.",
        at_least=0,
        at_most=1,
    )
    lr_scaling: Literal["none", "sqrt", "linear"] = option(
        "none", "Scale --lr by the global batch size over --base-batch-size."
    )
    base_batch_size: float | None = option(
        None,
        "Global batch size that --lr was tuned for, in seconds, or in cuts with --batch-size. "
        "(default: one batch)",
        at_least=0.01,
    )
    full_lr_error: float | None = option(
        None,
        "In fine-tuning, the starting model's dev error rate in % that gets all of --lr. A better "
        "model gets less in proportion, down to a fifth.",
        at_least=0.01,
    )


def unsharded_optimizer(name: str) -> str:
    """The refusal of an optimiser that --shard-model cannot take."""
    return (
        f"--shard-model true gives each rank a part of every matrix, and {name} needs whole ones. "
        "Give --optimizer adamw, or leave it out and give --activation-checkpointing true."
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
        "full_lr_error": not settings.values.get("init_from") and "a run from scratch",
        "base_batch_size": config.lr_scaling == "none" and "--lr-scaling none",
    }
    refuse_idle_flags(flags, causes)


def lora_defaults(settings: Settings, flags: Flags, tuning: Flags) -> Flags:
    """The values that override `tuning`, the starting model's defaults for full fine-tuning."""
    if not settings.values["use_lora"]:
        refuse_idle_flags(flags, dict.fromkeys(("lora_r", "lora_alpha"), "--use-lora false"))
        return {}
    config, layers = settings[OptimizerConfig], settings.layers
    values: dict[str, Any] = {}
    if flags.get("optimizer") == "scaled-adam":
        raise UserError(
            "ScaledAdam's steps are relative to each weight's size, and LoRA's adapters start at "
            "zero. Give --optimizer adamw with --lr, or leave out --use-lora."
        )
    if config.optimizer == "scaled-adam":
        values["optimizer"] = "adamw"
    if flags.get("lr_factor"):
        return values
    # A learning rate from before LoRA was switched on is meant for all the weights.
    first = next(place for place, layer in enumerate(layers) if layer.get("use_lora"))
    is_chosen = "lr" in flags or (not values and any("lr" in layer for layer in layers[first:]))
    values["lr"] = config.lr if is_chosen else LORA_LR
    if "head_lr_scale" in tuning and values["lr"]:  # New heads keep their learning rate.
        heads = tuning["head_lr_scale"] * tuning.get("lr", config.lr)
        values["head_lr_scale"] = max(1.0, round(heads / values["lr"], 3))
    return values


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
