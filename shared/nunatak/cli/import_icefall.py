"""Converts a checkpoint of icefall's conformer_ctc, without running any code from it."""

import logging
import pathlib
import pickle
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nunatak.checkpoint import load_weights, save_checkpoint
from nunatak.config import Parser, Settings, option
from nunatak.data.features import FeatureConfig
from nunatak.data.text import Metric
from nunatak.data.tokenizer import load_tokenizer
from nunatak.errors import UserError, describe
from nunatak.logs import log_to_terminal
from nunatak.models.icefall_weights import convert_weights, read_shape
from nunatak.tasks.ctc import CtcTask

logger = logging.getLogger(__name__)

# icefall stores its flags and its environment beside the weights.
_HARMLESS: list[Any] = [(pathlib.PosixPath, "pathlib.PosixPath"), torch.torch_version.TorchVersion]
_HARMLESS += [(pathlib.PosixPath, "pathlib._local.PosixPath")]  # as Python 3.13 names it


@dataclass(frozen=True)
class ImportConfig:
    """Import."""

    lang_dir: Path | None = option(None, "The lang_char or lang_bpe_N that it was trained with")
    output: Path | None = option(None, "The checkpoint to write")
    sample_rate: int = option(16000, "Of the audio behind its features", at_least=1000)
    feature_scale: float | None = option(
        None, "Its use_feat_batchnorm, if that was a number and the file lacks it", at_least=1e-9
    )


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path}: there is no such checkpoint. Check the path.")
    try:
        with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path}: it is no checkpoint, or holds Python objects whose loading could run code. "
            "Use an epoch-N.pt, or the pretrained.pt that icefall's export.py writes."
        ) from None
    except Exception as error:  # damage shows as almost any error
        raise UserError(
            f"{path}: damaged, or not a checkpoint ({describe(error)}). Use an epoch-N.pt or a "
            "pretrained.pt."
        ) from None
    weights = state.get("model") if isinstance(state, dict) else None
    if not (isinstance(weights, dict) and all(map(torch.is_tensor, weights.values()))):
        raise UserError(f"{path}: it holds no model. Use an epoch-N.pt or a pretrained.pt.")
    if "format_version" in state:
        raise UserError(f"{path} is a nunatak checkpoint already. Use it as it is.")
    return {**state, "model": {str(k).removeprefix("module."): t for k, t in weights.items()}}


def import_checkpoint(path: Path, lang_dir: Path, config: ImportConfig) -> CtcTask:
    state, tokenizer = _read(path), load_tokenizer(lang_dir)
    theirs = state["model"]
    if config.feature_scale:
        state["use_feat_batchnorm"] = config.feature_scale
    try:
        model_config, settings = read_shape(theirs, state)
        vocab_size = len(theirs["encoder_output_layer.1.weight"])
        theirs["encoder_embed.conv.0.weight"]
    except (KeyError, ValueError, IndexError) as error:
        raise UserError(
            f"{path} is not of icefall's conformer_ctc with its default front end ({error} is "
            "missing). Zipformers and transducers cannot be imported."
        ) from None
    if settings["feature_scale"] is None and config.feature_scale:
        raise UserError(f"{path} normalises its features. Leave out --feature-scale.")
    if settings["feature_scale"] is not None and "use_feat_batchnorm" not in state:
        raise UserError(f"{path} does not say how it scales features. Give --feature-scale, or 1.")
    if vocab_size != tokenizer.vocab_size:
        raise UserError(
            f"{path} has {vocab_size} tokens, and {lang_dir} has {tokenizer.vocab_size}. Give the "
            "--lang-dir that it was trained with."
        )
    features = FeatureConfig(config.sample_rate, int(state.get("feature_dim", 80)))
    metric: Metric = "wer" if tokenizer.has_words else "cer"
    task = CtcTask(model_config, tokenizer, features, metric, model_settings=settings)
    load_weights(task.model, convert_weights(theirs, with_decoder=model_config.att_rate > 0), path)
    return task


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    parser = Parser([ImportConfig], __doc__, "nunatak import-icefall")
    parser.usage = "%(prog)s CHECKPOINT --lang-dir DIR --output FILE"
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    flags, settings = parser.read(argv), Settings([ImportConfig])
    settings.override(flags)
    config, path = settings[ImportConfig], flags["checkpoint"].expanduser()
    if config.lang_dir is None or config.output is None:
        raise UserError("give both --lang-dir, such as data/lang_char, and --output FILE.")
    if config.output.is_dir() or config.output.resolve() == path.resolve():
        raise UserError(f"--output {config.output} is a folder, or the input. Name a new file.")
    task = import_checkpoint(path, config.lang_dir, config)
    save_checkpoint(config.output, {**task.description(), "model": task.model.state_dict()})
    logger.info(
        "%s: %.2fM parameters, %s attention decoder.",
        config.output,
        sum(parameter.numel() for parameter in task.parameters()) / 1e6,
        "no" if task.model.decoder is None else "with its",
    )
    return 0
