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
from nunatak.training import cuda_graphs
from nunatak.training.compiled import CompiledLayers
from nunatak.training.config import SpeedConfig

logger = logging.getLogger(__name__)

_ALIGNMENT = 64  # values; fused kernels read aligned tensors in wider steps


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


def _gradients_in_one_buffer(parameters: Sequence[Tensor]) -> Tensor:
    sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
    buffer = parameters[0].new_zeros(sum(sizes))
    for parameter, room in zip(parameters, buffer.split(sizes), strict=True):
        parameter.grad = room.as_strided(parameter.shape, parameter.stride())
    return buffer


class Stepper:
    """Takes optimiser steps: it sums a task's gradients over batches and ranks, and updates."""

    def __init__(
        self,
        task: Task,
        optimizer: torch.optim.Optimizer,
        group: Group,
        *,
        precision: PrecisionConfig,
        speed: SpeedConfig,
        grad_clip: float,
    ) -> None:
        self.task = task.to(group.device).train()
        self.precision, self._speed = precision, speed
        self._grad_clip, self._group = grad_clip, group
        precision.tune(group.device, few_shapes=True)
        self.updater = Updater(optimizer)
        self._parameters = [p for p in self.updater.parameters if p.requires_grad]
        # Each loss's weight over its count lies on the device, where a graph can read it.
        self._scales = torch.zeros(len(task.loss_weights), device=group.device)
        self._graphs: cuda_graphs.BatchGraphs | None = None
        self._ddp = self._gradients = None
        # A graph fills all gradients at once, unseen by DDP's hooks. One sum after the step's last
        # batch takes their place, also on a rank that has no graphs, so all keep one order.
        if self._speed.cuda_graphs:
            self._gradients = _gradients_in_one_buffer(self._parameters)
        if group.world_size > 1:
            with group.watch("sharing the first weights", meets_peers=True):
                if self._gradients is None:
                    self._ddp = _data_parallel(task)
                else:
                    for tensor in task.state_dict().values():
                        shared = tensor.contiguous()
                        torch.distributed.broadcast(shared, src=0)
                        tensor.copy_(shared)

    def speed_up(self, batches: Iterable[Batch]) -> None:
        """Compile and capture as far as the flags ask, given the widest batch of each shape."""
        if not (self._speed.compile or self._speed.cuda_graphs):
            return
        started = time.monotonic()
        with self._group.apart():
            batches = list(batches)
            kernels.switch(self.task, "ctc", is_on=self._speed.cuda_graphs)
            if self._speed.compile:
                self._compile(batches)
            if self._speed.cuda_graphs:
                self._capture(batches)
            self.zero_gradients()
        logger.info("Warming up took %.0f s.", time.monotonic() - started)

    def _compile(self, batches: Sequence[Batch]) -> None:
        layers = CompiledLayers(self.task, self._speed.compile_cache)
        try:
            for batch in batches:
                self.backward(batch, self.task.counts(batch), syncs=False, alone=True)
        except Exception as error:  # the backward pass is compiled apart, and may fail apart
            layers.give_up(describe(error))
        if len(layers):
            logger.info("Compiled %d layers.", len(layers))

    def _capture(self, batches: Sequence[Batch]) -> None:
        reason = "the device is no GPU"
        if recorder := cuda_graphs.recorder_for(self._group.device):
            losses = torch.zeros_like(self._scales)
            try:
                self._graphs = cuda_graphs.BatchGraphs(
                    self._add_gradients, batches, losses, recorder
                )
            except Exception as error:
                reason = describe(error)
            else:
                logger.info("Captured graphs for %d batch shapes.", len(self._graphs))
                return
        logger.warning("Training without --cuda-graphs: %s.", reason)
        gc.collect()
        torch.cuda.empty_cache()

    def zero_gradients(self) -> None:
        if self._gradients is None:
            self.task.zero_grad()
        else:
            self._gradients.zero_()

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
            torch.distributed.all_reduce(self._gradients)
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
