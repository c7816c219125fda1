"""Out-of-memory checks at start-up, and the search for the largest batch size that fits."""

import gc
import math
from collections.abc import Callable
from itertools import islice

import torch

from nunatak.config import flag
from nunatak.data.batching.plan import FILLER_BATCH, Shape
from nunatak.data.batching.train_data import TrainData
from nunatak.errors import UserError
from nunatak.runtime.ranks.group import Group
from nunatak.training.memory_advice import is_out_of_memory, memory_advice
from nunatak.training.setup import TrainSetup
from nunatak.training.speed.cuda_graphs import pool_bytes
from nunatak.training.stepper import Stepper

FEWEST_STEPS = 10  # per epoch, which bounds `auto` on a small corpus
USED_SHARE = 0.9  # of the memory; the rest is for fragmentation and device features


def _backward(stepper: Stepper, data: TrainData, shape: Shape) -> None:
    batch = data.dummy_batch(shape)
    stepper.backward(batch, stepper.task.counts(batch), syncs=False, alone=True)


def _rehearse(stepper: Stepper, data: TrainData, shape: Shape) -> None:
    """Allocate as much as a whole run on this shape would, without capturing any graph."""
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
    last_batch = data.dummy_batch(data.largest_shapes()[-1]).to(stepper.device)  # as in the loop
    _backward(stepper, data, FILLER_BATCH.shape)
    stepper.skip_step()
    with stepper.evaluating():
        for name in data.valid_names:
            for batch in islice(data.valid_batches(name), 1):  # the largest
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


def _limit_fits(stepper: Stepper, data: TrainData, largest: list[Shape], limit: int) -> bool:
    """Whether batches of `limit` units fit, both with the longest items and with the most."""
    size = round(limit * data.units.length_per_unit)
    lengths = dict.fromkeys(min(shape.length, size) for shape in (*largest, data.shapes[0]))
    with stepper.varying_shapes():
        return all(_fits(stepper, _rehearse, data, Shape(size // n, n)) for n in lengths)


def find_max_size(stepper: Stepper, data: TrainData, group: Group) -> int:
    """The batch limit for `auto` that fits on every rank. It is a whole number of units."""
    units = data.units
    if group.device.type != "cuda":
        raise UserError(
            f"{flag(units.limit_option)} auto needs a GPU. A process that asks for too much main "
            "memory is killed, so the limit cannot be probed. Give a number."
        )
    longest = math.ceil(data.shapes[-1].length / units.length_per_unit)
    share = int(data.total_length / units.length_per_unit / (FEWEST_STEPS * group.world_size))
    most = min(units.max_auto_limit, max(share, longest))
    low, high = 0, math.ceil(most / USED_SHARE) + 1  # `low` fits, and `high` does not
    with group.apart():
        largest = data.largest_shapes()
        while high - low > max(1, low // 20):
            limit = (low + high) // 2 if low else max(1, high // 4)
            low, high = (
                (limit, high) if _limit_fits(stepper, data, largest, limit) else (low, limit)
            )
    # The safety margin must not exclude the longest items, if they fit.
    limit = max(int(low * USED_SHARE), min(low, longest), 1)
    return round(min(group.gather(limit)) * units.length_per_unit)


def check_memory(setup: TrainSetup, stepper: Stepper, data: TrainData) -> None:
    """Fail now if the largest batches do not fit, and name a batch limit that would."""
    shapes, units = data.largest_shapes(), data.units
    failed = next((shape for shape in shapes if not _fits(stepper, _backward, data, shape)), None)
    if failed is None:
        return
    advice = "No batch size fits: use a smaller model, or free the device."
    limit, option = failed.size / units.length_per_unit, flag(units.limit_option)
    if stepper.shards:  # The other ranks are still in the batch that failed, so none can be tried.
        advice, limit = f"Lower {option}, and raise --accum-grad to keep the total batch size.", 0
    while limit := math.floor(limit * 3 / 4):
        if _limit_fits(stepper, data, shapes, limit):
            advice = f"{option} {limit} fits; raise --accum-grad to keep the total batch size."
            break
    optimizer = stepper.updater.optimizer
    advice += memory_advice(setup, stepper.task, optimizer, data.dummy_batch(failed))
    raise UserError(
        f"out of memory on a batch of {failed.rows} {units.items} of "
        f"{failed.length / units.length_per_unit:g} {units.unit}. {advice}"
    )


def check_memory_beside_graphs(stepper: Stepper, data: TrainData) -> None:
    """On a GPU, fail now if validation will not fit. Graphs that leave it no room are dropped."""
    items, option = data.units.items, flag(data.units.limit_option)
    while stepper.device.type == "cuda" and not _fits(stepper, _work_without_graphs, data):
        if not stepper.wants_graphs:
            raise UserError(
                f"out of memory on the longest {items} of the validation set. Lower {option}, "
                f"or remove {items} from dev that are much longer than the training set's."
            )
        stepper.drop_graphs(f"their memory leaves validation no room. Lower {option}")
