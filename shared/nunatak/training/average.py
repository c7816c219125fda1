"""A running average of the weights, which is often a better model than the last step's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nunatak.runtime.checkpoints.average import averaged_weights


def _own_part(tensor: Any) -> Tensor:
    """This rank's rows of a sharded tensor, or else all of it."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class RunningAverage:
    """The mean of a model's weights over the steps since `restart`, kept on their device.

    The loop restarts it after each epoch file. So the files' averages cover the run without gap or
    overlap, and decoding can join them into the mean over any range of epochs.
    """

    def __init__(self, model: nn.Module) -> None:
        self._weights = {
            name: _own_part(tensor.detach())
            for name, tensor in model.state_dict(keep_vars=True).items()
            if tensor.requires_grad
            or (tensor.is_floating_point() and not isinstance(tensor, nn.Parameter))
        }
        self._means = {name: tensor.clone() for name, tensor in self._weights.items()}
        self.count = 0  # samples in the mean

    def add(self) -> None:
        """Add the model's current weights to the mean."""
        self.count += 1
        means, weights = [*self._means.values()], [*self._weights.values()]
        if self.count == 1:  # A copy keeps nothing of the last mean, not even its rounding.
            torch._foreach_copy_(means, weights)
        else:
            torch._foreach_lerp_(means, weights, 1 / self.count)

    def restart(self) -> None:
        self.count = 0

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swap the mean into the model temporarily. It is in place, so CUDA graphs stay valid."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        # Tied weights have several names, and must be swapped only once.
        pairs = {w.data_ptr(): (w, self._means[name]) for name, w in self._weights.items()}
        for weights, mean in pairs.values():
            before = weights.clone()
            weights.copy_(mean)
            mean.copy_(before)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "weights": self._means}

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Resume from a checkpoint's average, or start a new one if it has none."""
        saved = averaged_weights(checkpoint)
        self.count = checkpoint["average"]["count"] if "average" in checkpoint else 0
        for name, mean in self._means.items():
            mean.copy_(_own_part(saved[name]))
