"""The work before the first step: choosing fast paths, warming up and checking memory."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from nunatak.config import flag
from nunatak.data.batching.plan import FILLER_BATCH
from nunatak.data.batching.train_data import TrainData
from nunatak.errors import UserError
from nunatak.logs import FILE_ONLY
from nunatak.tasks.base import Task
from nunatak.training.memory import (
    check_memory,
    check_memory_beside_graphs,
    find_max_size,
    is_out_of_memory,
)
from nunatak.training.setup import TrainSetup
from nunatak.training.speed.choice import choose_paths
from nunatak.training.speed.paths import OVERLAP
from nunatak.training.stepper import Stepper

logger = logging.getLogger(__name__)


@contextmanager
def _keeping_buffers(task: Task) -> Iterator[None]:
    """Dummy batches must leave no trace in running statistics."""
    before = {name: buffer.clone() for name, buffer in task.named_buffers()}
    yield
    for name, buffer in task.named_buffers():
        buffer.copy_(before[name])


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
    paths = choose_paths(setup, task, data)
    if OVERLAP in paths.taken:
        data.overlap_copies()
    try:
        stepper = Stepper(
            task,
            optimizer,
            group,
            precision=setup.precision,
            grad_clip=setup.train.grad_clip,
            paths=paths,
            gradient_sum=setup.speed.gradient_sum,
            few_shapes=data.has_fixed_shapes,
        )
        restore(stepper)
        with _keeping_buffers(task), group.watch("warming up", meets_peers=True):
            stepper.warm_up(data.dummy_batch(FILLER_BATCH.shape))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError("out of memory before the first batch. Use a smaller model.") from None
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
        check_memory(stepper, data)
        stepper.speed_up(map(data.dummy_batch, data.shapes), setup.train.accum_grad)
        with setup.group.apart():
            check_memory_beside_graphs(stepper, data)
