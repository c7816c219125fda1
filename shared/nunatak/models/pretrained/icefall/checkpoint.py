"""Reading a checkpoint of icefall's without running its code, and converting it."""

import pathlib
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch

from nunatak.audio.fbank import FeatureConfig
from nunatak.config import flag, options_of
from nunatak.errors import UserError, describe
from nunatak.models.pretrained.family import State, with_heads
from nunatak.models.pretrained.icefall.config import ImportConfig
from nunatak.models.pretrained.icefall.conformer import import_conformer
from nunatak.models.pretrained.icefall.rnn_lm import import_rnn_lm, is_lm
from nunatak.models.pretrained.icefall.zipformer import import_zipformer, is_zipformer
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.loading import load_tokenizer

# icefall stores its flags and its environment beside the weights.
_HARMLESS: list[Any] = [(pathlib.PosixPath, "pathlib.PosixPath"), torch.torch_version.TorchVersion]
_HARMLESS += [(pathlib.PosixPath, "pathlib._local.PosixPath")]  # Python 3.13 names it so.


def read_checkpoint(path: Path) -> dict[str, Any]:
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
    except Exception as error:  # Damage can show as almost any error.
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


def convert_checkpoint(path: Path, lang_dir: Path, config: ImportConfig) -> State:
    """Our checkpoint for icefall's. Loading it checks that the weights are complete."""
    state, tokenizer = read_checkpoint(path), load_tokenizer(lang_dir)
    if is_lm(state["model"]):
        for name in options_of([ImportConfig]).keys() - {"lang_dir", "output"}:
            if getattr(config, name) != getattr(ImportConfig, name):
                raise UserError(f"{path} is an LM, so {flag(name)} does not apply. Leave it out.")
        _check_vocabulary(state["model"]["output_linear.bias"], path, tokenizer, lang_dir)
        return import_rnn_lm(state["model"], path, tokenizer)
    features = FeatureConfig(config.sample_rate, int(state.get("feature_dim", 80)))
    zipformer = is_zipformer(state["model"])
    only_zipformer = ("num_heads", "attention_decoder_num_heads", "tail_frames")
    for name in ("feature_scale",) if zipformer else only_zipformer:
        if getattr(config, name):
            kind = "a Zipformer" if zipformer else "no Zipformer"
            raise UserError(f"{path} is {kind}, so {flag(name)} does not apply. Leave it out.")
    convert = import_zipformer if zipformer else import_conformer
    ours, heads = convert(state, path, features, config)
    bias = ours["model"]["output.bias" if heads.has_ctc else "transducer.output.bias"]
    _check_vocabulary(bias, path, tokenizer, lang_dir)
    return with_heads(ours, heads, tokenizer)


def _check_vocabulary(bias: torch.Tensor, path: Path, tokenizer: Tokenizer, lang_dir: Path) -> None:
    if len(bias) != tokenizer.vocab_size:
        raise UserError(
            f"{path} has {len(bias)} tokens, and {lang_dir} has {tokenizer.vocab_size}. Give "
            "the --lang-dir that it was trained with."
        )
