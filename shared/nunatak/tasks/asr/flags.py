"""The rules between the flags of a recogniser's encoder, heads, tokens and losses."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nunatak.config import Flags, Settings, flag, options_of, refuse_idle_flags
from nunatak.data.batching.config import AugmentConfig, MixConfig
from nunatak.errors import UserError
from nunatak.models.config import (
    ENCODER_CONFIGS,
    MODEL_GROUPS,
    MODELS,
    PLAIN_MODELS,
    TRANSDUCER_SIZES,
    EncoderConfig,
    HeadsConfig,
    ModelConfig,
)
from nunatak.models.heads.config import TRANSDUCER_LOSS_OPTIONS, LossConfig
from nunatak.runtime.user_code import import_class, is_import_path, with_absolute_file
from nunatak.tasks.asr.config import TokenizerConfig

# Every model can do without these, so 0 or false is never refused.
OPTIONAL_PARTS = ("att_rate", "causal")
_COUNTERPARTS = {
    "num_heads": "nhead",
    "nhead": "num_heads",
    "encoder_dim": "attention_dim",
    "attention_dim": "encoder_dim",
}
_RARE = (  # Only --help-all lists these.
    "query_head_dim value_head_dim pos_head_dim pos_dim subsampling_channels regularizer_steps "
    "balancers ref_duration tail_frames train_on_tail ctc_dropout encoder_unmasked_dim"
)


def chosen_encoder(settings: Settings) -> str:
    """The encoder that --model brings, or else that of --encoder."""
    model = settings[HeadsConfig].model
    return model if model in PLAIN_MODELS else settings[EncoderConfig].encoder or "conformer"


def choose_encoder(settings: Settings, flags: Flags) -> Flags | None:
    """A config's default of the Conformer gives way to a model that brings its own encoder."""
    model, encoder = settings[HeadsConfig].model, settings[EncoderConfig].encoder
    has_own = model in PLAIN_MODELS or is_import_path(model)
    if encoder == "conformer" and "encoder" not in flags:
        return {"encoder": None} if has_own or settings.values["init_from"] else None
    if has_own and encoder not in (None, model) and not settings.values["init_from"]:
        raise UserError(f"--model {model} has its own encoder. Leave out --encoder {encoder}.")
    return None


def _options_in_use(settings: Settings) -> list[str]:
    heads, encoder = settings[HeadsConfig], chosen_encoder(settings)
    if is_import_path(heads.model):
        from nunatak.models.base import CtcModel  # It brings torch, for which --help must not wait.

        kind = import_class(heads.model, CtcModel)
        if heads.use_transducer:
            raise UserError(
                f"--model {heads.model} has its own outputs, so it takes no transducer. Leave out "
                "--use-transducer, or write the model as an encoder: docs/changing-a-recipe.md."
            )
        inner = ["inter_tokenizers"] if kind.inter_vocabularies(settings[ModelConfig]) else []
        own = kind.options or options_of([ModelConfig])
        return ["model", "use_transducer", "use_ctc", *own, *inner]
    for part, name, known in ("model", heads.model, MODELS), ("encoder", encoder, ENCODER_CONFIGS):
        if name not in known:
            raise UserError(
                f"there is no {part} {name!r} to train from scratch. Use one of "
                f"{', '.join(known)}, start from an imported model with --init-from, or see "
                "docs/changing-a-recipe.md."
            )
    config: Any = settings[ENCODER_CONFIGS[encoder]]
    idle = config.idle_options(has_decoder=heads.has_decoder)
    names = [name for name in ("encoder", *vars(config), *heads.options_in_use) if name not in idle]
    return [*names, "inter_tokenizers"] if heads.model == "hc_ctc" else names


def listed_options(settings: Settings) -> dict[type, Iterable[str]]:
    """The chosen model's common options, for --help."""
    in_use = [name for name in _options_in_use(settings) if name not in _RARE.split()]
    return {ENCODER_CONFIGS[chosen_encoder(settings)]: in_use}


