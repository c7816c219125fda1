"""The flags of icefall's zipformer/train.py that are spelled or scaled differently here."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nunatak.config import Flags, Settings, flag, option, options_of, refuse_idle_flags
from nunatak.models.config import ConformerConfig
from nunatak.models.heads.config import LossConfig
from nunatak.recipe.icefall.data_flags import NO_CONCATENATION
from nunatak.training.optim.config import ScheduleConfig

logger = logging.getLogger(__name__)

# icefall's defaults
_CTC_LOSS_SCALE, _CR_WARMUP_STEPS, _EDEN_WARMUP_STEPS = 0.2, 2000, 500
TRAIN_ADVICE = {
    "duration_factor": NO_CONCATENATION,
    "gap": NO_CONCATENATION,
    "return_cuts": "To see which cuts a step used, give --log-cut-ids true.",
    "use_fp16": "GPUs train in bf16 or fp16 by default. See --precision.",
    "inf_check": "Every step is checked, and one that is not finite is skipped. Leave it out.",
    "print_diagnostics": "metrics.jsonl has the gradient's norm, and --profile writes a trace.",
    "start_batch": "The same command resumes from the newest checkpoint by itself.",
}


@dataclass(frozen=True)
class IcefallModelFlags:
    """icefall's flags for the heads. A config takes the flags that they stand for."""

    use_attention_decoder: bool | None = option(None, "Add an attention decoder; see --att-rate.")
    use_cr_ctc: bool | None = option(
        None, "--cr-ctc with icefall's ramp, and --cr-loss-scale as an absolute weight."
    )
    attention_decoder_loss_scale: float | None = option(
        None, "Same as --att-rate.", at_least=0.01, at_most=0.99
    )
    attention_decoder_num_layers: int | None = option(
        None, "Same as --num-decoder-layers.", at_least=1
    )
    bpe_model: Path | None = option(None, "Same as --tokenizer.")


@dataclass(frozen=True)
class IcefallTrainingFlags:
    """icefall's flags for the learning rate, the RNN-T loss and mixed precision."""

    base_lr: float | None = option(
        None, "--lr, with --optimizer scaled-adam and --schedule eden.", at_least=0
    )
    lm_scale: float | None = option(None, "Same as --lm-only-scale.", at_least=0)
    am_scale: float | None = option(None, "Same as --am-only-scale.", at_least=0)
    use_fp16: bool | None = option(None, "true is --precision auto, and false is fp32.")
    use_bf16: bool | None = option(None, "true is --precision bf16.")


@dataclass(frozen=True)
class NoamConfig:
    """icefall's learning rate."""

    lr_factor: float | None = option(
        None, "Noam schedule with a peak --lr of this / sqrt(width * warm-up steps).", at_least=0
    )


def noam_values(settings: Settings, flags: Flags) -> Flags | None:
    factor, schedule = settings[NoamConfig].lr_factor, settings[ScheduleConfig]
    if factor is None:
        return None
    causes = {
        "lr": "lr_factor" in flags and "--lr-factor",
        "schedule": schedule.schedule != "noam" and "--lr-factor",
    }
    refuse_idle_flags(flags, causes)
    peak = factor / math.sqrt(settings[ConformerConfig].attention_dim * schedule.warmup_steps)
    return {"schedule": "noam", "lr": peak, "lr_factor": None}


def give(flags: dict[str, Any], name: str, value: Any, source: str, faults: list[str]) -> None:
    """Set our flag `name` for icefall's flag `source`, unless the user gave it another value."""
    if flags.setdefault(name, value) != value:
        faults.append(f"{flag(source)} and {flag(name)} disagree. Leave one of them out.")


def translate_train_flags(flags: dict[str, Any], faults: list[str]) -> None:
    """Replace icefall's flags with ours."""
    theirs = {name: flags.pop(name, None) for name in options_of([IcefallModelFlags])}
    _translate_heads(IcefallModelFlags(**theirs), flags, faults)
    theirs = {name: flags.pop(name, None) for name in options_of([IcefallTrainingFlags])}
    _translate_training(IcefallTrainingFlags(**theirs), flags, faults)
    if flags.get("causal") and "init_from" not in flags:
        flags.setdefault("encoder", "zipformer")  # It is the only causal encoder.


