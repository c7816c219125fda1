"""The work before the first step: choosing fast paths, warming up and checking memory."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch

from nunatak.config import flag
from nunatak.data.batching.plan import FILLER_BATCH
from nunatak.data.batching.train_data import TrainData
from nunatak.errors import UserError
from nunatak.logs import FILE_ONLY
from nunatak.tasks.base import Task
from nunatak.training.layers import checkpoint_activations
from nunatak.training.memory import check_memory, check_memory_beside_graphs, find_max_size
from nunatak.training.memory_advice import is_out_of_memory, memory_advice
from nunatak.training.setup import TrainSetup
from nunatak.training.speed.choice import choose_paths
from nunatak.training.speed.paths import OVERLAP
from nunatak.training.stepper import Stepper

if TYPE_CHECKING:
    from nunatak.training.sharding import Shards

logger = logging.getLogger(__name__)


@contextmanager
def _keeping_buffers(task: Task) -> Iterator[None]:
    """Dummy batches must leave no trace in running statistics."""
    before = {name: buffer.clone() for name, buffer in task.named_buffers()}
    yield
    for name, buffer in task.named_buffers():
        buffer.copy_(before[name])


def place(setup: TrainSetup, task: Task) -> "Shards | None":
    """Move the task to the device, in shards if the flags say so."""
    group = setup.group
    if not setup.is_sharded:
        task.to(group.device)
        return None
    from nunatak.training.sharding import Shards

    # Autocast would otherwise keep a 16-bit copy of every layer for the backward pass.
    layers = setup.precision.for_training(group.device).autocast_dtype(group.device)
    gradients = torch.bfloat16 if setup.speed.gradient_sum == "bf16" else torch.float32
    return Shards(task, group, layers, gradients)


def _log_sharding(setup: TrainSetup) -> None:
    ranks, world_size = setup.group.ranks_per_shard(), setup.group.world_size
    if setup.is_sharded:
        copies = f", on each of {world_size // ranks} nodes" if ranks < world_size else ""
        logger.info(f"The model is sharded over {ranks} ranks{copies}.")
    elif setup.train.shard_model:
        logger.warning("One rank has none to shard with, so it holds the whole model.")


def make_stepper(
    setup: TrainSetup,
    task: Task,
    data: TrainData,
    optimizer: torch.optim.Optimizer,
    restore: Callable[[Stepper], None],
) -> Stepper:
    """Move the task to the device, load its state with `restore`, and allocate the optimiser's."""
    group = setup.group
    number_format = setup.precision.for_training(group.device).format_on(group.device)
    total = sum(p.numel() for p in task.parameters())
    trained = sum(p.numel() for p in task.parameters() if p.requires_grad)
    share = f"{trained / 1e6:.2f}M of " if trained < total else ""
    logger.info(
        f"Training {share}{total / 1e6:.2f}M parameters on {group.device.type} in {number_format}, "
        f"world size {group.world_size} ({group.launcher})."
    )
    logger.info("Rank %d is process %d.", group.rank, os.getpid(), extra=FILE_ONLY)
    _log_sharding(setup)
    paths = choose_paths(setup, task, data)
    if setup.train.activation_checkpointing:
        checkpoint_activations(task)
    if OVERLAP in paths.taken:
        data.overlap_copies()
    try:
        if shards := place(setup, task):
            shards.adopt(optimizer)
        stepper = Stepper(
            task,
            optimizer,
            group,
            precision=setup.precision,
            grad_clip=setup.train.grad_clip,
            paths=paths,
            gradient_sum=setup.speed.gradient_sum,
            few_shapes=data.has_fixed_shapes,
            shards=shards,
        )
        restore(stepper)
        with _keeping_buffers(task), group.watch("warming up", meets_peers=True):
            stepper.warm_up(data.dummy_batch(FILLER_BATCH.shape))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = memory_advice(setup, task, optimizer) or " Shard it over more ranks."
        raise UserError(
            f"out of memory before the first batch.{advice} Or use a smaller model."
        ) from None
    return stepper


def choose_batch_limit(
    setup: TrainSetup, stepper: Stepper, data: TrainData, earlier: int | None
) -> None:
    """Resolve `auto`. A resumed run keeps its `earlier` limit, so its batches stay the same."""
    with _keeping_buffers(stepper.task):
        data.set_max_size(earlier or find_max_size(stepper, data, setup.group))
    units = data.units
    logger.info(f"{flag(units.limit_option)} auto is {data.batch_size:.0f} {units.unit}.")


def prepare_shapes(setup: TrainSetup, stepper: Stepper, data: TrainData) -> None:
    """Check that the largest batches fit, and compile or capture every batch shape."""
    with _keeping_buffers(stepper.task):
        watching = setup.group.watch("checking memory", meets_peers=True)
        with watching if stepper.shards else nullcontext():
            check_memory(setup, stepper, data)
        stepper.speed_up(map(data.dummy_batch, data.shapes), setup.train.accum_grad)
        if not stepper.shards:  # Those have no graphs, and a rank cannot validate alone.
            with setup.group.apart():
                check_memory_beside_graphs(stepper, data)
