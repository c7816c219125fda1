"""train.py's `--init-from`: a run that starts from a trained model."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from nunatak.checkpoints.file import load_checkpoint
from nunatak.config import Settings, flag, option
from nunatak.data.index import CutIndex
from nunatak.errors import UserError
from nunatak.models.config import ModelConfig
from nunatak.models.registry import is_import_path, trusted_name
from nunatak.optim.optimizers import OptimizerConfig
from nunatak.pretrained.huggingface import local_checkpoint
from nunatak.pretrained.transfer import freeze, shared_tokens, transfer_weights
from nunatak.recipe.asr_model import check_loss_flags, check_model_flags, final_tokenizer
from nunatak.recipe.flags import Folders
from nunatak.tasks.ctc import CtcTask
from nunatak.tasks.ctc_losses import LossConfig
from nunatak.text.make_tokenizer import TrainingText, smaller_tokenizers
from nunatak.text.scoring import Metric
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, CharTokenizer, Tokenizer
from nunatak.training.config import TrainConfig
from nunatak.training.loop import WarmStart

logger = logging.getLogger(__name__)

HUGGING_FACE_LR = 1e-4
_MOST_HUGGING_FACE_LR = 5e-4  # a config's rate above this is one for training from scratch


@dataclass(frozen=True)
class InitConfig:
    """Fine-tuning."""

    init_from: Path | None = option(
        None, "Start from this checkpoint, or Hugging Face name or folder", scope="call"
    )
    init_vocabulary: Literal["auto", "checkpoint", "new"] = option(
        "auto", "Its tokens, or stage 2's; auto keeps only a Hugging Face model's"
    )
    init_optimizer: bool = option(False, "Keep its optimiser's state")
    init_step: bool = option(False, "Keep its step count, and so skip the warm-up")
    freeze_layers: int | None = option(
        None, "Freeze this many encoder layers, and all below them", at_least=0
    )
    freeze: tuple[str, ...] = option((), "Freeze these modules, such as decoder or layers.*.norm")


class Started(NamedTuple):
    task: CtcTask
    warm_start: WarmStart
    fingerprint: str  # of the first weights


def _load(config: InitConfig) -> tuple[dict[str, Any], Path]:
    assert config.init_from
    path = local_checkpoint(config.init_from)
    state = load_checkpoint(path)
    if state.get("task") != "ctc" or not {"model_config", "features"} <= state.keys():
        raise UserError(f"{path} holds no speech recogniser. Give --init-from one that does.")
    return state, path


def check_train_flags(settings: Settings, flags: Mapping[str, Any]) -> None:
    """With `--init-from` the model's shape is the checkpoint's, whatever the config says."""
    config = settings[InitConfig]
    if config.init_from is None:
        for field in fields(config):
            if getattr(config, field.name) != field.default:
                raise UserError(f"{flag(field.name)} applies only with --init-from. Add that.")
        return check_model_flags(settings, flags)
    if settings[Folders].exp.resolve() == config.init_from.resolve().parent:
        raise UserError(
            f"{config.init_from} is in this run's own folder, where it could be replaced. Give "
            "another --exp-dir; to go on with that run, leave out --init-from."
        )
    state, path = _load(config)
    _take_shape(settings, flags, state, path)
    if state["model_config"]["model"] == "huggingface":
        _suit_samples(settings, flags)
    check_loss_flags(settings, flags)
    for name, key in (("init_optimizer", "optimizer"), ("init_step", "step")):
        if getattr(config, name) and key not in state:
            what = "optimiser state" if key == "optimizer" else "step count"
            raise UserError(
                f"{config.init_from} has no {what}. Leave out {flag(name)}, or use an epoch-N.pt "
                "or checkpoint-STEP.pt that train.py wrote."
            )
    if config.init_step and settings[TrainConfig].is_finished(state["step"], 0):
        raise UserError(
            f"{config.init_from} is at step {state['step']} already. Raise --max-steps above that."
        )
    names_tokens = flags.get("tokenizer") or flags.get("lang_dir")
    if config.init_vocabulary == "checkpoint" and names_tokens:
        raise UserError("--init-vocabulary checkpoint takes no --tokenizer or --lang-dir.")
    return None


def _take_shape(
    settings: Settings, flags: Mapping[str, Any], state: dict[str, Any], path: Path
) -> None:
    shape = {field.name: field.default for field in fields(ModelConfig)} | state["model_config"]
    shape = {name: tuple(v) if isinstance(v, list) else v for name, v in shape.items()}
    if is_import_path(shape["model"]):
        shape["model"] = trusted_name(shape["model"], path)
    free = {"dropout", "att_rate", *["num_decoder_layers"] * (not shape["att_rate"])}
    for name in sorted(flags.keys() & {*shape, "inter_tokenizers"}):
        if name in free and shape["model"] != "huggingface":
            shape[name] = flags[name]
        elif flags[name] != shape.get(name):
            raise UserError(
                f"{flag(name)} cannot change with --init-from: the model's shape is that of "
                f"{path}. Leave the flag out."
            )
    settings.override(shape)


def _suit_samples(settings: Settings, flags: Mapping[str, Any]) -> None:
    for name in sorted(flags):
        is_masking = name.startswith("spec_aug") or name in ("enable_spec_aug", "cr_ctc")
        if (is_masking or name in ("enable_musan", "lr_factor", "cuda_graphs")) and flags[name]:
            raise UserError(f"{flag(name)} does not apply to a Hugging Face model. Leave it out.")
    unused = ("enable_spec_aug", "enable_musan", "cr_ctc", "cuda_graphs")
    settings.override(dict.fromkeys(unused, False))
    if "lr" not in flags and settings[OptimizerConfig].lr > _MOST_HUGGING_FACE_LR:
        settings.override({"lr": HUGGING_FACE_LR})


def _with_characters_of(old: Tokenizer, text: TrainingText) -> Tokenizer:
    """The model's characters in the text's letter case, and then those that it lacks."""
    needed = text.char_tokenizer().symbols[len(SPECIAL_SYMBOLS) :]
    letters = "".join(needed).replace("ß", "")
    recase = str.lower if letters.islower() else str.upper if letters.isupper() else str
    own = (recase(s) if len(recase(s)) == 1 else s for s in old.symbols[len(SPECIAL_SYMBOLS) :])
    return CharTokenizer([*SPECIAL_SYMBOLS, *dict.fromkeys([*own, *needed])])


def _tokenizer(settings: Settings, old: CtcTask, text: TrainingText) -> Tokenizer:
    choice = settings[InitConfig].init_vocabulary
    is_named = settings[LossConfig].tokenizer or settings[Folders].lang_dir
    if choice == "checkpoint":
        return old.tokenizer
    if choice == "auto" and old.features.takes_samples and not is_named:
        return _with_characters_of(old.tokenizer, text)
    return final_tokenizer(settings, text)


def start_from(settings: Settings, cuts: CutIndex, metric: Metric) -> Started:
    config, text = settings[InitConfig], TrainingText(cuts.texts, len(cuts))
    state, path = _load(config)
    old = CtcTask.from_checkpoint(state, path)
    tokenizer, inner = _tokenizer(settings, old, text), old.inter_tokenizers
    is_same = tokenizer.symbols == old.tokenizer.symbols
    if inner and not is_same:
        inner = smaller_tokenizers(tokenizer, len(inner), text)
    torch.manual_seed(settings[TrainConfig].seed)
    task = CtcTask(
        *(settings[ModelConfig], tokenizer, old.features, metric, settings[LossConfig]),
        *(old.model.settings(), inner),
    )
    transfer_weights(old, task)
    freeze(task.model, config.freeze_layers, config.freeze)
    if config.init_optimizer:
        before = state["settings"]
        freeze(old.model, before.get("freeze_layers"), before.get("freeze", ()))
        is_other = before.get("optimizer", "adamw") != settings[OptimizerConfig].optimizer
        if is_other or not is_same or _trained(old) != _trained(task):
            raise UserError(
                f"the optimiser state of {path} fits only the same tokens, decoder, frozen layers "
                "and --optimizer. Give those and --init-vocabulary checkpoint, or drop "
                "--init-optimizer."
            )
    logger.info(
        "A new run starts from %s: %d of %d tokens keep their weights, and %.2fM parameters learn "
        "at a rate of %g.",
        *(path, len(shared_tokens(old.tokenizer, tokenizer)), tokenizer.vocab_size),
        *(sum(_trained(task).values()) / 1e6, settings[OptimizerConfig].lr),
    )
    fingerprint = hashlib.sha256()
    for tensor in old.model.state_dict().values():
        fingerprint.update(tensor.contiguous().numpy().tobytes())
    warm_start = WarmStart(
        state["step"] if config.init_step else 0,
        state["optimizer"] if config.init_optimizer else None,
    )
    return Started(task, warm_start, fingerprint.hexdigest()[:16])


def _trained(task: CtcTask) -> dict[str, int]:
    return {name: p.numel() for name, p in task.named_parameters() if p.requires_grad}
