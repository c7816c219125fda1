"""Find out at start-up, not hours later, whether the largest batches fit, and which would."""

import gc
import math
from collections.abc import Callable
from itertools import islice

import torch

from nunatak.data.batching.plan import FILLER_BATCH, Shape
from nunatak.data.batching.train_data import TrainData
from nunatak.errors import UserError
from nunatak.runtime.ranks.group import Group
from nunatak.training.speed.cuda_graphs import pool_bytes
from nunatak.training.stepper import Stepper

MOST_SECONDS = 4000  # at twice this the subsampling outgrows the 32-bit indices of fast kernels
FEWEST_STEPS = 10  # in an epoch
USED_SHARE = 0.9  # the rest is for fragmentation and device features


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    signs = ("out of memory", "can't allocate memory", "bad_alloc", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def _backward(stepper: Stepper, data: TrainData, shape: Shape) -> None:
    batch = data.dummy_batch(shape)
    stepper.backward(batch, stepper.task.counts(batch), syncs=False, alone=True)


def _rehearse(stepper: Stepper, data: TrainData, shape: Shape) -> None:
    """Take the memory that a whole run on such batches would, before any graph is captured."""
    if stepper.device.type != "cuda":
        return _backward(stepper, data, shape)
    for_graphs = pool_bytes(lambda: _backward(stepper, data, shape))
    batch = data.dummy_batch(shape)
    input_bytes = sum(tensor.nbytes for tensor in batch.tensors().values())
    for_graphs += len(data.shapes) * input_bytes  # Each has inputs of its own.
    size = for_graphs * stepper.wants_graphs + input_bytes
    held = torch.empty(size, dtype=torch.uint8, device="cuda")
    stepper.skip_step()
    with stepper.evaluating():
        stepper.evaluate(batch)
    del held


def _work_without_graphs(stepper: Stepper, data: TrainData) -> None:
    """What cannot use the graphs' pool: a filler batch, the optimiser, and validation."""
    last_batch = data.dummy_batch(_largest_shapes(data)[-1]).to(stepper.device)  # The loop has one.
    _backward(stepper, data, FILLER_BATCH.shape)
    stepper.skip_step()
    sets = [data.valid_batches, *data.other_valid_sets().values()] if data.can_validate else []
    with stepper.evaluating():
        for batches in sets:
            for batch in islice(batches(), 1):  # The longest cuts come first.
                stepper.evaluate(batch)
    del last_batch


def _fits(stepper: Stepper, work: Callable[..., None], *arguments: object) -> bool:
    try:
        work(stepper, *arguments)
        return True
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    finally:
        stepper.zero_gradients()
    gc.collect()
    torch.cuda.empty_cache()
    return False


def _largest_shapes(data: TrainData) -> list[Shape]:
    """The shapes that need the most memory: of the longest cuts, of most frames, and of most nodes.

    A transducer's lattice has a node for each frame and token of the longest transcript.
    """

    def nodes(shape: Shape) -> int:
        return shape.rows * shape.frames * data.dummy_batch(Shape(1, shape.frames)).tokens.size(1)

    fullest = max(data.shapes, key=lambda shape: shape.rows * shape.frames)
    return list(dict.fromkeys([data.shapes[-1], fullest, max(data.shapes, key=nodes)]))


def _limit_fits(stepper: Stepper, data: TrainData, largest: list[Shape], seconds: int) -> bool:
    """Whether batches of so many seconds fit, both with the longest cuts and with the most."""
    frames = round(seconds * data.frames_per_second)
    shapes = (*largest, data.shapes[0])
    lengths = dict.fromkeys(min(shape.frames, frames) for shape in shapes)
    with stepper.varying_shapes():
        return all(_fits(stepper, _rehearse, data, Shape(frames // n, n)) for n in lengths)


def find_max_frames(stepper: Stepper, data: TrainData, group: Group) -> int:
    """The limit for --max-duration auto that suits every rank. It is a whole number of seconds."""
    if group.device.type != "cuda":
        raise UserError(
            "--max-duration auto needs a GPU. A process that asks for too much main memory is "
            "killed, so the limit cannot be tried. Give a number of seconds."
        )
    longest = math.ceil(data.shapes[-1].frames / data.frames_per_second)
    share = int(data.num_frames / data.frames_per_second / (FEWEST_STEPS * group.world_size))
    most = min(MOST_SECONDS, max(share, longest))
    low, high = 0, math.ceil(most / USED_SHARE) + 1  # one fits, and the other does not
    with group.apart():
        largest = _largest_shapes(data)
        while high - low > max(1, low // 20):
            seconds = (low + high) // 2 if low else max(1, high // 4)
            is_enough = _limit_fits(stepper, data, largest, seconds)
            low, high = (seconds, high) if is_enough else (low, seconds)
    # The margin must not cost the longest cuts their place, if they fit.
    seconds = max(int(low * USED_SHARE), min(low, longest), 1)
    return round(min(group.gather(seconds)) * data.frames_per_second)


def check_memory(stepper: Stepper, data: TrainData) -> None:
    """Fail now if the largest batches do not fit, and say which --max-duration would."""
    shapes = _largest_shapes(data)
    failed = next((shape for shape in shapes if not _fits(stepper, _backward, data, shape)), None)
    if failed is None:
        return
    advice = "Not even one second fits: use a smaller model, or free the device."
    seconds = failed.rows * failed.frames / data.frames_per_second
    while seconds := math.floor(seconds * 3 / 4):
        if _limit_fits(stepper, data, shapes, seconds):
            advice = (
                f"--max-duration {seconds} fits; raise --accum-grad to keep the size of a step."
            )
            break
    raise UserError(
        f"out of memory on a batch of {failed.rows} cuts of "
        f"{failed.frames / data.frames_per_second:g} s. {advice}"
    )


def check_memory_beside_graphs(stepper: Stepper, data: TrainData) -> None:
    """On a GPU, fail now if validation will not fit. Graphs that leave it no room are dropped."""
    while stepper.device.type == "cuda" and not _fits(stepper, _work_without_graphs, data):
        if not stepper.wants_graphs:
            raise UserError(
                "out of memory on the longest cuts of the validation set. Lower --max-duration, "
                "or leave cuts that are much longer than the training set's out of dev."
            )
        stepper.drop_graphs("their memory leaves validation no room. Lower --max-duration")
