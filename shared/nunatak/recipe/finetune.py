"""train.py's `--init-from`: a run that starts from a trained model."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from nunatak.config import Flags, Settings, as_text, flag, from_values, options_of
from nunatak.data.run import Folders, Run
from nunatak.errors import UserError
from nunatak.models.config import INNER_CTC_MODELS, MODEL_GROUPS, TRANSDUCER_SIZES, HeadsConfig
from nunatak.models.pretrained.family import State, lacks_heads
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.models.pretrained.registry import family_of
from nunatak.runtime.checkpoints.average import averaged_weights, uses_average
from nunatak.runtime.checkpoints.base_model import BaseModel
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.tasks.asr.config import TokenizerConfig
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.asr.transfer import baseline_of, freeze, shared_tokens, transfer_weights
from nunatak.tasks.base import Start
from nunatak.tasks.loading import load_task
from nunatak.tasks.lora import lora_base, merged, start_lora
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.loading import tokenizer_from_state
from nunatak.text.tokenizer.make import TrainingText
from nunatak.training.checkpointing.history import trained_config
from nunatak.training.checkpointing.resume import base_copy_advice
from nunatak.training.config import InitConfig, TrainConfig
from nunatak.training.optim.config import OptimizerConfig

logger = logging.getLogger(__name__)


def needs_weights(run: Run) -> bool:
    """False on a rank that will be sent its shards, and so builds the model with no values."""
    return run.group.is_leader or not run.settings[TrainConfig].shard_model


def load_starting_model(
    name: Path, modules: str = "all", *, lazily: bool = False
) -> tuple[dict[str, Any], Path]:
    """The checkpoint of --init-from, with the `modules` of --init-modules."""
    path = local_checkpoint(name)
    state = load_checkpoint(path, lazily=lazily)
    is_recogniser = state.get("task") == "ctc" and {"model_config", "features"} <= state.keys()
    if not (is_recogniser or lacks_heads(state)):
        raise UserError(f"{path} holds no speech recogniser. Give --init-from one that does.")
    state = merged(state, path)
    if modules == "all" or lacks_heads(state):
        return state, path
    if "encoder" not in state:
        raise UserError(f"{path} is a model in one piece. Leave out --init-modules encoder.")
    if uses_average(state, path, None):
        state["model"] = averaged_weights(state)
    return family_of(state).encoder_alone(state), path


def _began_on_encoder(state: State, exp: Path) -> bool:
    """Whether the run in `exp` put new heads on this model's encoder, which a resume must keep.

    Such a run can be told from a whole model's only if its encoder is of another class.
    """
    if lacks_heads(state) or "encoder" not in state or "init-modules: all" in trained_config(exp):
        return False
    alone = family_of(state).encoder_alone(state)["encoder"]
    for path in sorted(exp.glob("*.pt")) if alone["name"] != state["encoder"]["name"] else ():
        with suppress(UserError):  # Resuming reports a damaged file.
            began = load_checkpoint(path, lazily=True).get("encoder", {})
            return all(began.get(key) == alone[key] for key in ("name", "settings"))
    return False


def starting_model_values(settings: Settings, flags: Flags) -> dict[str, Any]:
    """The values that override the config: the starting model's shape, and its tuning defaults."""
    config = settings[InitConfig]
    assert config.init_from
    if settings[Folders].exp.resolve() == config.init_from.resolve().parent:
        raise UserError(
            f"{config.init_from} is in this run's own folder, where it could be replaced. Give "
            "another --exp-dir; to resume that run, leave out --init-from."
        )
    modules = config.init_modules
    try:
        state, path = load_starting_model(config.init_from, modules, lazily=True)
    except UserError as error:
        raise UserError(f"{error}{base_copy_advice(settings[Folders].exp)}") from None
    if "init_modules" not in flags and _began_on_encoder(state, settings[Folders].exp):
        logger.info("The run began with --init-modules encoder, and keeps that.")
        state, modules = family_of(state).encoder_alone(state), "encoder"
    if modules == "all" and "lacks" in state:
        if "init_modules" in flags:
            raise UserError(f"{state['lacks']}.")
        if not any(settings[Folders].exp.glob("*.pt")):  # A resumed run has made its choice.
            logger.warning(f"{state['lacks']}. Without them, only its encoder is used.")
        modules = "encoder"
    shape, changeable = _stored_shape(state), _changeable_options(state, settings)
    stored = shape | {"encoder": state.get("encoder", {}).get("name")}
    for name in sorted(flags.keys() & {*options_of(MODEL_GROUPS), "inter_tokenizers"}):
        if name in changeable:
            shape[name] = flags[name]
        elif as_text(flags[name]) != as_text(stored.get(name)):
            is_of_heads = name in options_of([HeadsConfig]) and not lacks_heads(state)
            other_way = ", or train new heads with --init-modules encoder" if is_of_heads else ""
            raise UserError(
                f"{flag(name)} cannot change with --init-from: the model's shape is that of "
                f"{path}. Leave the flag out{other_way}."
            )
    _check_init_flags(state, settings, flags)
    values, shape["init_modules"] = dict(settings.values), modules
    if "lr" in flags:  # A family tells from the config's rate whether that is for fine-tuning.
        rates = [OptimizerConfig.lr, *(layer["lr"] for layer in settings.layers if "lr" in layer)]
        values["lr"] = rates[-2]
    if config.init_optimizer and "optimizer" not in flags:
        shape["optimizer"] = values["optimizer"] = state["settings"].get("optimizer", "adamw")
    defaults = family_of(state).tuning_defaults(state, values, flags)
    return shape | {name: value for name, value in defaults.items() if name not in flags}


