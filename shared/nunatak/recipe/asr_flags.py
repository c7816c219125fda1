"""The flags of a speech-recognition recipe's train.py, and the checks between them."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import Settings, flag, option, options_of
from nunatak.data.batching.config import (
    AugmentConfig,
    BatchingConfig,
    DeviceFeaturesConfig,
    FeedConfig,
    LoaderConfig,
    MixConfig,
    OnTheFlyConfig,
)
from nunatak.errors import UserError
from nunatak.models.config import (
    ENCODER_CONFIGS,
    MODELS,
    PLAIN_MODELS,
    TRANSDUCER_SIZES,
    ConformerConfig,
    EncoderConfig,
    HeadsConfig,
    ModelConfig,
)
from nunatak.models.encoders.zipformer.config import ZipformerConfig
from nunatak.recipe.flags import TRAIN_ADVICE, Flags, Script, check_loop_flags, refuse_idle_flags
from nunatak.recipe.icefall.train_flags import (
    IcefallModelFlags,
    IcefallTrainingFlags,
    translate_train_flags,
)
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.runtime.user_code import import_class, is_import_path, with_absolute_file
from nunatak.tasks.config import TRANSDUCER_LOSS_OPTIONS, LossConfig, TokenizerConfig
from nunatak.training.config import InitConfig, SpeedConfig, TrainConfig
from nunatak.training.optim.config import OptimizerConfig, ScheduleConfig

MODEL_GROUPS = (EncoderConfig, *ENCODER_CONFIGS.values(), HeadsConfig)


@dataclass(frozen=True)
class NoamConfig:
    """icefall's learning rate."""

    lr_factor: float | None = option(
        None,
        "Use the Noam schedule, with a peak of this over the root of (width * warm-up steps).",
        at_least=0,
    )


def chosen_encoder(settings: Settings) -> str:
    """The encoder that --encoder names, or else the one that goes with --model."""
    model, encoder = settings[HeadsConfig].model, settings[EncoderConfig].encoder
    if encoder and model != encoder and (model in PLAIN_MODELS or is_import_path(model)):
        raise UserError(f"--model {model} has its own encoder. Leave out --encoder {encoder}.")
    return encoder or (model if model in PLAIN_MODELS else "conformer")


def _model_options_in_use(settings: Settings) -> list[str]:
    heads, encoder = settings[HeadsConfig], chosen_encoder(settings)
    if is_import_path(heads.model):
        from nunatak.models.base import CtcModel  # It brings torch, for which --help must not wait.

        kind = import_class(heads.model, CtcModel)
        if heads.use_transducer:
            raise UserError(
                f"--model {heads.model} has its own outputs, so it takes no transducer. Leave out "
                "--use-transducer, or write the model as an encoder: docs/changing-a-recipe.md."
            )
        names = ["model", "use_transducer", "use_ctc", *(kind.options or options_of([ModelConfig]))]
        return (
            [*names, "inter_tokenizers"]
            if kind.inter_vocabularies(settings[ModelConfig])
            else names
        )
    if heads.model not in MODELS or encoder not in ENCODER_CONFIGS:
        kind, name, known = (
            ("model", heads.model, MODELS)
            if heads.model not in MODELS
            else ("encoder", encoder, ENCODER_CONFIGS)
        )
        raise UserError(
            f"there is no {kind} {name!r} to train from scratch. Use one of {', '.join(known)}, "
            "start from an imported model with --init-from, or see docs/changing-a-recipe.md."
        )
    names = ["encoder", *vars(settings[ENCODER_CONFIGS[encoder]]), *heads.options_in_use]
    if encoder == "zipformer":  # Its attention decoder has sizes of its own.
        idle = ["nhead", *settings[ZipformerConfig].idle_options(has_decoder=heads.has_decoder)]
        names = [name for name in names if name not in idle]
    return [*names, "inter_tokenizers"] if heads.model == "hc_ctc" else names


def _check_model_flags(settings: Settings, flags: Flags) -> Settings:
    """Refuse another model's flags. A config serves several models, so its keys are passed over."""
    model, in_use = settings[HeadsConfig].model, _model_options_in_use(settings)
    for name in sorted(flags.keys() & {*options_of(MODEL_GROUPS), "inter_tokenizers"}):
        if name not in in_use and (name != "att_rate" or flags[name]):  # All can lack a decoder.
            raise UserError(
                f"{flag(name)} does not apply to --model {model}, whose flags here are "
                f"{' '.join(map(flag, dict.fromkeys(in_use)))}. Leave it out."
            )
    for name, value in vars(settings[InitConfig]).items():
        if value != getattr(InitConfig, name):
            raise UserError(f"{flag(name)} applies only with --init-from. Add that.")
    return _with_stack_sizes(settings, in_use).updated({"model": with_absolute_file(model)})


