"""Carrying a trained model's weights over to a new vocabulary, and freezing some of them."""

import fnmatch
import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nunatak.errors import UserError
from nunatak.tasks.ctc import CtcTask
from nunatak.text.tokenizer import CharTokenizer, Tokenizer


def shared_tokens(old: Tokenizer, new: Tokenizer) -> dict[int, int]:
    """The old id of each new token that has one, if need be in another letter case."""
    exact = {symbol: i for i, symbol in enumerate(old.symbols)}
    folded = {symbol.lower(): i for symbol, i in exact.items()}
    found = (exact.get(symbol, folded.get(symbol.lower())) for symbol in new.symbols)
    return {i: old_id for i, old_id in enumerate(found) if old_id is not None}


def _token_axes(task: CtcTask, level: int) -> dict[str, int]:
    """The axis of each tensor that grows with a vocabulary. Level 0 is the final one."""
    tokenizers = [task.tokenizer, *task.inter_tokenizers]
    tokenizers[level] = CharTokenizer([*tokenizers[level].symbols, "<one more>"])
    model = task.model
    with torch.device("meta"):
        grown = CtcTask(
            *(model.config, tokenizers[0], task.features),
            model_settings=model.settings(),
            inter_tokenizers=tokenizers[1:],
        ).model.state_dict()
    return {
        name: axis
        for name, tensor in model.state_dict().items()
        for axis in range(tensor.ndim)
        if tensor.size(axis) != grown[name].size(axis)
    }


@torch.no_grad()
def transfer_weights(old: CtcTask, new: CtcTask) -> None:
    """New tokens, and a decoder that `old` lacks, keep the weights that `new` was built with."""
    source: dict[str, Tensor] = old.model.state_dict()
    target: dict[str, Tensor] = new.model.state_dict()
    names = source.keys() & target.keys()
    levels = zip(*([task.tokenizer, *task.inter_tokenizers] for task in (old, new)), strict=True)
    for level, (before, after) in enumerate(levels):
        if before.symbols == after.symbols:
            continue
        shared = shared_tokens(before, after)
        for name, axis in _token_axes(new, level).items():
            if name in names:
                names.remove(name)
                rows = source[name].index_select(axis, torch.tensor([*shared.values()]))
                target[name].index_copy_(axis, torch.tensor([*shared]), rows)
    for name in names:
        target[name].copy_(source[name])


def freeze(model: nn.Module, first_layers: int | None, patterns: Sequence[str]) -> None:
    """Freeze all up to the end of the encoder's first layers, and the modules that are named."""
    parameters = dict(model.named_parameters())
    names, frozen = list(parameters), []
    if first_layers is not None:
        matches = [re.match(r"(?:encoder\.)?layers\.(\d+)\.", name) for name in names]
        layers = {place: int(match[1]) for place, match in enumerate(matches) if match}
        count = len(set(layers.values()))
        if not count or first_layers > count:
            raise UserError(
                f"--freeze-layers is {first_layers}, and the model has {count} encoder layers. "
                "Lower it, or name modules with --freeze."
            )
        ends = [place + 1 for place, layer in layers.items() if layer < first_layers]
        frozen += names[: max(ends, default=min(layers))]
    for pattern in patterns:
        found = fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern}.*")
        if not found:
            modules = (re.match(r"(encoder\.)?\w+(\.\d+)?", name) for name in names)
            listed = " ".join(dict.fromkeys(match[0] for match in modules if match))
            raise UserError(f"--freeze {pattern} matches nothing. The model has: {listed}.")
        frozen += found
    for name in frozen:
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("--freeze leaves nothing to train. Name fewer modules.")
