"""train.py's `--init-from`: a run that starts from a trained model."""

import hashlib
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from nunatak.config import Flags, Settings, as_text, flag, from_values, options_of
from nunatak.data.run import Folders, Run
from nunatak.errors import UserError
from nunatak.models.asr.model import AsrModel
from nunatak.models.config import MODEL_GROUPS, TRANSDUCER_SIZES, HeadsConfig
from nunatak.models.encoders.zipformer.config import TRAINING_ONLY
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.models.pretrained.transfer import freeze, shared_tokens, transfer_weights
from nunatak.recipe.whisper_defaults import (
    MOST_FINE_TUNING_LR,
    few_tokens,
    free_head_options,
    lacks_heads,
    with_whisper_defaults,
)
from nunatak.runtime.checkpoints.file import load_checkpoint, load_weights
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.config import TokenizerConfig
from nunatak.tasks.loading import load_task
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, Tokenizer
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.loading import tokenizer_from_state
from nunatak.text.tokenizer.make import TrainingText
from nunatak.training.config import InitConfig, TrainConfig
from nunatak.training.optim.config import OptimizerConfig

logger = logging.getLogger(__name__)

HUGGING_FACE_LR = 1e-4


def load_starting_model(name: Path) -> tuple[dict[str, Any], Path]:
    path = local_checkpoint(name)
    state = load_checkpoint(path)
    is_recogniser = state.get("task") == "ctc" and {"model_config", "features"} <= state.keys()
    if not (is_recogniser or lacks_heads(state)):
        raise UserError(f"{path} holds no speech recogniser. Give --init-from one that does.")
    return state, path


def starting_model_values(settings: Settings, flags: Flags) -> dict[str, Any]:
    """The starting model's shape, whatever the config says."""
    config = settings[InitConfig]
    assert config.init_from
    if settings[Folders].exp.resolve() == config.init_from.resolve().parent:
        raise UserError(
            f"{config.init_from} is in this run's own folder, where it could be replaced. Give "
            "another --exp-dir; to go on with that run, leave out --init-from."
        )
    state, path = load_starting_model(config.init_from)
    encoder = state.get("encoder", {"name": None, "config": {}})
    shape = dict(encoder["config"])
    if not lacks_heads(state):
        heads = state["model_config"]
        shape = asdict(from_values(HeadsConfig, heads)) | heads | shape
    shape = {name: tuple(v) if isinstance(v, list) else v for name, v in shape.items()}
    for name in ("balancers", "ctc_dropout"):  # These follow the config, as the optimiser does.
        shape.pop(name, None)
    if "regularizer_steps" in shape:  # A trained model has no need of their strong start.
        shape["regularizer_steps"] = 0
    takes_samples = not state["features"]["num_mel_bins"]
    free = set() if takes_samples else {"dropout", "att_rate"}
    if not (takes_samples or shape.get("att_rate")):  # A decoder that is added may have any depth.
        free.add("num_decoder_layers")
    if lacks_heads(state):
        free |= free_head_options(settings, config)
    elif "encoder" in state:  # Heads may come and go on any encoder.
        free |= {"use_transducer", "use_ctc"}
        if not shape["use_transducer"]:  # A transducer that is added has the config's sizes.
            free |= {*TRANSDUCER_SIZES}
            shape = {name: value for name, value in shape.items() if name not in TRANSDUCER_SIZES}
        shape["use_ctc"] = shape["use_ctc"] or None  # The flags may add a loss that needs CTC.
    if encoder["name"] == "zipformer":
        free |= TRAINING_ONLY
    free.add("ctc_dropout")
    for name in sorted(flags.keys() & {*options_of(MODEL_GROUPS), "inter_tokenizers"}):
        if name in free:
            shape[name] = flags[name]
        elif as_text(flags[name]) != as_text(
            encoder["name"] if name == "encoder" else shape.get(name)
        ):
            raise UserError(
                f"{flag(name)} cannot change with --init-from: the model's shape is that of "
                f"{path}. Leave the flag out."
            )
    for name, key in (("init_optimizer", "optimizer"), ("init_step", "step")):
        if getattr(config, name) and key not in state:
            what = "optimiser state" if key == "optimizer" else "step count"
            raise UserError(
                f"{config.init_from} has no {what}. Leave out {flag(name)}, or use a recent "
                "epoch-N.pt or checkpoint-STEP.pt that train.py wrote."
            )
    if config.init_step and settings[TrainConfig].is_finished(state["step"], 0):
        raise UserError(
            f"{config.init_from} is at step {state['step']} already. Raise --max-steps above that."
        )
    if config.init_vocabulary == "checkpoint" and (flags.get("tokenizer") or flags.get("lang_dir")):
        raise UserError("--init-vocabulary checkpoint takes no --tokenizer or --lang-dir.")
    if config.init_optimizer and "optimizer" not in flags:
        shape["optimizer"] = state["settings"].get("optimizer", "adamw")
    settings = Settings(settings.groups, *settings.layers, shape)
    if encoder["name"] == "whisper":
        return shape | with_whisper_defaults(
            settings, flags, encoder["settings"]["dim"], lacks_heads(state)
        )
    return shape | _without_filterbanks(settings, flags) if takes_samples else shape


