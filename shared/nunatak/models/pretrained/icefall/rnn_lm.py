"""Converts the RNN-LM of icefall/rnn_lm. Its sizes are read from its weights."""

import re
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from nunatak.errors import UserError
from nunatak.models.lm.config import LmConfig
from nunatak.models.pretrained.family import State
from nunatak.text.tokenizer import Tokenizer

_RENAMED = {
    "input_embedding.weight": "embedding.weight",
    "output_linear.weight": "output.weight",
    "output_linear.bias": "output_bias",
}


def is_lm(weights: dict[str, Tensor]) -> bool:
    return weights.keys() >= _RENAMED.keys()


def import_rnn_lm(weights: dict[str, Tensor], path: Path, tokenizer: Tokenizer) -> State:
    layers = sum(name.startswith("rnn.weight_ih_l") for name in weights)
    if not layers:
        raise UserError(
            f"{path} is a Transformer LM, and of icefall's LMs only the RNN-LM can be imported. "
            "Train one with nunatak train-lm --lm-type transformer."
        )
    ours = {
        _RENAMED.get(name) or re.sub(r"^rnn\.(\w+)_l(\d+)$", r"layers.\2.\1_l0", name): tensor
        for name, tensor in weights.items()
    }
    embedding, output = ours["embedding.weight"], ours["output.weight"]
    if is_tied := torch.equal(embedding, output):
        del ours["output.weight"]
    config = LmConfig(
        hidden_dim=output.size(1),
        num_layers=layers,
        embedding_dim=embedding.size(1),
        tie_weights=is_tied,
        dropout=0.0,
    )
    described = {"task": "lm", "model_config": asdict(config), "tokenizer": tokenizer.state()}
    return described | {"model": ours}