def _stored_shape(state: State) -> dict[str, Any]:
    """The model options that the checkpoint decides."""
    shape = dict(state.get("encoder", {}).get("config", {}))
    if not lacks_heads(state):
        heads = state["model_config"]
        shape = asdict(from_values(HeadsConfig, heads)) | heads | shape
        del shape["ctc_dropout"]  # It follows the config, as the optimiser does.
        if "encoder" in state and not shape["use_transducer"]:  # An added one has the config's.
            shape = {name: value for name, value in shape.items() if name not in TRANSDUCER_SIZES}
        elif not shape["att_rate"]:  # The flags may add a loss that needs CTC.
            shape["use_ctc"] = shape["use_ctc"] or None
    return {name: tuple(v) if isinstance(v, list) else v for name, v in shape.items()}


def _changeable_options(state: State, settings: Settings) -> set[str]:
    """The model options that a flag may set. Heads can be added to any encoder, and dropped."""
    names = {*family_of(state).changeable, "ctc_dropout"}
    if lacks_heads(state):
        heads = settings[HeadsConfig]
        inner = ["inter_tokenizers"] if heads.model == "hc_ctc" else []
        return {*names, *heads.options_in_use, *inner}
    stored = from_values(HeadsConfig, state["model_config"])
    if "att_rate" in names and not stored.att_rate:
        names.add("num_decoder_layers")
    if "encoder" in state:
        names |= {"use_transducer", "use_ctc", *(() if stored.use_transducer else TRANSDUCER_SIZES)}
    return names


def _check_init_flags(state: State, settings: Settings, flags: Flags) -> None:
    config = settings[InitConfig]
    if lacks_heads(state) and (model := settings[HeadsConfig].model) not in (
        "ctc",
        *INNER_CTC_MODELS,
    ):
        raise UserError(
            f"--model {model} has its own encoder, so it cannot use that of {config.init_from}. "
            "Use --model ctc."
        )
    for name, key, what in (
        ("init_optimizer", "optimizer", "optimiser state"),
        ("init_step", "step", "step count"),
    ):
        if getattr(config, name) and key not in state:
            raise UserError(
                f"{config.init_from} has no {what}. Leave out {flag(name)}, or use a recent "
                "epoch-N.pt or checkpoint-STEP.pt that train.py wrote."
            )
    if config.init_optimizer and config.use_lora:
        raise UserError("LoRA's adapters take over no optimiser state. Leave out --init-optimizer.")
    if config.init_step and settings[TrainConfig].is_finished(state["step"], 0):
        raise UserError(
            f"{config.init_from} is at step {state['step']} already. Raise --max-steps above that."
        )
    if config.init_vocabulary == "checkpoint" and lacks_heads(state):
        raise UserError(
            f"only the encoder of {config.init_from} is used, and that has no tokens. Leave out "
            "--init-vocabulary."
        )
    if config.init_vocabulary == "checkpoint" and (flags.get("tokenizer") or flags.get("lang_dir")):
        raise UserError("--init-vocabulary checkpoint takes no --tokenizer or --lang-dir.")


