"""Loads what --neural-lm names: a checkpoint, or a Hugging Face model's name or folder."""

from pathlib import Path

import torch

from nunatak.decoding.neural.huggingface import HuggingFaceScorer, download
from nunatak.decoding.neural.scorer import CheckpointScorer, TextScorer
from nunatak.decoding.search import Source
from nunatak.errors import UserError
from nunatak.files import content_hash
from nunatak.models.lm.base import NeuralLm
from nunatak.models.pretrained.hub_files import hub_name
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.tasks.lm.task import LmTask
from nunatak.tasks.loading import load_task
from nunatak.text.tokenizer import Tokenizer


def load_scorer(path: Path, tokenizer: Tokenizer, device: torch.device) -> TextScorer:
    """A scorer of the texts that an acoustic model writes with `tokenizer`."""
    if name := hub_name(path):
        return HuggingFaceScorer(download(name), name, tokenizer, device)
    if (path / "config.json").is_file():
        return HuggingFaceScorer(path, str(path), tokenizer, device)
    return CheckpointScorer(*load_lm(path, device), tokenizer)


def load_lm(path: Path, device: torch.device) -> tuple[NeuralLm, Source]:
    if not path.is_file():
        raise UserError(
            f"--neural-lm {path} is no file. Give a checkpoint, such as exp-lm/best-valid-error.pt,"
            " or a Hugging Face model's name or folder."
        )
    lm = load_task(load_checkpoint(path), path, LmTask).model
    return lm.to(device), Source(str(path), content_hash(path)[:16])
