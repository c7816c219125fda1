"""Dynamic loss scaling for fp16, whose small gradients would otherwise underflow to zero."""

import math
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

FIRST_SCALE, LEAST_SCALE, MOST_SCALE = 2.0**12, 1.0, 2.0**24
GROWTH_INTERVAL = 500  # steps without overflow after which the scale doubles
OVERFLOW = -math.inf  # reported as the gradient norm of a step that only overflowed


class LossScale:
    """The loss scale. It lives on the device, so adjusting it needs no sync."""

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), FIRST_SCALE, device=device)
        self._good_steps = torch.zeros((), device=device)

    def update(self, norm: Tensor, losses: Tensor) -> Tensor:
        """Adjust the scale after a step. Return `norm`, or `OVERFLOW` if the scale was too high.

        A non-finite loss on any rank is no overflow: bad data must not drive the scale down.
        """
        bad_losses = (~losses.isfinite()).sum()
        if distributed.is_initialized():
            distributed.all_reduce(bad_losses)
        overflows = ~norm.isfinite() & (bad_losses == 0) & (self.value > LEAST_SCALE)
        grows = self._good_steps.add_(norm.isfinite()) >= GROWTH_INTERVAL
        self.value.mul_(2.0 ** (grows.float() - overflows.float())).clamp_(max=MOST_SCALE)
        self._good_steps.masked_fill_(grows | overflows, 0)
        return norm.masked_fill(overflows, OVERFLOW)

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value.copy_(state["value"])
        self._good_steps.copy_(state["good_steps"])
