"""One CUDA graph for each batch shape, which holds the forward pass, losses and backward pass.

The inputs, the losses and the gradients all lie in buffers outside the graphs' memory pool.
Nothing in the pool outlives a replay, so all shapes share it and may come in any order. No graph
holds a collective.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nunatak.data.batching.train_data import BaseBatch

Work = Callable[[], None]
# A pool never gives memory back, and one shape's blocks do not fit the next shape's tensors. Left
# to grow, it reaches 1.5 times the peak. Begun as one block of this many times, it hardly grows.
POOL_OVER_PEAK = 1.1


def pool_bytes(work: Callable[[], object]) -> int:
    """Run `work`, and return the size of a pool that holds what it allocates."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return int(POOL_OVER_PEAK * (torch.cuda.max_memory_allocated() - before))


def _warm_up(work: Work) -> int:
    """Compile and autotune kernels, and return `pool_bytes` of a run after that."""
    work()
    # A capture that fails can leave CUDA unusable. This finds the usual cause, a sync, first.
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return pool_bytes(work)
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def capture(works: Sequence[Work]) -> list[Work]:
    """Return a function for each piece of work that replays it. All share one memory pool."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    # All warm-ups come before the first capture, or their memory would add to that of the pool.
    # Libraries keep a workspace for each stream, so the warm-ups use the captures' stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        size = max(map(_warm_up, works))
    graphs = [torch.cuda.CUDAGraph() for _ in works]
    for graph, work in zip(graphs, works, strict=True):
        # NCCL's watchdog thread queries events, which the global mode would take for an error.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            if graph is graphs[0]:
                torch.empty(size, dtype=torch.uint8, device="cuda")  # It is freed at once.
            work()
    return [graph.replay for graph in graphs]


def _own_copy(batch: BaseBatch, device: torch.device) -> BaseBatch:
    """A copy with every tensor on the device, even the lengths, from which a graph can read."""
    return batch.replace_tensors({k: t.to(device, copy=True) for k, t in batch.tensors().items()})


class BatchGraphs:
    """Replays `work`, which adds a batch's gradients to the parameters' and returns its losses.

    `examples` has a batch of each shape, each tensor as wide as it can be. The
    parameters' gradients must exist, and stay where they are. The `others` are captured into the
    same pool, and `other_replays` repeat them.
    """

    def __init__(
        self,
        work: Callable[[BaseBatch], Tensor],
        examples: Sequence[BaseBatch],
        losses: Tensor,
        others: Sequence[Work] = (),
    ) -> None:
        self._losses = losses
        inputs = [_own_copy(example, losses.device) for example in examples]

        def fill_losses(batch: BaseBatch) -> None:
            losses.copy_(work(batch))

        replays = capture([*(functools.partial(fill_losses, batch) for batch in inputs), *others])
        self.other_replays = replays[len(inputs) :]
        self._graphs = {
            batch.shape_key: (batch.tensors(), replay)
            for batch, replay in zip(inputs, replays, strict=False)
        }

    def __len__(self) -> int:
        return len(self._graphs)

    def replay(self, batch: BaseBatch) -> Tensor | None:
        """Do the work and return the losses, or return None if no graph can hold this batch."""
        if batch.shape_key not in self._graphs:
            return None
        buffers, graph = self._graphs[batch.shape_key]
        pairs = [(buffers[name], values) for name, values in batch.tensors().items()]
        if any(values.size(-1) > buffer.size(-1) for buffer, values in pairs):
            return None
        for buffer, values in pairs:
            if buffer.shape != values.shape:  # A narrower last axis is padded with zeros.
                buffer = buffer.zero_()[..., : values.size(-1)]
            buffer.copy_(values, non_blocking=True)
        graph()
        return self._losses.clone()
