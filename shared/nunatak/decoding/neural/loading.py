"""Loads what --neural-lm names: a checkpoint, or a Hugging Face model's name or folder."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from nunatak.decoding.neural.huggingface import HuggingFaceScorer, download
from nunatak.decoding.neural.scorer import CheckpointScorer, TextScorer
from nunatak.decoding.search import Source
from nunatak.errors import UserError
from nunatak.files import content_hash, digest
from nunatak.models.lm.base import NeuralLm
from nunatak.models.pretrained.hub_files import hub_name
from nunatak.models.pretrained.icefall.checkpoint import read_checkpoint
from nunatak.models.pretrained.icefall.rnn_lm import import_rnn_lm, is_lm
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.tasks.lm.task import LmTask
from nunatak.tasks.loading import load_task
from nunatak.text.tokenizer import Tokenizer


def is_huggingface(path: Path) -> bool:
    return bool(hub_name(path)) or (path / "config.json").is_file()


def load_scorer(
    path: Path, tokenizer: Tokenizer, device: torch.device, epochs: int = 1
) -> TextScorer:
    """A scorer of the texts that an acoustic model writes with `tokenizer`."""
    if not is_huggingface(path) or epochs > 1:
        return CheckpointScorer(*load_lm(path, tokenizer, device, epochs), tokenizer)
    name = hub_name(path)
    return HuggingFaceScorer(download(name) if name else path, name or str(path), tokenizer, device)


def load_lm(
    path: Path, tokenizer: Tokenizer, device: torch.device, epochs: int = 1
) -> tuple[NeuralLm, Source]:
    """A checkpoint's LM, or the average of the `epochs` that end with it."""
    paths = [path]
    if epochs > 1:
        last = re.fullmatch(r"epoch-(\d+)\.pt", path.name)
        if not last:
            raise UserError(f"--neural-lm-avg needs an epoch-N.pt as --neural-lm, not {path}.")
        paths += [path.with_name(f"epoch-{int(last[1]) - i}.pt") for i in range(1, epochs)]
    lms = (load_task(_read(each, tokenizer), each, LmTask).model for each in paths)
    lm = next(lms).requires_grad_(False)
    for count, other in enumerate(lms, 2):
        if (other.config, other.tokenizer.symbols) != (lm.config, lm.tokenizer.symbols):
            raise UserError(f"{paths[count - 1]} is another model than {path}. Average fewer.")
        for mean, weights in zip(lm.parameters(), other.parameters(), strict=True):
            mean.lerp_(weights.detach(), 1 / count)
    hashes = [content_hash(each) for each in paths]
    return lm.to(device), Source(str(path), digest(hashes) if epochs > 1 else hashes[0][:16])


def _read(path: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """Our checkpoint, or icefall's RNN-LM, which is taken to be on `tokenizer`, as it is there."""
    if not path.is_file():
        raise UserError(
            f"the neural LM {path} is no file. Give a checkpoint, such as "
            "exp-lm/best-valid-error.pt, or a Hugging Face model's name or folder."
        )
    try:
        return load_checkpoint(path)
    except UserError:
        weights: dict[str, torch.Tensor] = {}
        with suppress(UserError):
            weights = read_checkpoint(path)["model"]
        if not is_lm(weights):
            raise
    if (size := len(weights["output_linear.bias"])) != tokenizer.vocab_size:
        raise UserError(
            f"{path} has {size} tokens, and the model has {tokenizer.vocab_size}. Convert it with "
            "nunatak import-icefall and its own --lang-dir."
        )
    return import_rnn_lm(weights, path, tokenizer)
