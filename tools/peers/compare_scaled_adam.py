#!/usr/bin/env python3
"""Compare ScaledAdam and Eden with those of an icefall checkout, on the same gradients.

tools/peers/compare_scaled_adam.py --icefall ~/icefall

Both train a copy of a small Conformer's weights towards a noisy target. Some steps have a huge
gradient, so that the clipping is compared too. The checkout's optim.py is imported and run.
"""

import argparse
import copy
import logging
import runpy
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import nunatak

TOLERANCE = 1e-4  # Relative to each tensor's norm. Rounding in fp32 stays well below it.
STEPS_PER_EPOCH, SPIKE_PERIOD = 15, 13
EDEN = nunatak.ScheduleConfig(schedule="eden", warmup_steps=20, warmup_start=0.1, lr_batches=30)


def make_weights() -> list[Tensor]:
    """A Conformer's tensors, with scalars and with a tensor above the limit on sizes."""
    torch.manual_seed(0)
    encoder = nunatak.Conformer(nunatak.ConformerConfig(num_encoder_layers=4), 80)
    extra = [torch.tensor(9.99), torch.tensor([0.5]), torch.randn(7, 5) * 4]
    return [*encoder.parameters(), *map(nn.Parameter, extra)]


def set_gradients(weights: Sequence[Tensor], step: int) -> None:
    """The gradient depends on the weights, so a difference between the optimisers would grow."""
    generator = torch.Generator().manual_seed(step)
    for weight in weights:
        target = 0.1 + torch.randn(weight.shape, generator=generator)
        gradient = 0.5 * weight.detach() - (target if weight.ndim else 20)
        weight.grad = gradient * (100 if step % SPIKE_PERIOD == 0 else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--icefall", type=Path, required=True, help="A checkout of icefall.")
    parser.add_argument("--steps", type=int, default=50, help="The number of steps.")
    flags = parser.parse_args()
    source = flags.icefall / "egs/librispeech/ASR/zipformer/optim.py"
    if not source.is_file():
        sys.exit(f"error: {source} is missing. Give --icefall the root of a checkout.")
    icefall = runpy.run_path(str(source))
    logging.disable(logging.WARNING)  # icefall logs each step that it clips.

    ours = make_weights()
    theirs, initial = copy.deepcopy(ours), copy.deepcopy(ours)
    our_optimizer, our_eden = nunatak.ScaledAdam(ours, lr=0.045), nunatak.Schedule(EDEN)
    their_optimizer = icefall["ScaledAdam"](theirs, lr=0.045, clipping_scale=2.0)
    their_eden = icefall["Eden"](
        their_optimizer, EDEN.lr_batches, EDEN.lr_epochs, EDEN.warmup_steps, EDEN.warmup_start
    )
    seconds = {"nunatak": 0.0, "icefall": 0.0}
    for step in range(1, flags.steps + 1):
        epoch = 1 + (step - 1) // STEPS_PER_EPOCH
        progress = nunatak.Progress(step, step / STEPS_PER_EPOCH, step / flags.steps, epoch)
        our_optimizer.param_groups[0]["lr"] = 0.045 * our_eden.factor(progress)
        their_eden.step_epoch(epoch - 1)
        their_eden.step_batch(step)
        sides = (("nunatak", our_optimizer, ours), ("icefall", their_optimizer, theirs))
        for name, optimizer, weights in sides:
            set_gradients(weights, step)
            started = time.process_time()
            optimizer.step()
            seconds[name] += time.process_time() - started

    def differences(weights: Sequence[Tensor]) -> Tensor:
        pairs = zip(weights, theirs, strict=True)
        return torch.stack([(one - other).norm() / other.norm() for one, other in pairs]).detach()

    worst = differences(ours).max()
    print(f"In {flags.steps} steps the median tensor moved by {differences(initial).median():.2f}.")
    print(
        f"The two optimisers differ by at most {worst:.1e}. Both are relative to a tensor's norm."
    )
    print("CPU seconds: " + ", ".join(f"{name} {time:.2f}" for name, time in seconds.items()))
    sys.exit(0 if worst < TOLERANCE else "error: that is more than rounding explains.")


if __name__ == "__main__":
    main()
