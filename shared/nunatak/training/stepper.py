"""One optimiser step over all ranks, with nothing read back from the device."""

import gc
import inspect
import logging
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nunatak import kernels
from nunatak.batching.batch import Batch
from nunatak.errors import describe
from nunatak.optim.updater import Updater
from nunatak.precision import PrecisionConfig
from nunatak.ranks.group import Group
from nunatak.tasks.base import Task
from nunatak.training.speed import cuda_graphs
from nunatak.training.speed.compiled import CompiledParts
from nunatak.training.speed.gradient_sum import GradientBuffer, seconds_of
from nunatak.training.speed.paths import COMPILE, GRAPHS, FastPaths, PathFailed

logger = logging.getLogger(__name__)


def seed_device(device: torch.device, *entropy: int) -> None:
    """Seed dropout from the batch's place in the run, so a checkpoint needs no random state."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _data_parallel(task: Task) -> DistributedDataParallel:
    # A depthwise kernel's gradient differs from it only in the strides of its axes of size one.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    # Buffers are constants, so no step needs to send them. Newer torch renames the switch.
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    switch: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    return DistributedDataParallel(task, **switch)


class Stepper:
    """Takes optimiser steps: it sums a task's gradients over batches and ranks, and updates."""

    def __init__(
        self,
        task: Task,
        optimizer: torch.optim.Optimizer,
        group: Group,
        *,
        precision: PrecisionConfig,
        grad_clip: float,
        paths: FastPaths,
        gradient_sum: str = "auto",
    ) -> None:
        self.task = task.to(group.device).train()
        self.precision, self._paths = precision, paths
        self._grad_clip, self._group = grad_clip, group
        precision.tune(group.device, few_shapes=True)
        self.updater = Updater(optimizer)
        self._parameters = [p for p in self.updater.parameters if p.requires_grad]
        # Each loss's weight over its count lies on the device, where a graph can read it.
        self._scales = torch.zeros(len(task.loss_weights), device=group.device)
        self._graphs: cuda_graphs.BatchGraphs | None = None
        self._ddp = self._gradients = None
        # If one rank has graphs, all sum one buffer, so that their collectives stay the same.
        if any(group.gather(GRAPHS in paths.taken)) or gradient_sum == "bf16":
            self._gradients = GradientBuffer(self._parameters, sends_bf16=gradient_sum == "bf16")
        self._times_sum = gradient_sum == "auto" and precision.uses_bf16(group.device)
        if group.world_size > 1:
            with group.watch("sharing the first weights", meets_peers=True):
                if self._gradients is None:
                    self._ddp = _data_parallel(task)
                else:
                    for tensor in task.state_dict().values():
                        shared = tensor.contiguous()
                        torch.distributed.broadcast(shared, src=0)
                        tensor.copy_(shared)

    def speed_up(self, batches: Iterable[Batch], batches_per_step: int = 1) -> None:
        """Switch the fast paths on. `batches` has the widest batch of each shape."""
        started, taken, group = time.monotonic(), self._paths.taken, self._group
        with group.apart():
            batches = list(batches) if taken or self._gradients else []
            for name in kernels.offered(self.task):
                kernels.switch(self.task, name, is_on=name in taken)
            if COMPILE in taken:
                self._compile(batches)
            if GRAPHS in taken:
                self._capture(batches)
        if self._gradients and self._times_sum and group.world_size > 1:
            compute_seconds = batches_per_step * self.seconds_for(batches[len(batches) // 2])
            self._gradients.choose_format(compute_seconds, group)
        self.zero_gradients()
        if taken:
            logger.info("Warming up took %.0f s.", time.monotonic() - started)

    def _compile(self, batches: Sequence[Batch]) -> None:
        parts = CompiledParts(self.task, self._paths)
        try:
            for batch in batches:
                self.backward(batch, self.task.counts(batch), syncs=False, alone=True)
        except PathFailed:
            raise
        except Exception as error:  # The backward pass is compiled apart, and may fail apart.
            parts.give_up(describe(error))
        if len(parts):
            logger.info("Compiled %d modules.", len(parts))

    def _capture(self, batches: Sequence[Batch]) -> None:
        recorder = cuda_graphs.recorder_for(self._group.device)
        assert recorder is not None
        losses = torch.zeros_like(self._scales)
        try:
            self._graphs = cuda_graphs.BatchGraphs(self._add_gradients, batches, losses, recorder)
        except PathFailed:
            raise
        except Exception as error:
            self._paths.drop(GRAPHS, describe(error))
        if self._graphs:
            logger.info("Captured graphs for %d batch shapes.", len(self._graphs))
        else:
            gc.collect()
            torch.cuda.empty_cache()

    def seconds_for(self, batch: Batch) -> float:
        """Time this rank's forward and backward pass. The caller must zero the gradients."""
        counts = self.task.counts(batch)
        return seconds_of(
            lambda: self.backward(batch, counts, syncs=False, alone=True), self._group.device
        )

    def zero_gradients(self) -> None:
        if self._gradients is None:
            self.task.zero_grad()
        else:
            self._gradients.values.zero_()

    def _losses(self, module: torch.nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the batch's summed losses, and the one number whose gradient is wanted."""
        with self.precision.autocast(self._group.device):
            losses, ramps = module(batch), self.task.ramps()
        names = self.task.loss_weights
        ramped = [losses[name] * ramps[name] if name in ramps else losses[name] for name in names]
        total = (torch.stack(ramped) * self._scales).sum()
        # A non-finite loss may have finite gradients. This spoils them, so that all ranks see it.
        total = total * (1 + 0 * total.detach())
        return torch.stack([losses[name].detach() for name in names]), total

    def _add_gradients(self, batch: Batch) -> Tensor:
        """This is what a graph holds. It adds up gradients in a few kernels, not one for each."""
        losses, total = self._losses(self.task, batch)
        found = torch.autograd.grad(total, self._parameters, allow_unused=True)
        totals, parts = [], []
        for parameter, part in zip(self._parameters, found, strict=True):
            assert parameter.grad is not None
            if part is not None and part.stride() == parameter.stride():
                totals.append(parameter.grad)
                parts.append(part)
            elif part is not None:  # In the list it would cost every tensor a kernel of its own.
                parameter.grad.add_(part)
        torch._foreach_add_(totals, parts)
        return losses

    def backward(
        self, batch: Batch, counts: Mapping[str, float], *, syncs: bool, alone: bool = False
    ) -> Tensor:
        """Add one batch's gradient, and return its summed losses.

        `counts` is that of the whole step. `syncs` sums the gradients over the ranks afterwards.
        `alone` is for a batch that the other ranks do not match with one of theirs.
        """
        # DDP takes the mean over ranks, and the world size turns that back into the sum.
        ranks = self._group.world_size if self._ddp else 1
        for scale, (name, weight) in zip(self._scales, self.task.loss_weights.items(), strict=True):
            scale.fill_(ranks * weight / max(counts[name], 1))
        losses = self._graphs.replay(batch) if self._graphs else None
        if losses is None:
            module = self.task if alone or self._ddp is None else self._ddp
            with self._ddp.no_sync() if self._ddp and not syncs else nullcontext():
                losses, total = self._losses(module, batch.to(self._group.device))
                total.backward()
        if syncs and self._gradients is not None and torch.distributed.is_initialized():
            self._gradients.sum_over_ranks()
        return losses

    def step(
        self,
        batches: Sequence[Batch],
        seeds: Sequence[tuple[int, ...]],
        counts: Mapping[str, float],
        rate_factor: float,
    ) -> Tensor:
        """Return this rank's summed losses and then the gradient's norm, on the device.

        If the norm is not finite, the weights and the optimiser's state stay as they were.
        """
        losses = []
        for number, (batch, seed) in enumerate(zip(batches, seeds, strict=True), 1):
            seed_device(self._group.device, *seed)
            losses.append(self.backward(batch, counts, syncs=number == len(batches)))
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in self._parameters if p.grad is not None]
        )
        if self._grad_clip:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self._grad_clip, norm)
        self._update(rate_factor, skip=~norm.isfinite())
        return torch.cat([torch.stack(losses).sum(dim=0), norm[None]])

    def _update(self, rate_factor: float, skip: Tensor) -> None:
        self.updater.update(rate_factor, skip)
        self.zero_gradients()

    def warm_up(self, batch: Batch) -> None:
        """Allocate the optimiser's state and settle DDP's buckets, changing no weight.

        DDP rearranges its buckets after its first step, which changes how sums over ranks round.
        Without this, the first step after a resume would differ from an unbroken run's.
        """
        for _ in range(2 if self._ddp else 1):
            self.backward(batch, self.task.counts(batch), syncs=True)
            self._update(0.0, skip=torch.ones((), dtype=torch.bool, device=self._group.device))
