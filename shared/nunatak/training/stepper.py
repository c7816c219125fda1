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

from nunatak.batching.batch import Batch
from nunatak.errors import describe
from nunatak.optim.optimizers import OptimizerConfig, make_optimizer
from nunatak.precision import PrecisionConfig
from nunatak.ranks.group import Group
from nunatak.tasks.base import Task
from nunatak.training import cuda_graphs as graphs
from nunatak.training.compiled import CompiledLayers
from nunatak.training.config import SpeedConfig
from nunatak.training.speed import without_timeout

logger = logging.getLogger(__name__)

_ALIGNMENT = 64  # values; fused kernels read aligned tensors in wider steps


def seed_device(device: torch.device, *entropy: int) -> None:
    """Dropout then depends on the batch alone, and a checkpoint needs no generator's state."""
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
    def __init__(
        self,
        task: Task,
        config: OptimizerConfig,
        precision: PrecisionConfig,
        group: Group,
        speed: SpeedConfig | None = None,
    ) -> None:
        self._speed = speed or SpeedConfig()
        self.task = task.to(group.device).train()
        self.precision, self._config, self._group = precision, config, group
        precision.tune(group.device, few_shapes=True)
        self.optimizer = make_optimizer(task, config)
        self._parameters = [p for entry in self.optimizer.param_groups for p in entry["params"]]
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
        """Compile and capture, as far as asked, given the widest batch of each shape."""
        if not (self._speed.compile or self._speed.cuda_graphs):
            return
        started = time.monotonic()
        with without_timeout(self._group):
            batches = list(batches)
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
        device, task = self._group.device, self.task

        def network(*inputs: Tensor) -> dict[str, Tensor]:
            # Within the graph, or it would replay copies of the weights as they are now.
            with self.precision.autocast(device):
                return task.network(*inputs)

        recorder = graphs.recorder_for(device)
        examples = [task.network_inputs(batch) for batch in batches]
        reason = "the device is no GPU" if recorder is None else "this task has no part to capture"
        if recorder and examples[0]:
            try:
                graphed = graphs.GraphedNetwork(network, self._parameters, examples, recorder)
            except Exception as error:
                reason = describe(error)
            else:
                task.replayed_network = graphed
                logger.info("Captured graphs for %d batch shapes.", len(graphed))
                return
        logger.warning("Training without --cuda-graphs: %s.", reason)
        gc.collect()
        torch.cuda.empty_cache()

    def zero_gradients(self) -> None:
        if self._gradients is None:
            self.optimizer.zero_grad()
        else:
            self._gradients.zero_()

    def load_optimizer(self, state: dict[str, Any]) -> None:
        """Take the moments, and keep this run's settings."""
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({"state": state["state"], "param_groups": groups})

    def backward(
        self, batch: Batch, counts: Mapping[str, float], *, syncs: bool, alone: bool = False
    ) -> Tensor:
        """Add one batch's gradient and return its summed losses. `counts` is the whole step's."""
        module = self.task if alone or self._ddp is None else self._ddp
        with self._ddp.no_sync() if self._ddp and not syncs else nullcontext():
            with self.precision.autocast(self._group.device):
                losses = module(batch.to(self._group.device))
            weights = self.task.loss_weights
            # DDP takes the mean over ranks; the world size turns that back into the sum.
            ranks = self._group.world_size if self._ddp else 1
            scales = {k: ranks * w / max(counts[k], 1) for k, w in weights.items()}
            total = torch.stack([losses[name] * scale for name, scale in scales.items()]).sum()
            # A non-finite loss may have finite gradients. This spoils them, so all ranks see it.
            total.backward(1 + 0 * total.detach())
        if syncs and self._gradients is not None and torch.distributed.is_initialized():
            torch.distributed.all_reduce(self._gradients)
        return torch.stack([losses[name].detach() for name in weights])

    def step(
        self,
        batches: Sequence[Batch],
        seeds: Sequence[tuple[int, ...]],
        counts: Mapping[str, float],
        lr: float,
    ) -> Tensor:
        """This rank's summed losses, then the gradient norm. If that is not finite, no update."""
        losses = []
        for number, (batch, seed) in enumerate(zip(batches, seeds, strict=True), 1):
            seed_device(self._group.device, *seed)
            losses.append(self.backward(batch, counts, syncs=number == len(batches)))
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in self._parameters if p.grad is not None]
        )
        if self._config.grad_clip:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self._config.grad_clip, norm)
        self._update(lr, skip=~norm.isfinite())
        return torch.cat([torch.stack(losses).sum(dim=0), norm[None]])

    def _update(self, lr: float, skip: Tensor) -> None:
        for entry in self.optimizer.param_groups:
            entry["lr"] = lr
        # Fused optimisers read this on the device, as they do under a GradScaler.
        self.optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
        self.optimizer.step()
        self.zero_gradients()

    def warm_up(self, batch: Batch) -> None:
        """Allocate the optimiser's state and settle DDP's buckets, changing no weight.

        DDP rearranges its buckets after its first step, which changes how sums over ranks round.
        Without this, the first step after a resume would differ from an unbroken run's.
        """
        for _ in range(2 if self._ddp else 1):
            self.backward(batch, self.task.counts(batch), syncs=True)
            self._update(0.0, skip=torch.ones((), device=self._group.device))
