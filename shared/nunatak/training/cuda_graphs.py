"""One CUDA graph for each batch shape, which holds the forward pass, losses and backward pass.

The inputs, the losses and the gradients all lie in buffers outside the graphs' memory pool.
Nothing in the pool outlives a replay, so all shapes share it and may come in any order. No graph
holds a collective.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nunatak.batching.batch import Batch

Work = Callable[[], None]
Recorder = Callable[[Work], Work]  # It returns a function that repeats the work's kernels.


class CudaRecorder:
    """Captures work into CUDA graphs that share one memory pool."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, work: Work) -> Work:
        # Libraries keep a workspace for each stream, so the warm-up uses the capture's stream.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            work()  # This lets kernels be compiled and chosen.
            # A capture that fails can leave CUDA unusable. This finds the usual cause without one.
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events, which the global mode would take for an error.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder() if device.type == "cuda" else None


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
        self._graphs: dict[torch.Size, tuple[dict[str, Tensor], Work]] = {}
        # The longest go first, so that the pool's first blocks are large enough for all the rest.
        for example in reversed(examples):
            inputs: dict[str, Any] = {
                name: tensor.to(losses.device, copy=True)
                for name, tensor in example.tensors().items()
            }

            def fill_losses(batch: Batch = replace(example, **inputs)) -> None:  # noqa: B008
                losses.copy_(work(batch))

            self._graphs[example.features.shape] = inputs, recorder(fill_losses)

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
