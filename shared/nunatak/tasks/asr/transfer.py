"""Transferring a trained model's weights to a new vocabulary, and freezing some of them."""

import copy
import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nunatak.errors import UserError
from nunatak.models.asr.assembly import WholeModel, attach_heads
from nunatak.models.asr.model import AsrModel
from nunatak.models.base import CtcModel
from nunatak.tasks.asr.task import AsrTask
from nunatak.text.tokenizer import Tokenizer


def shared_tokens(old: Tokenizer, new: Tokenizer) -> dict[int, int]:
    """The old id of each new token that has one, if need be in another letter case."""
    exact = {symbol: i for i, symbol in enumerate(old.symbols)}
    folded = {symbol.lower(): i for symbol, i in exact.items()}
    found = (exact.get(symbol, folded.get(symbol.lower())) for symbol in new.symbols)
    return {i: old_id for i, old_id in enumerate(found) if old_id is not None}


def _token_axes(task: AsrTask, level: int) -> dict[str, int]:
    """The axis of each tensor that grows with a vocabulary. Level 0 is the final one."""
    tokenizers = [copy.copy(tokenizer) for tokenizer in task.tokenizers]
    tokenizers[level].symbols = [*tokenizers[level].symbols, ""]
    model: Any = task.model
    is_whole = isinstance(model, CtcModel)
    encoder = (
        WholeModel(model.config, task.features.width, model.settings())
        if is_whole
        else model.encoder
    )
    with torch.device("meta"):
        grown = attach_heads(
            encoder, model.config, tokenizers, task.loss_config, task.own_heads
        ).state_dict()
    return {
        name: axis
        for name, tensor in model.state_dict().items()
        for axis in range(tensor.ndim)
        if tensor.size(axis) != grown[name].size(axis)
    }


@torch.no_grad()
def transfer_weights(old: AsrTask, new: AsrTask) -> None:
    """Copy the weights. New tokens, and heads that `old` lacks, keep their initialisation."""
    source: dict[str, Tensor] = old.model.state_dict()
    target: dict[str, Tensor] = new.model.state_dict()
    names = source.keys() & target.keys()
    levels = zip(old.tokenizers, new.tokenizers, strict=True)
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


def baseline_of(old: AsrTask, new: AsrTask, normalize: Callable[[str], str]) -> AsrTask | None:
    """The model that fine-tuning must beat, or None if `old` lacks the head that `new` decodes by.

    A new vocabulary spoils the weights that `new` took over, so then it is `old` as it was. Its
    losses on the new tokens mean nothing. `normalize` is the text rule of the references.
    """
    if new.model.main_head.name not in old.model.heads:
        return None
    if old.tokenizer.symbols == new.tokenizer.symbols:
        return new
    old.metric, old.normalize, old.loss_weights = new.metric, normalize, {}
    for head in old.model.heads.values():
        head.loss_weights = {}
    return old


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    return fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern}.*")


def freeze(model: nn.Module, first_layers: int | None, patterns: Sequence[str]) -> None:
    """Freeze everything up to the end of the encoder's first layers, and the named modules.

    A pattern may leave out the `encoder.` or `inner.` that a module's name begins with.
    """
    full_names = dict(model.named_parameters())
    prefix = r"^(encoder|inner)\." if isinstance(model, AsrModel) else "^"
    short_names = {name: re.sub(prefix, "", name) for name in full_names}
    parameters = {short_names[name]: parameter for name, parameter in full_names.items()}
    names, frozen = list(parameters), []
    if first_layers is not None:
        # A Zipformer's layers are counted through all its stacks.
        matches = [re.match(r"(encoder\.|stacks\.\d+\.)?layers\.\d+\.", name) for name in names]
        order = list(dict.fromkeys(match[0] for match in matches if match))
        layers = {place: order.index(match[0]) for place, match in enumerate(matches) if match}
        count = len(order)
        if not count or first_layers > count:
            raise UserError(
                f"--freeze-layers is {first_layers}, and the model has {count} encoder layers. "
                "Lower it, or name modules with --freeze."
            )
        ends = [place + 1 for place, layer in layers.items() if layer < first_layers]
        frozen += names[: max(ends, default=min(layers))]
    for pattern in patterns:
        found = _matching(names, pattern) or [
            short_names[n] for n in _matching(full_names, pattern)
        ]
        if not found:
            modules = (re.match(r"(encoder\.)?\w+(\.\d+)?", name) for name in names)
            listed = " ".join(dict.fromkeys(match[0] for match in modules if match))
            raise UserError(f"--freeze {pattern} matches nothing. The model has: {listed}.")
        frozen += found
    for name in frozen:
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("--freeze leaves nothing to train. Name fewer modules.")
