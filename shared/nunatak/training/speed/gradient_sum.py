"""The gradient all-reduce for steps that bypass DDP.

A CUDA graph fills all gradients at once, unseen by DDP's hooks. So they share one flat buffer,
which is all-reduced after a step's last batch. That overlaps no compute, so its cost matters.
"""

import logging
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as distributed
from torch import Tensor

from nunatak.runtime.ranks.group import Group

logger = logging.getLogger(__name__)

MOST_SHARE = 0.1  # An all-reduce that takes a larger fraction of a step is done in bf16.
_ALIGNMENT = 64  # in elements; fused kernels are faster on aligned tensors


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """The shortest time that `work` takes, including the kernels that it leaves on a GPU."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


class GradientBuffer:
    """Holds the gradients of all the parameters, at addresses that never change."""

    def __init__(self, parameters: Sequence[Tensor], *, sends_bf16: bool) -> None:
        sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
        self.values, self.sends_bf16 = parameters[0].new_zeros(sum(sizes)), sends_bf16
        for parameter, room in zip(parameters, self.values.split(sizes), strict=True):
            parameter.grad = room.as_strided(parameter.shape, parameter.stride())

    def sum_over_ranks(self) -> None:
        sent = self.values.bfloat16() if self.sends_bf16 else self.values
        distributed.all_reduce(sent)
        if self.sends_bf16:
            self.values.copy_(sent)

    def choose_format(self, compute_seconds: float, group: Group) -> None:
        """Time the all-reduce, and switch it to bf16 if it is slow relative to the compute.

        Every rank calls this, and all reach the same answer.
        """
        group.barrier()
        with group.watch("timing the sum of the gradients", meets_peers=True):
            own_seconds = seconds_of(self.sum_over_ranks, group.device)
        summing, computing = group.sum([own_seconds, compute_seconds])
        share = summing / (summing + computing)
        self.sends_bf16 = share > MOST_SHARE
        outcome = "are sent in bf16" if self.sends_bf16 else "stay in fp32"
        logger.info(f"Summing fp32 gradients takes {share:.0%} of a step, so they {outcome}.")
        if share / (2 - share) > MOST_SHARE:
            logger.info("A larger batch size or --accum-grad would lower that share further.")