def _without_filterbanks(settings: Settings, flags: Flags) -> dict[str, Any]:
    """Turn off what a model that takes samples cannot use, and lower the rate for it."""
    unused = ("enable_spec_aug", "enable_musan", "cr_ctc", "cuda_graphs")
    for name in sorted(flags):
        if flags[name] and (
            name in (*unused, "lr_factor", "join_seconds") or name.startswith("spec_aug")
        ):
            raise UserError(f"{flag(name)} does not apply to a Hugging Face model. Leave it out.")
    values: dict[str, Any] = dict.fromkeys(unused, False) | {"join_seconds": None}
    if "lr" not in flags and settings[OptimizerConfig].lr > MOST_FINE_TUNING_LR:
        values["lr"] = HUGGING_FACE_LR
    return values


def kept_tokenizer(run: Run, text: TrainingText) -> Tokenizer | None:
    """The starting model's tokenizer, if --init-vocabulary keeps it, or else its default."""
    if run.starting_model is None:
        return None
    state, choice = run.starting_model[0], run[InitConfig].init_vocabulary
    is_named = run[TokenizerConfig].tokenizer or run.folders.lang_dir
    if lacks_heads(state):
        return None if choice == "new" or is_named else few_tokens(text)
    old = tokenizer_from_state(state["tokenizer"])
    if choice == "checkpoint":
        return old
    if choice == "new" or is_named or state["features"]["num_mel_bins"]:
        return None
    # A Hugging Face model keeps its characters, in the text's letter case, and gains the rest.
    needed = text.char_tokenizer().symbols[len(SPECIAL_SYMBOLS) :]
    letters = "".join(needed).replace("ß", "")
    recase = str.lower if letters.islower() else str.upper if letters.isupper() else str
    own = (recase(s) if len(recase(s)) == 1 else s for s in old.symbols[len(SPECIAL_SYMBOLS) :])
    return CharTokenizer([*SPECIAL_SYMBOLS, *dict.fromkeys([*own, *needed])])


def take_over_weights(task: AsrTask, run: Run) -> None:
    """Copy the starting model's weights into `task`, and freeze what the flags name."""
    assert run.starting_model
    (state, path), config = run.starting_model, run[InitConfig]
    if lacks_heads(state):
        return _take_over_encoder(task, run, state, path)
    # An optimiser's state belongs to the plain weights.
    averaged = False if config.init_optimizer else None
    old = load_task(state, path, AsrTask, run.recipe, averaged=averaged)
    if not _has_same_encoder(old, task):
        raise UserError(
            f"{path} has another encoder than {run.recipe / 'train.py'} builds. Start from a "
            "checkpoint of this recipe, with the same sizes."
        )
    if old.model.heads != task.model.heads:
        heads = (" and ".join(each.model.heads) for each in (old, task))
        logger.info("The heads of %s are %s, and this run trains %s.", path, *heads)
    transfer_weights(old, task)
    freeze(task.model, config.freeze_layers, config.freeze)
    if config.init_optimizer:
        before = state["settings"]
        freeze(old.model, before.get("freeze_layers"), before.get("freeze", ()))
        is_other = before.get("optimizer", "adamw") != run.settings[OptimizerConfig].optimizer
        if (
            is_other
            or old.tokenizer.symbols != task.tokenizer.symbols
            or _trained(old) != _trained(task)
        ):
            raise UserError(
                f"the optimiser state of {path} fits only the same tokens, heads, frozen layers "
                "and --optimizer. Give those and --init-vocabulary checkpoint, or drop "
                "--init-optimizer."
            )
    logger.info(
        f"A new run starts from {path}: {len(shared_tokens(old.tokenizer, task.tokenizer))} of "
        f"{task.tokenizer.vocab_size} tokens keep their weights, and "
        f"{sum(_trained(task).values()) / 1e6:.2f}M parameters learn at a rate of "
        f"{run.settings[OptimizerConfig].lr:g}."
    )
    task.origin = _fingerprint(old.model)


def _take_over_encoder(task: AsrTask, run: Run, state: dict[str, Any], path: Path) -> None:
    config, rates = run[InitConfig], run.settings[OptimizerConfig]
    model = task.model
    if not isinstance(model, AsrModel) or model.encoder.settings() != state["encoder"]["settings"]:
        raise UserError(
            f"{path} has another encoder than {run.recipe / 'train.py'} builds. Build it with "
            "nunatak.make_encoder, or leave out --init-from."
        )
    load_weights(model.encoder, state["model"], path)
    freeze(model, config.freeze_layers, config.freeze)
    logger.info(
        f"A new run puts new heads for {task.tokenizer.vocab_size} tokens on the encoder of "
        f"{path}. {sum(_trained(task).values()) / 1e6:.2f}M parameters learn, at a rate of "
        f"{rates.lr:g} in the encoder and {rates.lr * rates.head_lr_scale:g} in the heads."
    )
    task.origin = _fingerprint(model.encoder)


def _fingerprint(model: nn.Module) -> str:
    checksum = hashlib.sha256()
    for tensor in model.state_dict().values():
        checksum.update(tensor.contiguous().numpy().tobytes())
    return checksum.hexdigest()[:16]


def _has_same_encoder(old: AsrTask, new: AsrTask) -> bool:
    before, now = (
        {k: t.shape for k, t in task.model.state_dict().items() if k.startswith("encoder.")}
        for task in (old, new)
    )
    return before == now


def _trained(task: AsrTask) -> dict[str, int]:
    return {name: p.numel() for name, p in task.model.named_parameters() if p.requires_grad}
