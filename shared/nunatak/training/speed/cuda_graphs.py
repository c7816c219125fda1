"""One CUDA graph for each batch shape, which holds the forward pass, losses and backward pass.

The inputs, the losses and the gradients all lie in buffers outside the graphs' memory pool.
Nothing in the pool outlives a replay, so all shapes share it and may come in any order. No graph
holds a collective.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nunatak.batching.batch import Batch

Work = Callable[[], None]
# For each piece of work, a recorder returns a function that repeats that work's kernels.
Recorder = Callable[[Sequence[Work]], list[Work]]


def record_cuda_graphs(works: Sequence[Work]) -> list[Work]:
    """Capture each piece of work into a CUDA graph. All the graphs share one memory pool."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    # All warm-ups come before the first capture, or their memory would add to that of the pool.
    # Libraries keep a workspace for each stream, so the warm-ups use the captures' stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for work in works:
            work()  # This lets kernels be compiled and chosen.
            # A capture that fails can leave CUDA unusable. This finds the usual cause without one.
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
    graphs = [torch.cuda.CUDAGraph() for _ in works]
    for graph, work in zip(graphs, works, strict=True):
        # NCCL's watchdog thread queries events, which the global mode would take for an error.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
    return [graph.replay for graph in graphs]


def recorder_for(device: torch.device) -> Recorder | None:
    return record_cuda_graphs if device.type == "cuda" else None


def _own_copy(batch: Batch, device: torch.device) -> Batch:
    """A copy with every tensor on the device, even the lengths, from which a graph can read."""
    copies: dict[str, Any] = {name: t.to(device, copy=True) for name, t in batch.tensors().items()}
    return replace(batch, **copies)


class BatchGraphs:
    """Replays `work`, which adds a batch's gradients to the parameters' and returns its losses.

    `examples` has a batch of each shape, with the widest tokens that the shape can meet. The
    parameters' gradients must exist, and stay where they are.
    """

    def __init__(
        self,
        work: Callable[[Batch], Tensor],
        examples: Sequence[Batch],
        losses: Tensor,
        recorder: Recorder,
    ) -> None:
        self._losses = losses
        # The longest go first, so that the pool's first blocks are large enough for all the rest.
        inputs = [_own_copy(example, losses.device) for example in reversed(examples)]

        def fill_losses(batch: Batch) -> None:
            losses.copy_(work(batch))

        replays = recorder([functools.partial(fill_losses, batch) for batch in inputs])
        self._graphs = {
            batch.features.shape: (batch.tensors(), replay)
            for batch, replay in zip(inputs, replays, strict=True)
        }

    def __len__(self) -> int:
        return len(self._graphs)

    def replay(self, batch: Batch) -> Tensor | None:
        """Do the work and return the losses, or return None if no graph can hold this batch."""
        if batch.features.shape not in self._graphs:
            return None
        buffers, graph = self._graphs[batch.features.shape]
        pairs = [(buffers[name], values) for name, values in batch.tensors().items()]
        if any(values.size(-1) > buffer.size(-1) for buffer, values in pairs):
            return None
        for buffer, values in pairs:
            if buffer.shape != values.shape:  # Narrower tokens are padded with zeros.
                buffer = buffer.zero_()[..., : values.size(-1)]
            buffer.copy_(values, non_blocking=True)
        graph()
        return self._losses.clone()