def kept_tokenizer(run: Run, text: TrainingText) -> Tokenizer | None:
    """The starting model's tokenizer or its family's default, or None if flags choose another."""
    if run.starting_model is None:
        return None
    state, choice = run.starting_model[0], run[InitConfig].init_vocabulary
    is_named = run[TokenizerConfig].tokenizer or run.folders.lang_dir
    old = None if lacks_heads(state) else tokenizer_from_state(state["tokenizer"])
    if choice == "checkpoint":
        return old
    return None if choice == "new" or is_named else family_of(state).default_tokenizer(old, text)


def take_over_weights(task: AsrTask, run: Run) -> None:
    """Copy the starting model's weights into `task`, and freeze what the flags name."""
    assert run.starting_model
    (state, path), config = run.starting_model, run[InitConfig]
    # An optimiser's state belongs to the plain weights.
    averaged = False if config.init_optimizer else None
    old = (
        None
        if lacks_heads(state)
        else load_task(state, path, AsrTask, run.recipe, averaged=averaged)
    )
    weights = (
        old.model.state_dict() if old else {f"encoder.{k}": t for k, t in state["model"].items()}
    )
    if _encoder_shapes(weights) != _encoder_shapes(task.model.state_dict()):
        raise UserError(
            f"{path} has another encoder than {run.recipe / 'train.py'} builds. Build it with "
            "nunatak.make_encoder, or start from a checkpoint of this recipe with the same sizes."
        )
    freeze(task.model, config.freeze_layers, config.freeze)
    if old and config.init_optimizer:
        _check_optimizer_fits(old, task, state["settings"], run, path)
    original = {"step": state.get("step", 0), **old.stored()} if old else state

    def copy_weights() -> tuple[str, BaseModel | None]:
        if old:
            transfer_weights(old, task)
        else:
            task.model.load_state_dict(weights, strict=False)
        task.origin = _fingerprint(old.model if old else task.model.get_submodule("encoder"))
        source, exp = config.init_from or path, run.folders.exp
        return task.origin, lora_base(task, original, source, exp) if config.use_lora else None

    is_sharded = run.settings[TrainConfig].shard_model
    task.origin, base = run.group.from_leader(copy_weights) if is_sharded else copy_weights()
    task.start = Start(baseline_of(old, task, run.data_module.normalize) if old else None)
    if base:
        start_lora(task, original, base, config.lora_r, config.lora_alpha)
    rates, kept = (
        run.settings[OptimizerConfig],
        shared_tokens(old.tokenizer, task.tokenizer) if old else {},
    )
    logger.info(
        f"A new run starts from {path}. Heads: {', '.join(old.model.heads) if old else 'none'} "
        f"before, {', '.join(task.model.heads)} now. {len(kept)} of {task.tokenizer.vocab_size} "
        f"tokens keep their weights. {sum(_trained(task).values()) / 1e6:.2f}M parameters are "
        f"trained, at a learning rate of {rates.lr:g} in the encoder and "
        f"{rates.lr * rates.head_lr_scale:g} in the heads."
    )


def _check_optimizer_fits(old: AsrTask, new: AsrTask, before: State, run: Run, path: Path) -> None:
    """`before` has the settings with which `old` was trained."""
    freeze(old.model, before.get("freeze_layers"), before.get("freeze", ()))
    is_same = before.get("optimizer", "adamw") == run.settings[OptimizerConfig].optimizer
    if (
        not is_same
        or old.tokenizer.symbols != new.tokenizer.symbols
        or _trained(old) != _trained(new)
    ):
        raise UserError(
            f"the optimiser state of {path} fits only the same tokens, heads, frozen layers and "
            "--optimizer. Give those and --init-vocabulary checkpoint, or drop --init-optimizer."
        )


def _fingerprint(model: nn.Module) -> str:
    checksum = hashlib.sha256()
    for tensor in model.state_dict().values():
        checksum.update(tensor.contiguous().numpy().tobytes())
    return checksum.hexdigest()[:16]


def _encoder_shapes(weights: State) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in weights.items() if name.startswith("encoder.")}


def _trained(task: AsrTask) -> dict[str, int]:
    return {name: p.numel() for name, p in task.model.named_parameters() if p.requires_grad}
