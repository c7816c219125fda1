"""One optimiser step over all ranks, with nothing read back from the device."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nunatak.data.batch import Batch
from nunatak.ranks.group import Group
from nunatak.tasks.precision import PrecisionConfig
from nunatak.tasks.task import Task
from nunatak.training.optimizer import OptimizerConfig, make_optimizer


def seed_device(device: torch.device, *entropy: int) -> None:
    """Dropout then depends on the batch alone, and a checkpoint needs no generator's state."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class Stepper:
    def __init__(
        self, task: Task, config: OptimizerConfig, precision: PrecisionConfig, group: Group
    ) -> None:
        self.task = task.to(group.device).train()
        self.precision, self._config, self._group = precision, config, group
        precision.tune(group.device, few_shapes=True)
        self.optimizer = make_optimizer(task, config)
        self._parameters = [p for entry in self.optimizer.param_groups for p in entry["params"]]
        self._ddp = None
        if group.world_size > 1:
            with group.watch("sharing the first weights", meets_peers=True):
                self._ddp = DistributedDataParallel(task, broadcast_buffers=False)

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
            scales = {k: self._group.world_size * w / max(counts[k], 1) for k, w in weights.items()}
            total = torch.stack([losses[name] * scale for name, scale in scales.items()]).sum()
            # A non-finite loss may have finite gradients. This spoils them, so all ranks see it.
            total.backward(1 + 0 * total.detach())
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
        self.optimizer.zero_grad()

    def warm_up(self, batch: Batch) -> None:
        """Allocate the optimiser's state and settle DDP's buckets, changing no weight.

        DDP rearranges its buckets after its first step, which changes how sums over ranks round.
        Without this, the first step after a resume would differ from an unbroken run's.
        """
        for _ in range(2 if self._ddp else 1):
            self.backward(batch, self.task.counts(batch), syncs=True)
            self._update(0.0, skip=torch.ones((), device=self._group.device))
