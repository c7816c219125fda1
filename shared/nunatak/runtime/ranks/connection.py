"""What `nunatak doctor` says about the ranks and the link between them."""

import socket
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as distributed

from nunatak.errors import UserError
from nunatak.runtime.ranks.group import Group

TEST_BYTES = 32 << 20
TEST_ROUNDS = 5


def describe_connection(group: Group) -> Iterator[tuple[str, str]]:
    """Check and time an all-reduce, and yield the report's rows. Every rank must call it."""
    size = group.world_size
    yield "ranks", f"world size {size}, started by {group.launcher}, on {distributed.get_backend()}"
    places = group.gather(f"{socket.gethostname()}, {group.device}, torch {torch.__version__}")
    for rank, place in enumerate(places):
        yield f"rank {rank}", place
    seconds = []
    for _ in range(1 + TEST_ROUNDS):  # The first round opens the connections.
        values = torch.full((TEST_BYTES // 4,), group.rank + 1.0, device=group.device)
        group.barrier()
        started = time.perf_counter()
        with group.watch("testing all-reduce", meets_peers=True):
            distributed.all_reduce(values)
            values[0].item()  # Reading a value waits for the device.
        seconds.append(time.perf_counter() - started)
        if not values.eq(size * (size + 1) / 2).all():
            raise UserError("all-reduce gave a wrong sum. Check this node's network and drivers.")
    speed = TEST_BYTES / statistics.median(seconds[1:]) / 1e9
    yield "all-reduce", f"correct; bandwidth {speed:.2f} GB/s on {TEST_BYTES >> 20} MiB"
