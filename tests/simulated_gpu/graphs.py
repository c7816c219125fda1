"""A CUDA graph, as a tape of operators that is replayed on the same memory.

As on a GPU, a replay runs none of the program's Python, and a capture changes no tensor.
"""

from contextlib import contextmanager

import torch

from simulated_gpu.device import GPU, map_tensors, storage_of, tensors_in


def _on_storage(tensor, storage):
    alias = torch.empty(0, dtype=tensor.dtype)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _for_tape(tensor):
    """An alias with no autograd history, whose shape no later in-place view can change."""
    storage = storage_of(tensor)
    return _on_storage(tensor, getattr(storage, "kept_by_tape", storage))


class Graph:
    def __init__(self):
        self.pool, self._tape, self._overwritten = None, [], {}

    def keep_values(self, tensor):
        """Note what a tensor from outside the graph holds, before the capture writes to it."""
        storage = storage_of(tensor)
        if not hasattr(storage, "kept_by_tape") and id(storage) not in self._overwritten:
            self._overwritten[id(storage)] = storage, storage.clone()

    def lend(self, tensor):
        """Give the program a second storage on the same bytes, so that it can free its block."""
        storage = storage_of(tensor)
        lent = storage[0 : storage.nbytes()]
        lent.kept_by_tape = storage
        return _on_storage(tensor, lent)

    def record(self, operator, args, kwargs, new_results):
        """`new_results` maps a result's position to its tensor, unless that aliases an input."""
        # The CPU's LSTM kernel returns the workspace for its backward pass only in grad mode.
        aliases = map_tensors(_for_tape, (args, kwargs, new_results))
        self._tape.append((operator, *aliases, torch.is_grad_enabled()))

    def forget_result(self, tensor):
        """Take back the last operator if it made `tensor`, since a graph holds no host work."""
        kept = getattr(storage_of(tensor), "kept_by_tape", None)
        while self._tape and any(storage_of(t) is kept for t in self._tape[-1][3].values()):
            self._tape.pop()

    def replay(self):
        with GPU.unwatched(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, new_results, grad_mode in self._tape:
                with torch.set_grad_enabled(grad_mode):
                    results = tensors_in([operator(*args, **kwargs)])
                for position, tensor in new_results.items():
                    tensor.copy_(results[position])


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    graph.pool, GPU.capture = pool or GPU.memory.new_pool(), graph
    random_state = torch.get_rng_state()
    try:
        yield
    finally:
        GPU.capture = None
        with GPU.unwatched():
            torch.set_rng_state(random_state)
            while graph._overwritten:
                storage, values = graph._overwritten.popitem()[1]
                storage.copy_(values)
