"""Comparing fast paths with the plain step, in losses, gradients and speed."""

import copy
import gc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nunatak.data.batching.loader import copy_aside
from nunatak.data.batching.train_data import BaseBatch
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.group import Group
from nunatak.tasks.base import Task
from nunatak.training.loss_scale import FIRST_SCALE, LEAST_SCALE
from nunatak.training.speed.gradient_sum import seconds_of
from nunatak.training.speed.paths import OVERLAP, FastPaths, option_of
from nunatak.training.speed.randomness import Randomness
from nunatak.training.stepper import Stepper, seed_device

# Tolerance against the fp32 result, as a multiple of the plain step's rounding error.
NOISE_FACTOR = 4
# Extra tolerance, as a fraction of the loss or of the gradient's norm.
RELATIVE_TOLERANCE = 0.01
# Absolute tolerance for near-zero gradients, as fractions of the total gradient's rounding error
# and of its norm.
TOTAL_NOISE_FRACTION, TOTAL_NORM_FRACTION = 0.1, 1e-4
# Smaller tensors are pooled, since their rounding error is too noisy an estimate.
MIN_NUMEL = 64
_TIMED_BATCHES_ON_GPU = 5  # back to back, so that a copy can overlap the previous batch


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The result for one fast path, enabled on top of those that passed before it."""

    fault: str = ""  # empty if the path runs and agrees with the plain step
    # An error or a crash may be the machine's fault, so it is not cached.
    is_transient: bool = False
    speed: float = 0.0  # throughput in `BaseBatch.size` per second, without the optimiser
    gain: float = 1.0  # speed-up over the same step without this path


@dataclass(frozen=True, kw_only=True)
class _Outcome:
    """One batch's losses and gradients on the host, keyed by their names in messages."""

    losses: dict[str, Tensor]
    gradients: dict[str, Tensor]

    def is_finite(self) -> bool:
        return all(t.isfinite().all() for t in (*self.losses.values(), *self.gradients.values()))


def _distance(values: dict[str, Tensor], others: dict[str, Tensor]) -> dict[str, float]:
    return {name: float((values[name] - others[name]).norm()) for name in values}


def _disagreement(fast: _Outcome, plain: _Outcome, exact: _Outcome) -> str:
    """Name the loss or gradient of `fast` whose error exceeds rounding, or return ""."""
    total_noise = torch.tensor([*_distance(plain.gradients, exact.gradients).values()]).norm()
    total_norm = torch.nn.utils.get_total_norm(list(exact.gradients.values()))
    floor = float(TOTAL_NOISE_FRACTION * total_noise + TOTAL_NORM_FRACTION * total_norm)
    for got, usual, wanted, slack in (
        (fast.losses, plain.losses, exact.losses, 0.0),
        (fast.gradients, plain.gradients, exact.gradients, floor),
    ):
        noise = _distance(usual, wanted)
        for name, error in _distance(got, wanted).items():
            size = float(wanted[name].norm())
            if not got[name].isfinite().all():
                return f"{name} is not finite"
            if error > NOISE_FACTOR * noise[name] + RELATIVE_TOLERANCE * size + slack:
                return f"{name} differs from the plain step's by {error / max(size, 1e-30):.1%}"
    return ""


