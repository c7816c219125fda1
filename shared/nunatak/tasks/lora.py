"""Starting a LoRA run, and finding the base model of its checkpoints again."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from nunatak.errors import UserError
from nunatak.models.lora import add_adapters, merge_adapters
from nunatak.models.pretrained.family import State, lacks_heads
from nunatak.models.pretrained.hub_files import hub_name
from nunatak.models.pretrained.huggingface import hub_checkpoint, local_checkpoint
from nunatak.runtime.checkpoints.average import averaged_weights, uses_average
from nunatak.runtime.checkpoints.base_model import BASE_FOLDER, BaseModel, base_of, hash_weights
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.tasks.base import Lora, Task

logger = logging.getLogger(__name__)


def lora_base(task: Task, original: State, source: Path, exp: Path) -> BaseModel:
    """The weights that `task` took over unchanged, and where its checkpoints will find them.

    `original` is the starting model as a plain checkpoint, and `source` is its name. A local file
    may be pruned or overwritten, so the run will keep a copy of it.
    """
    weights, hub = plain_weights(original, source), hub_name(source)
    names = [
        name
        for name, parameter in task.model.named_parameters(remove_duplicate=False)
        if name in weights and torch.equal(parameter, weights[name].to(parameter.dtype))
    ]
    return BaseModel(
        source=hub or str(source),
        copy="" if hub else str(exp / BASE_FOLDER / f"{task.origin}.pt"),
        names=names,
        sha256=hash_weights(weights, names),
    )


def start_lora(task: Task, original: State, base: BaseModel, rank: int, alpha: float) -> None:
    """Freeze the weights of `base`, and add adapters to them. The other weights train."""
    adapted = add_adapters(task.model, base.names, rank, alpha / rank)
    if not adapted:
        raise UserError(
            f"--use-lora true finds no linear layer of {base.source} that is not frozen. Freeze "
            "fewer modules, or leave it out."
        )
    record = {"rank": rank, "alpha": alpha, "base": base._asdict()}
    task.lora = Lora(record=record, unsaved=frozenset([*base.names, *adapted]))
    if task.start.baseline:
        task.start.baseline.lora = task.lora
    task.start = task.start._replace(files={Path(base.copy): original} if base.copy else {})
    logger.info(f"LoRA of rank {rank} adapts {len(adapted)} linear layers.")


def plain_weights(state: State, path: Path, averaged: bool | None = None) -> Mapping[str, Tensor]:
    """The model's state dict in any checkpoint, with adapters merged into their base model.

    `averaged` chooses between averaged and plain weights. None takes the better on dev.
    """
    if lacks_heads(state):
        return {f"encoder.{name}": tensor for name, tensor in state["model"].items()}
    state = with_base(state, path)
    weights = averaged_weights(state) if uses_average(state, path, averaged) else state["model"]
    lora = state.get("lora")
    return merge_adapters(weights, lora["alpha"] / lora["rank"]) if lora else weights


def merged(state: State, path: Path) -> State:
    """A LoRA checkpoint as that of a plain model. Any other checkpoint stays as it is."""
    if "lora" not in state:
        return state
    of_adapters = ("lora", "optimizer", "average", "prefers_average")
    kept = {key: value for key, value in state.items() if key not in of_adapters}
    return kept | {"model": plain_weights(state, path)}


def with_base(state: State, path: Path) -> State:
    """The checkpoint `state`, which was read from `path`, made independent of any other file."""
    if (base := base_of(state)) is None:
        return state
    faults = []
    for place in dict.fromkeys(_places(base, path)):
        try:
            frozen = _frozen_weights(base, place)
        except UserError as error:
            faults.append(str(error))
        else:
            return state | {
                "model": frozen | state["model"],
                "lora": state["lora"] | {"base": None},
            }
    raise UserError(
        f"{path} holds LoRA adapters, and their base model {base.source} is gone or has changed. "
        f"Put that model, or a link to it, into {path.parent / BASE_FOLDER}/. What was tried:\n  "
        + "\n  ".join(faults)
    )


def _places(base: BaseModel, path: Path) -> Iterator[Path | str]:
    """Paths or a Hub name, nearest first. A checkpoint may have been moved to exp/superseded-K/."""
    yield from sorted((path.absolute().parent / BASE_FOLDER).glob("[!.]*"))
    if base.copy:
        yield from path.absolute().parent.parent.glob(f"{BASE_FOLDER}/{Path(base.copy).name}")
        yield from (Path(base.copy), Path(base.source))
    else:
        yield base.source


def _frozen_weights(base: BaseModel, place: Path | str) -> dict[str, Tensor]:
    if isinstance(place, Path) and not place.exists():
        raise UserError(f"{place} is missing.")
    path = local_checkpoint(place) if isinstance(place, Path) else hub_checkpoint(place)
    state = load_checkpoint(path)
    # Following another checkpoint's adapters could lead back to this one.
    weights = {} if "lora" in state else plain_weights(state, path)
    if not weights.keys() >= {*base.names} or hash_weights(weights, base.names) != base.sha256:
        raise UserError(f"{place} has other weights.")
    return {name: weights[name] for name in base.names}