def _with_stack_sizes(settings: Settings, in_use: Collection[str]) -> Settings:
    """Settle the sizes that are a list for the Zipformer, and one number for other models."""
    if chosen_encoder(settings) == "zipformer":
        return settings.updated(vars(settings[ZipformerConfig]))
    values = settings.plain("result")
    for name in options_of([ConformerConfig]):
        if name in in_use and isinstance(values[name], list) and len(values[name]) != 1:
            raise UserError(
                f"{flag(name)} is a list, which only a Zipformer takes. Give one number, or "
                "--encoder zipformer."
            )
    return settings


def _absolute(tokenizer: str) -> str:
    is_file = tokenizer != "char" and not tokenizer.isdecimal()
    return str(Path(tokenizer).expanduser().absolute()) if is_file else tokenizer


def _check_transducer_flags(settings: Settings, flags: Flags) -> Settings:
    """Refuse the flags of a head that the model lacks, and keep CTC if CR-CTC needs it."""
    heads, loss = settings[HeadsConfig], settings[LossConfig]
    if not heads.use_transducer:
        idle = flags.keys() & {*TRANSDUCER_SIZES, *TRANSDUCER_LOSS_OPTIONS}
        if flags.get("ctc_loss_scale", 1) != 1:
            idle.add("ctc_loss_scale")
        if idle:
            raise UserError(
                f"{flag(min(idle))} applies only with --use-transducer true. Add that, or drop it."
            )
        return settings
    if loss.cr_ctc and flags.get("use_ctc") is False:
        raise UserError("CR-CTC needs the CTC output. Give --use-ctc true, or --cr-ctc false.")
    has_ctc = heads.has_ctc or loss.cr_ctc
    no_ctc = not has_ctc and "a transducer that lacks --use-ctc true"
    refuse_idle_flags(flags, dict.fromkeys(("ctc_loss", "ctc_loss_scale"), no_ctc))
    return settings.updated({"use_ctc": True}) if loss.cr_ctc else settings


def _check_loss_flags(settings: Settings, flags: Flags) -> None:
    loss = settings[LossConfig]
    if loss.cr_ctc and not settings[AugmentConfig].enable_spec_aug:
        raise UserError("--cr-ctc true makes its views by masking. Give --enable-spec-aug true.")
    for name in ("cr_loss_scale", "cr_warmup_steps", "time_mask_ratio"):
        if name in flags and not loss.cr_ctc:
            raise UserError(f"{flag(name)} applies only with --cr-ctc true. Add that, or drop it.")
    if loss.ctc_loss == "k2":
        from nunatak.tasks.asr.losses import load_k2_loss

        load_k2_loss()


def _check(settings: Settings, flags: Flags) -> Settings:
    if settings[InitConfig].init_from:
        from nunatak.recipe.finetune import adopt_model_flags

        settings = adopt_model_flags(settings, flags, options_of(MODEL_GROUPS))
        settings = _check_transducer_flags(settings, flags)
    else:
        settings = _check_transducer_flags(settings, flags)
        tokens = settings[TokenizerConfig]
        paths = {
            "tokenizer": tokens.tokenizer and _absolute(tokens.tokenizer),
            "inter_tokenizers": tuple(map(_absolute, tokens.inter_tokenizers)),
        }
        settings = _check_model_flags(settings, flags).updated(paths)
    _check_loss_flags(settings, flags)
    mix = tuple(
        f"{folder}:{share:.10f}".rstrip("0") for folder, share in settings[MixConfig].shares()
    )
    settings = settings.updated({"mix": mix})  # The folders are absolute now.
    settings = check_loop_flags(settings, flags)
    factor, schedule = settings[NoamConfig].lr_factor, settings[ScheduleConfig]
    if factor is None:
        return settings
    causes = {
        "lr": "lr_factor" in flags and "--lr-factor",
        "schedule": schedule.schedule != "noam" and "--lr-factor",
    }
    refuse_idle_flags(flags, causes)
    peak = factor / math.sqrt(settings[ConformerConfig].attention_dim * schedule.warmup_steps)
    return settings.updated({"schedule": "noam", "lr": peak, "lr_factor": None})


# A recipe's `build` is expected to read these. If it does not, their flags are refused.
RECIPE_GROUPS = (
    *MODEL_GROUPS,
    TokenizerConfig,
    LossConfig,
    OptimizerConfig,
    ScheduleConfig,
    AugmentConfig,
    MixConfig,
)
TRAIN_GROUPS = (
    TrainConfig,
    *RECIPE_GROUPS,
    NoamConfig,
    InitConfig,
    LoaderConfig,
    BatchingConfig,
    OnTheFlyConfig,
    FeedConfig,
    DeviceFeaturesConfig,
    PrecisionConfig,
    SpeedConfig,
    LaunchConfig,
)
TRAIN_SCRIPT = Script(
    groups=TRAIN_GROUPS,
    common="config work_dir exp_dir world_size num_epochs max_duration lr encoder model "
    "use_transducer causal init_from",
    check=_check,
    advice=TRAIN_ADVICE,
    spellings=(IcefallModelFlags, IcefallTrainingFlags),
    translate=translate_train_flags,
)