class Trial:
    """Tries fast paths on copies of `task`, with one real `batch` that lies on the host."""

    def __init__(
        self,
        task: Task,
        batch: BaseBatch,
        group: Group,
        *,
        precision: PrecisionConfig,
        compile_cache: Path | None,
    ) -> None:
        self._task, self._group = task, group
        self._batch = batch.pin_memory() if group.device.type == "cuda" else batch
        self._precision, self._compile_cache = precision, compile_cache
        self._speeds: dict[tuple[str, ...], float] = {}
        self._loss_scale = FIRST_SCALE  # fp16 only
        self._no_randomness = Randomness(group.device, is_on=False)
        self._exact = self._run((), PrecisionConfig(precision="fp32"))[0]
        self._plain, stepper = self._run((), precision)
        while stepper.loss_scale and not self._plain.is_finite() and self._loss_scale > LEAST_SCALE:
            self._loss_scale /= 8
            self._plain = self._outcome(stepper, ())
        if not self._plain.is_finite():
            raise ArithmeticError("the plain step's loss or gradient is not finite")
        self._loss_scale /= 2  # headroom for a path that rounds differently

    def judge(self, paths: tuple[str, ...]) -> Verdict:
        """Judge the last of `paths`, with the others on. With no path, time the plain step."""
        # Their verdict was cached, or came from a dead child.
        if paths and paths[:-1] not in self._speeds:
            self._speeds[paths[:-1]] = self._speed(self._run(paths[:-1])[1], paths[:-1])
        outcome, stepper = self._run(paths)
        if fault := _disagreement(outcome, self._plain, self._exact):
            return Verdict(fault=fault, is_transient=not paths)
        speed = self._speeds[paths] = self._speed(stepper, paths)
        return Verdict(speed=speed, gain=speed / self._speeds[paths[:-1]])

    def _run(
        self, paths: Sequence[str], precision: PrecisionConfig | None = None
    ) -> tuple[_Outcome, Stepper]:
        with self._no_randomness:
            stepper = self._start(copy.deepcopy(self._task), paths, precision or self._precision)
        return self._outcome(stepper, paths), stepper

    def _start(self, task: Task, paths: Sequence[str], precision: PrecisionConfig) -> Stepper:
        gc.collect()  # frees the previous stepper's CUDA graphs
        torch.compiler.reset()
        stepper = Stepper(
            task,
            torch.optim.SGD([p for p in task.parameters() if p.requires_grad]),  # It never steps.
            self._group,
            precision=precision,
            grad_clip=0,
            paths=FastPaths(
                taken=tuple(paths),
                required={path: option_of(path) for path in paths},
                compile_cache=self._compile_cache,
            ),
        )
        # A graph is captured on other values, so that it disagrees if it does not read its inputs.
        stepper.speed_up([self._batch.decoy()])
        # Reset the running statistics, since the plain step never sees the decoy.
        for buffer, original in zip(task.buffers(), self._task.buffers(), strict=True):
            buffer.copy_(original)
        return stepper

    def _backward(self, stepper: Stepper, stream: torch.cuda.Stream | None) -> Tensor:
        batch = copy_aside(self._batch, stream) if stream else self._batch
        return stepper.backward(batch, stepper.task.counts(self._batch), syncs=False)

    def _outcome(self, stepper: Stepper, paths: Sequence[str]) -> _Outcome:
        task, scale = stepper.task, self._loss_scale if stepper.loss_scale else 1.0
        if stepper.loss_scale:
            stepper.loss_scale.value.fill_(scale)
        stepper.zero_gradients()
        seed_device(self._group.device, 0)  # for random ops that `Randomness` does not cover
        with self._no_randomness:
            losses = self._backward(stepper, torch.cuda.Stream() if OVERLAP in paths else None)
        gradients, small = {}, []
        for name, parameter in task.named_parameters():
            if not parameter.requires_grad:
                continue
            values = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if values.numel() < MIN_NUMEL:
                small.append(values.flatten().cpu() / scale)
            else:
                gradients[f"the gradient of {name}"] = values.cpu() / scale
        if small:
            gradients["the gradient of the smallest parameters"] = torch.cat(small)
        names = [f"the {name} loss" for name in task.loss_weights]
        return _Outcome(losses=dict(zip(names, losses.cpu(), strict=True)), gradients=gradients)

    def _speed(self, stepper: Stepper, paths: Sequence[str]) -> float:
        device = self._group.device
        stream = torch.cuda.Stream() if OVERLAP in paths else None
        count = _TIMED_BATCHES_ON_GPU if device.type == "cuda" else 1

        def work() -> None:
            for _ in range(count):
                self._backward(stepper, stream)
                stepper.zero_gradients()

        return count * self._batch.size / seconds_of(work, device)
