"""Find out at start-up, not hours later, whether the largest batches fit."""

import gc

import torch

from nunatak.data.features import FRAMES_PER_SECOND
from nunatak.data.plan import Shape
from nunatak.data.source import PlannedData
from nunatak.errors import UserError
from nunatak.training.step import Stepper


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    signs = ("out of memory", "can't allocate memory", "bad_alloc", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def fits(stepper: Stepper, data: PlannedData, shape: Shape) -> bool:
    try:
        batch = data.dummy_batch(shape)
        stepper.backward(batch, stepper.task.counts(batch), syncs=False, alone=True)
        return True
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    finally:
        stepper.optimizer.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    return False


def check_memory(stepper: Stepper, data: PlannedData) -> None:
    shapes = data.largest_shapes()
    failed = next((shape for shape in shapes if not fits(stepper, data, shape)), None)
    if failed is None:
        return
    advice = "Not even one second fits: use a smaller model, or free the device."
    limit = failed.rows * failed.frames
    while (limit := limit * 3 // 4) >= FRAMES_PER_SECOND:
        limit -= limit % FRAMES_PER_SECOND
        lengths = [min(shape.frames, limit) for shape in (*shapes, data.planner.shapes[0])]
        if all(fits(stepper, data, Shape(limit // n, n)) for n in lengths):
            advice = (
                f"--max-duration {limit // FRAMES_PER_SECOND} fits; raise --accum-grad to keep the "
                "size of a step."
            )
            break
    raise UserError(
        f"out of memory on a batch of {failed.rows} cuts of "
        f"{failed.frames / FRAMES_PER_SECOND:g} s. {advice}"
    )
