"""A task's network, replayed from a forward and a backward CUDA graph for each batch shape.

The CTC loss runs between the two, since it reads its lengths on the host. Inputs, outputs and
gradients all lie in buffers outside the graphs' memory pool. Nothing in the pool outlives a pair of
replays, so all shapes share it and may come in any order. No graph holds a collective.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

Work = Callable[[], None]
Network = Callable[..., dict[str, Tensor]]


class Recorder(Protocol):
    def session(self) -> AbstractContextManager[None]:
        """Around all calls of `record`, and the runs that warm up for them."""

    def record(self, forward: Work, backward: Work) -> tuple[Work, Work]:
        """Functions that repeat the kernels of the two, on the same memory."""


class CudaRecorder:
    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    @contextmanager
    def session(self) -> Iterator[None]:
        # Libraries keep a workspace for each stream, so warm-up and capture use the same one.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()

    def record(self, forward: Work, backward: Work) -> tuple[Work, Work]:
        # A capture that fails can leave CUDA unusable. This finds the usual cause without one.
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            forward()
            backward()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        return self._capture(forward), self._capture(backward)

    def _capture(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events, which the global mode would take for an error.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder() if device.type == "cuda" else None


@dataclass
class _Pair:
    """One shape's buffers and graphs."""

    inputs: Sequence[Tensor]
    outputs: dict[str, Tensor]
    output_gradients: Sequence[Tensor]
    forward: Work
    backward: Work

    def holds(self, inputs: Sequence[Tensor]) -> bool:
        pairs = zip(inputs, self.inputs, strict=True)
        return all(a <= b for x, room in pairs for a, b in zip(x.shape, room.shape, strict=True))


def _fill(buffer: Tensor, values: Tensor) -> None:
    if buffer.shape != values.shape:
        buffer = buffer.zero_()[tuple(map(slice, values.shape))]
    buffer.copy_(values, non_blocking=True)


class _Replay(torch.autograd.Function):
    """Its backward pass adds to the parameters' gradients itself, and hands none to autograd."""

    @staticmethod
    def forward(context: Any, pair: _Pair, _needs_gradient: Tensor) -> tuple[Tensor, ...]:
        context.pair = pair
        pair.forward()
        return tuple(output.detach() for output in pair.outputs.values())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        for buffer, gradient in zip(context.pair.output_gradients, gradients, strict=True):
            buffer.copy_(gradient)
        context.pair.backward()
        return None, None


def _shared_buffers(groups: Sequence[Sequence[Tensor]], device: torch.device) -> list[list[Tensor]]:
    """A buffer for each tensor. Those at the same place in their groups share their memory."""
    rooms = [
        torch.zeros(max(like.numel() for like in place), dtype=place[0].dtype, device=device)
        for place in zip(*groups, strict=True)
    ]
    return [
        [room[: like.numel()].view(like.shape) for room, like in zip(rooms, group, strict=True)]
        for group in groups
    ]


class GraphedNetwork:
    """Stands in for `network`. Each call must be followed by its backward pass, before the next.

    `examples` holds the inputs for each shape, which the first of them names. The others may come
    smaller later, and are then padded with zeros. The parameters' gradients must exist, and stay
    where they are.
    """

    def __init__(
        self,
        network: Network,
        parameters: Sequence[Tensor],
        examples: Sequence[Sequence[Tensor]],
        recorder: Recorder,
    ) -> None:
        self._network, self._parameters = network, parameters
        self._needs_gradient = torch.zeros((), device=parameters[0].device, requires_grad=True)
        self._pairs: dict[torch.Size, _Pair] = {}
        device = parameters[0].device
        inputs = _shared_buffers(examples, device)
        with recorder.session():
            results = [self._warm_up(*pair) for pair in zip(inputs, examples, strict=True)]
        likes = [list(result.values()) for result in results]
        outputs, gradients = _shared_buffers(likes, device), _shared_buffers(likes, device)
        with recorder.session():
            for number, example in enumerate(examples):
                for buffer, values in zip(inputs[number], example, strict=True):
                    _fill(buffer, values)
                named = dict(zip(results[number], outputs[number], strict=True))
                buffers = (inputs[number], named, gradients[number])
                graphs = recorder.record(*self._passes(*buffers))
                self._pairs[example[0].shape] = _Pair(*buffers, *graphs)

    def __len__(self) -> int:
        return len(self._pairs)

    def _warm_up(self, inputs: Sequence[Tensor], example: Sequence[Tensor]) -> dict[str, Tensor]:
        """Let kernels be compiled and chosen. Returns the outputs' shapes and types."""
        for buffer, values in zip(inputs, example, strict=True):
            _fill(buffer, values)
        results = self._network(*inputs)
        self._add_gradients([*results.values()], [*map(torch.zeros_like, results.values())])
        return {name: torch.empty_like(x, device="meta") for name, x in results.items()}

    def _add_gradients(self, results: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        found = torch.autograd.grad(results, self._parameters, gradients, allow_unused=True)
        totals, parts = [], []
        for parameter, part in zip(self._parameters, found, strict=True):
            assert parameter.grad is not None
            if part is not None and part.stride() == parameter.stride():
                totals.append(parameter.grad)
                parts.append(part)
            elif part is not None:  # in the list it would cost every tensor a kernel of its own
                parameter.grad.add_(part)
        torch._foreach_add_(totals, parts)

    def _passes(
        self, inputs: Sequence[Tensor], outputs: dict[str, Tensor], gradients: Sequence[Tensor]
    ) -> tuple[Work, Work]:
        results: list[Tensor] = []

        def forward() -> None:
            results[:] = self._network(*inputs).values()
            for buffer, result in zip(outputs.values(), results, strict=True):
                buffer.copy_(result.detach())

        def backward() -> None:
            self._add_gradients(results, gradients)
            results.clear()  # gives the pool back to the next shape

        return forward, backward

    def __call__(self, *inputs: Tensor) -> dict[str, Tensor]:
        pair = self._pairs.get(inputs[0].shape)
        if pair is None or not pair.holds(inputs):
            return self._network(*inputs)
        for buffer, values in zip(pair.inputs, inputs, strict=True):
            _fill(buffer, values)
        return dict(zip(pair.outputs, _Replay.apply(pair, self._needs_gradient), strict=True))
