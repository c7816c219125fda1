"""What to switch on after running out of memory, and how much that would save."""

import gc
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from nunatak.data.batching.train_data import BaseBatch
from nunatak.errors import size_text
from nunatak.runtime.precision import PrecisionConfig
from nunatak.training.layers import Recomputed, checkpointed_parts
from nunatak.training.optim.optimizers import can_be_sharded
from nunatak.training.setup import TrainSetup

_USUAL_RANKS = 8  # on a node, for a run that has one rank so far


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    signs = ("out of memory", "can't allocate memory", "bad_alloc", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def activation_bytes(
    task: nn.Module, batch: BaseBatch, precision: PrecisionConfig, device: torch.device
) -> tuple[int, int]:
    """What a batch keeps for the backward pass, without and with activation checkpointing.

    The tensors are counted and dropped, so this runs where the step itself does not fit.
    """
    seen = {StorageWeakRef(parameter.untyped_storage()) for parameter in task.parameters()}
    outside, inside, running = [0], list[int](), list[nn.Module]()
    inputs: dict[StorageWeakRef, int] = {}

    def count(tensor: Tensor) -> None:
        if (key := StorageWeakRef(storage := tensor.untyped_storage())) not in seen:
            seen.add(key)
            (inside if running else outside)[-1] += storage.nbytes()

    def enter(part: nn.Module, given: tuple[Any, ...]) -> None:
        storages = [each.untyped_storage() for each in given if isinstance(each, Tensor)]
        inputs.update({StorageWeakRef(storage): storage.nbytes() for storage in storages})
        running.append(part)
        inside.append(0)

    with ExitStack() as stack:
        for part in checkpointed_parts(task):
            stack.enter_context(part.register_forward_pre_hook(enter))
            stack.enter_context(part.register_forward_hook(lambda *_: running.clear()))
        with (
            torch.autograd.graph.saved_tensors_hooks(count, lambda x: x),
            precision.autocast(device),
        ):
            task(batch.to(device))
    return outside[0] + sum(inside), outside[0] + sum(inputs.values()) + max(inside, default=0)


def _checkpointing_advice(setup: TrainSetup, task: nn.Module, batch: BaseBatch) -> str:
    parts, device = checkpointed_parts(task), setup.group.device
    if not parts or isinstance(parts[0].forward, Recomputed):
        return ""
    unmeasured = " --activation-checkpointing true would save about two thirds of the activations."
    if setup.is_sharded:  # A forward pass would need the other ranks.
        return unmeasured
    task.zero_grad()
    gc.collect()
    try:
        before, after = activation_bytes(task, batch, setup.precision.for_training(device), device)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return unmeasured
    return (
        " --activation-checkpointing true would cut this batch's activations from "
        f"{size_text(before)} to {size_text(after)}, for about a third more time."
    )


def _sharding_advice(setup: TrainSetup, task: nn.Module, optimizer: torch.optim.Optimizer) -> str:
    if setup.is_sharded:
        return ""
    # A trained weight also has a gradient, AdamW's two moments and the running average.
    copies = 3 + bool(setup.train.average_period)
    total = sum(p.nbytes * (1 + copies * p.requires_grad) for p in task.parameters())
    ranks = setup.group.ranks_per_shard()
    needs = [f"--world-size {_USUAL_RANKS}"] * (ranks == 1)
    needs += ["--optimizer adamw"] * (not can_be_sharded(optimizer))
    flags = " ".join(["--shard-model true", *needs])
    return (
        f" {flags} would cut each rank's weights, gradients and optimiser state from about "
        f"{size_text(total)} to {size_text(total / (ranks if ranks > 1 else _USUAL_RANKS))}."
    )


def memory_advice(
    setup: TrainSetup,
    task: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: BaseBatch | None = None,
) -> str:
    """Sentences to append to an error, each with a leading space. `batch` is the one that failed.

    Call it outside the `except` block, where the exception no longer holds the step's tensors.
    """
    checkpointing = "" if batch is None else _checkpointing_advice(setup, task, batch)
    return checkpointing + _sharding_advice(setup, task, optimizer)
