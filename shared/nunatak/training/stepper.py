"""One optimiser step over all ranks, with nothing read back from the device."""

import gc
import inspect
import logging
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nunatak.data.batching.train_data import BaseBatch
from nunatak.errors import describe
from nunatak.models import kernels
from nunatak.reporting.media import Picture, Sound
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.group import Group
from nunatak.tasks.base import Evaluation, Task
from nunatak.training.loss_scale import LossScale
from nunatak.training.optim.batched import BatchedOptimizer
from nunatak.training.optim.updater import Updater
from nunatak.training.speed import cuda_graphs
from nunatak.training.speed.compiled import CompiledParts
from nunatak.training.speed.gradient_sum import GradientBuffer, seconds_of
from nunatak.training.speed.paths import COMPILE, GRAPHS, FastPaths, PathFailed

if TYPE_CHECKING:  # Importing FSDP would slow every run's start.
    from nunatak.training.sharding import Shards

logger = logging.getLogger(__name__)


def seed_device(device: torch.device, *entropy: int) -> None:
    """Seed dropout from the batch's position in the run, so a checkpoint needs no RNG state."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _data_parallel(task: Task) -> DistributedDataParallel:
    # A depthwise kernel's gradient differs from it only in the strides of its axes of size one.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    # Buffers are constants, so no step needs to broadcast them. Newer torch renames the argument.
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
        few_shapes: bool = True,
        shards: "Shards | None" = None,
    ) -> None:
        """With `shards`, the task is sharded already, and every batch needs all the ranks."""
        self.task, self.device = (task if shards else task.to(group.device)).train(), group.device
        self.shards = shards
        self.precision, self._paths = precision.for_training(group.device), paths
        self._grad_clip, self._group, self._few_shapes = grad_clip, group, few_shapes
        self.precision.tune(group.device, few_shapes=few_shapes)
        number_format = self.precision.format_on(group.device)
        self.loss_scale = LossScale(group.device) if number_format == "fp16" else None
        self.updater = Updater(optimizer)
        self._parameters = [p for p in self.updater.parameters if p.requires_grad]
        # Each loss's weight over its count lies on the device, where a graph can read it.
        self._scales = torch.zeros(len(task.loss_weights), device=group.device)
        self._graphs: cuda_graphs.BatchGraphs | None = None
        self._ddp = self._gradients = None
        self.wants_graphs = GRAPHS in paths.taken
        # If any rank uses graphs, all ranks all-reduce one flat buffer, so their collectives match.
        if any(group.gather(self.wants_graphs)) or (gradient_sum == "bf16" and not shards):
            self._gradients = GradientBuffer(self._parameters, sends_bf16=gradient_sum == "bf16")
        self._times_sum = gradient_sum == "auto" and number_format == "bf16"
        if group.world_size > 1 and not shards:
            with group.watch("sharing the first weights", meets_peers=True):
                if self._gradients is None:
                    self._ddp = _data_parallel(task)
                else:
                    for tensor in task.state_dict().values():
                        shared = tensor.contiguous()
                        torch.distributed.broadcast(shared, src=0)
                        tensor.copy_(shared)

    def speed_up(self, batches: Iterable[BaseBatch], batches_per_step: int = 1) -> None:
        """Enable the fast paths. `batches` has the widest batch of each shape."""
        started, taken, group = time.monotonic(), self._paths.taken, self._group
        with group.apart():
            batches = list(batches) if taken or self._gradients else []
            for name in kernels.offered(self.task):
                kernels.switch(self.task, name, is_on=name in taken)
            if COMPILE in taken:
                self._compile(batches)
            if self.wants_graphs:
                self._capture(batches)
        if self._gradients and self._times_sum and group.world_size > 1:
            compute_seconds = batches_per_step * self.seconds_for(batches[len(batches) // 2])
            self._gradients.choose_format(compute_seconds, group)
        self.zero_gradients()
        if taken:
            logger.info("Warming up took %.0f s.", time.monotonic() - started)

    def _compile(self, batches: Sequence[BaseBatch]) -> None:
        parts = CompiledParts(self.task, self._paths, self.device)
        try:
            for batch in batches:
                self.backward(batch, self.task.counts(batch), syncs=False, alone=True)
        except PathFailed:
            raise
        except Exception as error:  # The backward pass is compiled separately, and may fail.
            parts.give_up(describe(error))

    def _capture(self, batches: Sequence[BaseBatch]) -> None:
        optimizer = self.updater.optimizer
        # Ours launch up to 1,800 kernels a step. torch's fused optimisers launch under ten.
        ours = [optimizer] if isinstance(optimizer, BatchedOptimizer) else []
        updates, losses = [each.work_to_capture() for each in ours], torch.zeros_like(self._scales)
        try:
            self._graphs = cuda_graphs.BatchGraphs(self._add_gradients, batches, losses, updates)
        except PathFailed:
            raise
        except Exception as error:
            fault = describe(error)
        else:
            for each, replay in zip(ours, self._graphs.other_replays, strict=True):
                each.use_graph(replay)
            logger.info("Captured graphs for %d batch shapes.", len(self._graphs))
            return
        self.drop_graphs(fault)  # Out here, the exception no longer holds the capture's tensors.

    def drop_graphs(self, reason: str) -> None:
        """Free the graphs' memory and go on without them, unless the user has required them."""
        self._paths.drop(GRAPHS, reason)
        self._graphs, self.wants_graphs = None, False
        if isinstance(self.updater.optimizer, BatchedOptimizer):
            self.updater.optimizer.use_graph(None)
        gc.collect()
        torch.cuda.empty_cache()

    @contextmanager
    def varying_shapes(self) -> Iterator[None]:
        """Disable cuDNN autotuning, for batches whose shapes do not recur."""
        self.precision.tune(self.device, few_shapes=False)
        try:
            yield
        finally:
            self.precision.tune(self.device, few_shapes=self._few_shapes)

    @contextmanager
    def evaluating(self, shards: "Shards | None" = None) -> Iterator[None]:
        """Evaluation mode without gradients, for `evaluate`. `shards` are that task's."""
        self.task.eval()
        gathering = shards.evaluating() if shards else nullcontext()
        try:
            with torch.no_grad(), self.varying_shapes(), gathering:
                yield
        finally:
            self.task.train()

    def evaluate(self, batch: BaseBatch, task: Task | None = None) -> Evaluation:
        with self.precision.autocast(self.device):
            return (task or self.task).evaluate(batch.to(self.device))

    def preview(self, batch: BaseBatch, task: Task) -> dict[str, Picture | Sound]:
        """In fp32, unless the task is sharded: its layers are then gathered for autocast."""
        with self.precision.autocast(self.device) if self.shards else nullcontext():
            return task.preview(batch.to(self.device))

    def seconds_for(self, batch: BaseBatch) -> float:
        """Time this rank's forward and backward pass. The caller must zero the gradients."""
        counts = self.task.counts(batch)
        return seconds_of(
            lambda: self.backward(batch, counts, syncs=False, alone=True), self.device
        )

    def zero_gradients(self) -> None:
        if self.shards:
            self.shards.zero_gradients()
        elif self._gradients is None:
            self.task.zero_grad()
        else:
            self._gradients.values.zero_()

    def _losses(self, module: torch.nn.Module, batch: BaseBatch) -> tuple[Tensor, Tensor]:
        """Return the batch's summed losses, and the scalar to differentiate."""
        with self.precision.autocast(self.device):
            losses, ramps = module(batch), self.task.ramps()
        names = self.task.loss_weights
        ramped = [losses[name] * ramps[name] if name in ramps else losses[name] for name in names]
        total = (torch.stack(ramped) * self._scales).sum()
        # A non-finite loss may have finite gradients. This makes them NaN, so all ranks skip.
        total = total * ((self.loss_scale.value if self.loss_scale else 1) + 0 * total.detach())
        return torch.stack([losses[name].detach() for name in names]), total

    def _add_gradients(self, batch: BaseBatch) -> Tensor:
        """The body of a CUDA graph. It accumulates all gradients in a few fused kernels."""
        losses, total = self._losses(self.task, batch)
        found = torch.autograd.grad(total, self._parameters, allow_unused=True)
        totals, parts = [], []
        for parameter, part in zip(self._parameters, found, strict=True):
            assert parameter.grad is not None
            if part is not None and part.stride() == parameter.stride():
                totals.append(parameter.grad)
                parts.append(part)
            elif part is not None:  # In the list it would force `_foreach_add_` onto its slow path.
                parameter.grad.add_(part)
        torch._foreach_add_(totals, parts)
        return losses

    def backward(
        self, batch: BaseBatch, counts: Mapping[str, float], *, syncs: bool, alone: bool = False
    ) -> Tensor:
        """Add one batch's gradient, and return its summed losses.

        `counts` is that of the whole step. `syncs` all-reduces the gradients afterwards.
        `alone` is for a batch that the other ranks do not match with one of theirs.
        """
        # DDP and FSDP take the mean over ranks, and the world size turns that back into the sum.
        ranks = self._group.world_size if self._ddp or self.shards else 1
        for scale, (name, weight) in zip(self._scales, self.task.loss_weights.items(), strict=True):
            scale.fill_(ranks * weight / max(counts[name], 1))
        losses = self._graphs.replay(batch) if self._graphs else None
        if losses is None:
            module = self.task if alone or self._ddp is None else self._ddp
            if self.shards:
                module = self.shards.module
                module.set_requires_all_reduce(syncs or alone)  # across nodes
            with self._ddp.no_sync() if self._ddp and not syncs else nullcontext():
                losses, total = self._losses(module, batch.to(self.device))
                total.backward()
        if syncs and self._gradients is not None and torch.distributed.is_initialized():
            self._gradients.sum_over_ranks()
        if syncs and self.shards:
            self.shards.finish_backward()
        return losses

    def step(
        self,
        batches: Sequence[BaseBatch],
        seeds: Sequence[tuple[int, ...]],
        counts: Mapping[str, float],
        rate_factor: float,
    ) -> Tensor:
        """Return this rank's summed losses and then the gradient's norm, on the device.

        If the norm is not finite, the weights and the optimiser's state stay as they were.
        """
        losses = []
        for number, (batch, seed) in enumerate(zip(batches, seeds, strict=True), 1):
            seed_device(self.device, *seed)
            losses.append(self.backward(batch, counts, syncs=number == len(batches)))
        summed, norm = torch.stack(losses).sum(dim=0), self._unscale_and_clip()
        self._update(rate_factor, skip=~norm.isfinite())
        if self.loss_scale:
            norm = self.loss_scale.update(norm, summed)
        return torch.cat([summed, norm[None]])

    def _unscale_and_clip(self) -> Tensor:
        """Return the gradient's norm before clipping."""
        if self._gradients is None:
            gradients = [p.grad for p in self._parameters if p.grad is not None]
        else:  # One tensor spares the host a loop over hundreds.
            gradients = [self._gradients.values]
        if self.loss_scale:
            torch._foreach_mul_(gradients, 1 / self.loss_scale.value)
        shards = self.shards
        norm = shards.gradient_norm() if shards else torch.nn.utils.get_total_norm(gradients)
        if self._grad_clip:
            torch._foreach_mul_(gradients, (self._grad_clip / (norm + 1e-6)).clamp(max=1))
        return norm

    def _update(self, rate_factor: float, skip: Tensor) -> None:
        self.updater.update(rate_factor, skip)
        self.zero_gradients()

    def warm_up(self, batch: BaseBatch) -> None:
        """Allocate the optimiser's state and settle DDP's buckets, changing no weight.

        DDP rearranges its buckets after its first step, which changes how sums over ranks round.
        Without this, the first step after a resume would differ from an unbroken run's.
        """
        for _ in range(2 if self._ddp else 1):
            self.backward(batch, self.task.counts(batch), syncs=True)
            self.skip_step()

    def skip_step(self) -> None:
        """Run a skipped optimiser step, which allocates its state and changes no weight."""
        self._update(0.0, skip=torch.ones((), dtype=torch.bool, device=self.device))