def _translate_heads(theirs: IcefallModelFlags, flags: dict[str, Any], faults: list[str]) -> None:
    if flags.get("use_transducer") is False and flags.pop("context_size", None):
        logger.warning("As in icefall, --context-size does nothing without a transducer.")
    _translate_weights(theirs, flags, faults)
    if theirs.use_cr_ctc is not None:
        give(flags, "cr_ctc", theirs.use_cr_ctc, "use_cr_ctc", faults)
    if theirs.use_cr_ctc:
        # icefall turns the loader's masks off, because CR-CTC masks each of its views itself.
        flags["enable_spec_aug"] = True
        flags.setdefault("cr_warmup_steps", _CR_WARMUP_STEPS)
        scale = flags.get("cr_loss_scale", LossConfig.cr_loss_scale)
        ctc_share = 1 - flags.get("att_rate", 0)
        if flags.get("use_transducer"):
            ctc_share = flags.get("ctc_loss_scale", LossConfig.ctc_loss_scale)
        flags["cr_loss_scale"] = round(scale / ctc_share, 9)
    if theirs.attention_decoder_num_layers:
        layers = theirs.attention_decoder_num_layers
        give(flags, "num_decoder_layers", layers, "attention_decoder_num_layers", faults)
    if theirs.bpe_model:
        give(flags, "tokenizer", str(theirs.bpe_model), "bpe_model", faults)


def _translate_weights(theirs: IcefallModelFlags, flags: dict[str, Any], faults: list[str]) -> None:
    attention = theirs.attention_decoder_loss_scale
    if theirs.use_attention_decoder:
        # With a transducer, --ctc-loss-scale is our own flag, and not 1 - --att-rate.
        ctc = None if flags.get("use_transducer") else flags.pop("ctc_loss_scale", None)
        rate = attention or flags.get("att_rate") or round(1 - (ctc or _CTC_LOSS_SCALE), 9)
        if rate <= 0 or (ctc and not math.isclose(ctc + rate, 1)):
            faults.append(
                "--ctc-loss-scale and --attention-decoder-loss-scale must add up to 1, as in "
                "icefall. Change one, or leave one out."
            )
        else:
            give(flags, "att_rate", rate, "attention_decoder_loss_scale", faults)
        return
    if theirs.use_attention_decoder is False:
        give(flags, "att_rate", 0.0, "use_attention_decoder", faults)
    if attention is not None:
        faults.append(
            "--attention-decoder-loss-scale needs --use-attention-decoder 1. Add that, or leave "
            "the flag out."
        )


def _translate_training(
    theirs: IcefallTrainingFlags, flags: dict[str, Any], faults: list[str]
) -> None:
    for name, ours in (("lm_scale", "lm_only_scale"), ("am_scale", "am_only_scale")):
        if (scale := getattr(theirs, name)) is not None:
            give(flags, ours, scale, name, faults)
    if theirs.base_lr is not None:
        give(flags, "lr", theirs.base_lr, "base_lr", faults)
        flags.setdefault("optimizer", "scaled-adam")
    implies_eden = theirs.base_lr is not None or flags.keys() & {
        "lr_batches",
        "lr_epochs",
        "lr_passes",
    }
    if implies_eden and "schedule" not in flags:
        flags["schedule"] = "eden"
        flags.setdefault("warmup_steps", _EDEN_WARMUP_STEPS)
    if theirs.use_fp16 and theirs.use_bf16:
        faults.append("--use-fp16 1 and --use-bf16 1 exclude each other. Leave one of them out.")
    elif theirs.use_bf16:
        give(flags, "precision", "bf16", "use_bf16", faults)
    elif theirs.use_fp16 is not None:
        give(flags, "precision", "auto" if theirs.use_fp16 else "fp32", "use_fp16", faults)