def _instead_of(name: str, encoder: str, in_use: list[str]) -> str:
    """What to give in place of a flag that the model lacks."""
    owners = [each for each, group in ENCODER_CONFIGS.items() if name in options_of([group])]
    fixes = [f"use {flag(_COUNTERPARTS[name])}"] if _COUNTERPARTS.get(name) in in_use else []
    if owners and encoder not in owners:
        fixes.append(f"give --encoder {owners[0]}")
    return ", or ".join(fixes or ["leave it out"]).capitalize()


def settle_model(settings: Settings, flags: Flags) -> Flags | None:
    """Refuse another model's flags. A config serves several models, so its keys are ignored."""
    if settings.values["init_from"]:
        return None
    model, encoder = settings[HeadsConfig].model, chosen_encoder(settings)
    in_use = _options_in_use(settings)
    for name in sorted(flags.keys() & {*options_of(MODEL_GROUPS), "inter_tokenizers"}):
        if name not in in_use and (name not in OPTIONAL_PARTS or flags[name]):
            on = "" if is_import_path(model) or model == encoder else f" on a {encoder}"
            raise UserError(
                f"{flag(name)} does not apply to --model {model}{on}. "
                f"{_instead_of(name, encoder, in_use)}. --help lists this model's flags."
            )
    group = ENCODER_CONFIGS[encoder]
    if any(own.is_list for own in options_of([group]).values()):
        return vars(settings[group])  # Its per-stack lists replace the sizes that encoders share.
    for name, own in options_of([ModelConfig]).items():
        value = settings.values[name]
        if name in in_use and not own.is_list and isinstance(value, tuple) and len(value) != 1:
            raise UserError(
                f"{flag(name)} is a list, which only a Zipformer takes. Give one number, or "
                "--encoder zipformer."
            )
    # Encoders share flags, but each has its own defaults.
    unset = options_of([group]).keys() - {name for layer in settings.layers for name in layer}
    own_defaults = {name: getattr(group, name) for name in unset}
    return {name: value for name, value in own_defaults.items() if value != settings.values[name]}


def settle_heads(settings: Settings, flags: Flags) -> Flags | None:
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
        if heads.has_ctc:
            return None
    if loss.cr_ctc and flags.get("use_ctc") is False:
        raise UserError("CR-CTC needs the CTC output. Give --use-ctc true, or --cr-ctc false.")
    no_ctc = not (heads.has_ctc or loss.cr_ctc) and "a model that lacks --use-ctc true"
    refuse_idle_flags(flags, dict.fromkeys(("ctc_loss", "ctc_loss_scale"), no_ctc))
    return {"use_ctc": True} if loss.cr_ctc else None


def check_loss_flags(settings: Settings, flags: Flags) -> None:
    loss = settings[LossConfig]
    if loss.cr_ctc and not settings[AugmentConfig].enable_spec_aug:
        raise UserError("--cr-ctc true makes its views by masking. Give --enable-spec-aug true.")
    for name in ("cr_loss_scale", "cr_warmup_steps", "time_mask_ratio"):
        if name in flags and not loss.cr_ctc:
            raise UserError(f"{flag(name)} applies only with --cr-ctc true. Add that, or drop it.")
    if loss.ctc_loss == "k2":
        from nunatak.models.heads.ctc import load_k2_loss

        load_k2_loss()


def _absolute(tokenizer: str) -> str:
    is_file = tokenizer != "char" and not tokenizer.isdecimal()
    return str(Path(tokenizer).expanduser().absolute()) if is_file else tokenizer


def absolute_paths(settings: Settings, flags: Flags) -> Flags:
    """The paths inside text options, so that exp/config.yaml works from any folder."""
    shares, tokens = settings[MixConfig].shares(), settings[TokenizerConfig]
    paths = {"mix": tuple(f"{folder}:{share:.10f}".rstrip("0") for folder, share in shares)}
    if settings.values["init_from"]:
        return paths
    return paths | {
        "model": with_absolute_file(settings[HeadsConfig].model),
        "tokenizer": tokens.tokenizer and _absolute(tokens.tokenizer),
        "inter_tokenizers": tuple(map(_absolute, tokens.inter_tokenizers)),
    }
