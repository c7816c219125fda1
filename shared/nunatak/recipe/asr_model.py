"""From train.py's flags to a task: the model, its tokenizers and its losses."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nunatak.audio.fbank import FeatureConfig
from nunatak.batching.augment import AugmentConfig
from nunatak.config import Settings, flag
from nunatak.data.index import CutIndex
from nunatak.errors import UserError
from nunatak.files import digest
from nunatak.models.asr.inter_ctc import HierarchicalCtc, InterCtc
from nunatak.models.base import Encoded
from nunatak.models.config import ModelConfig
from nunatak.models.registry import (
    IMPORTED,
    TRAINABLE,
    is_import_path,
    model_class,
    with_absolute_file,
)
from nunatak.recipe.flags import Folders
from nunatak.tasks.ctc import CtcTask
from nunatak.tasks.ctc_losses import LossConfig, load_k2_loss
from nunatak.text.make_tokenizer import (
    TrainingText,
    is_file_name,
    named_tokenizer,
    smaller_tokenizers,
)
from nunatak.text.scoring import Metric
from nunatak.text.tokenizer import Tokenizer, load_tokenizer
from nunatak.training.config import TrainConfig

logger = logging.getLogger(__name__)


def check_model_flags(settings: Settings, flags: Mapping[str, Any]) -> None:
    """Refuse flags that would have no effect, and write out what follows from the others.

    A config serves several models, so its keys for the others are passed over.
    """
    config, loss = settings[ModelConfig], settings[LossConfig]
    if config.model in IMPORTED:
        raise UserError(
            f"--model {config.model} comes only from --init-from. Add that, or train one of "
            f"{', '.join(TRAINABLE)}."
        )
    model = model_class(config.model)
    if issubclass(model, InterCtc):
        levels = len(loss.inter_tokenizers) if issubclass(model, HierarchicalCtc) else None
        settings.override({"inter_layers": model.chosen_layers(config, levels)})
    levels = model.inter_vocabularies(settings[ModelConfig])
    read = model.options or [field.name for field in fields(ModelConfig)]
    unread = {field.name for field in fields(ModelConfig)} - {"model", *read}
    for name in sorted(flags.keys() & (unread if levels else {*unread, "inter_tokenizers"})):
        if name != "att_rate" or flags[name]:  # any model can do without a decoder
            raise UserError(
                f"{flag(name)} does not apply to --model {config.model}, whose flags are "
                f"{' '.join(map(flag, read))}. Leave it out."
            )
    if levels and len(loss.inter_tokenizers) not in (0, levels):
        raise UserError(
            f"--inter-tokenizers names {len(loss.inter_tokenizers)} for {levels} inner layers. "
            "Give one for each of --inter-layers, which lie below --num-encoder-layers."
        )
    check_loss_flags(settings, flags)
    settings.override(
        {
            "model": with_absolute_file(config.model),
            "tokenizer": loss.tokenizer and _absolute(loss.tokenizer),
            "inter_tokenizers": tuple(map(_absolute, loss.inter_tokenizers)),
        }
    )


def check_loss_flags(settings: Settings, flags: Mapping[str, Any]) -> None:
    loss = settings[LossConfig]
    if loss.cr_ctc and not settings[AugmentConfig].enable_spec_aug:
        raise UserError("--cr-ctc true makes its views by masking. Give --enable-spec-aug true.")
    for name in ("cr_loss_scale", "time_mask_ratio"):
        if name in flags and not loss.cr_ctc:
            raise UserError(f"{flag(name)} applies only with --cr-ctc true. Add that, or drop it.")
    if loss.ctc_loss == "k2":
        load_k2_loss()


def _absolute(tokenizer: str) -> str:
    return str(Path(tokenizer).expanduser().absolute()) if is_file_name(tokenizer) else tokenizer


def build_task(
    settings: Settings, cuts: CutIndex, features: FeatureConfig, metric: Metric
) -> CtcTask:
    """A new task for the training cuts. It depends on its arguments alone, so ranks agree."""
    config, loss = settings[ModelConfig], settings[LossConfig]
    text = TrainingText(cuts.texts, len(cuts))
    tokenizer = final_tokenizer(settings, text)
    inner: list[Tokenizer] = []
    if levels := model_class(config.model).inter_vocabularies(config):
        inner = [named_tokenizer(name, text) for name in loss.inter_tokenizers]
        inner = inner or smaller_tokenizers(tokenizer, levels, text)
    torch.manual_seed(settings[TrainConfig].seed)
    task = CtcTask(config, tokenizer, features, metric, loss, inter_tokenizers=inner)
    if is_import_path(config.model):
        _check_outputs(task)
    for level, finer in enumerate(inner, 1):
        too_short = np.count_nonzero(cuts.frames < task.min_frames(cuts.token_counts(finer)))
        logger.info(
            "Inner vocabulary %d has %d tokens, and the final one %d.%s",
            *(level, finer.vocab_size, tokenizer.vocab_size),
            f" {too_short} cuts are too short for it, and skip its loss." * bool(too_short),
        )
    return task


def final_tokenizer(settings: Settings, text: TrainingText) -> Tokenizer:
    folders, name = settings[Folders], settings[LossConfig].tokenizer
    model = settings[ModelConfig].model
    if name:
        tokenizer = named_tokenizer(name, text)
    else:
        tokenizer = load_tokenizer(folders.lang_dir or folders.work.lang_dir())
    if tokenizer.is_characters or not model_class(model).needs_characters:
        return tokenizer
    if name:
        raise UserError(
            f"--model {model} trains on characters, and --tokenizer {name} has longer pieces. "
            "Leave it out, or use --model deepspeech2."
        )
    logger.info("%s trains on the characters of the text, not on stage 2's pieces.", model)
    return text.char_tokenizer()


@torch.no_grad()
def _check_outputs(task: CtcTask) -> None:
    """Mistakes in a user's model that would otherwise show as a poor result, or deep in a loss."""
    model, lengths = task.model, torch.tensor([101, 50])
    encoded = model.eval()(torch.zeros(2, 101, task.features.num_mel_bins), lengths)
    model.train()
    wanted = (2, int(model.output_lengths(lengths).max()), task.tokenizer.vocab_size)
    if not isinstance(encoded, Encoded):
        fault = f"forward returns a {type(encoded).__name__}, not an Encoded"
    elif encoded.log_probs.shape != wanted:
        fault = (
            f"for 101 frames its log_probs are {tuple(encoded.log_probs.shape)}, but by "
            f"output_lengths and vocab_size they should be {wanted}"
        )
    elif not encoded.log_probs[0].logsumexp(dim=-1).abs().max() < 1e-2:
        fault = "its log_probs are not normalised, as log_softmax makes them"
    else:
        return
    raise UserError(f"--model {model.config.model}: {fault}. See docs/models.md.")


def model_identity(task: CtcTask) -> dict[str, Any]:
    """What must stay the same for a run to go on."""
    read = task.model.options
    config = asdict(task.model.config)
    return {
        **{name: config[name] for name in ("model", *(config if read is None else read))},
        "the tokenizer": digest(task.tokenizer.state()),
        "the inner tokenizers": digest([inner.state() for inner in task.inter_tokenizers]),
    }
