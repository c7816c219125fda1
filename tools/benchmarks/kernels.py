#!/usr/bin/env python3
"""Time our CTC loss and depthwise convolution against torch's, forward and backward together.

Both sides take the same random bf16 input, and take turns. On a GPU the figures are the summed
durations of the kernels, as the profiler sees them, so they leave out the cost of launching, as a
CUDA graph does. Without a GPU they are the CPU time of the plain versions.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from nunatak.models.kernels.ctc import ctc_losses
from nunatak.models.kernels.depthwise import depthwise_convolution

FRAMES_PER_SECOND = 25  # after subsampling


@dataclass(frozen=True)
class Comparison:
    """Two functions that compute the same tensor from the same leaves."""

    name: str
    ours: Callable[[], Tensor]
    theirs: Callable[[], Tensor]
    leaves: Sequence[Tensor]


def ctc_comparison(rows: int, frames: int, width: int, vocabulary: int) -> Comparison:
    logits = torch.randn(rows, frames, vocabulary, dtype=torch.bfloat16, requires_grad=True)
    tokens = torch.randint(1, vocabulary, (rows, width))
    lengths = torch.randint(frames * 9 // 10, frames + 1, (rows,))
    token_lengths = torch.randint(width // 2, width + 1, (rows,))
    on_host = lengths.cpu(), token_lengths.cpu()

    def theirs() -> Tensor:
        log_probs = logits.log_softmax(dim=2, dtype=torch.float32).transpose(0, 1)
        return F.ctc_loss(log_probs, tokens, on_host[0], on_host[1], reduction="none")

    return Comparison(
        name=f"CTC, {rows} x {frames} frames, {vocabulary} tokens",
        ours=lambda: ctc_losses(logits, tokens, lengths, token_lengths),
        theirs=theirs,
        leaves=[logits],
    )


def depthwise_comparison(rows: int, frames: int, channels: int, kernel: int) -> Comparison:
    x = torch.randn(rows, frames, channels, dtype=torch.bfloat16, requires_grad=True)
    layer = torch.nn.Conv2d(
        channels, channels, (1, kernel), padding=(0, kernel // 2), groups=channels
    )
    weight, bias = layer.parameters()

    def theirs() -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return layer(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(1)

    return Comparison(
        name=f"depthwise, {rows} x {frames} x {channels}, {kernel} taps",
        ours=lambda: depthwise_convolution(x, weight.flatten(1), bias, kernel // 2),
        theirs=theirs,
        leaves=[x, weight, bias],
    )


def milliseconds(work: Callable[[], object], on_gpu: bool) -> float:
    if not on_gpu:
        start = time.process_time()
        work()
        return 1000 * (time.process_time() - start)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profiler.key_averages()) / 1000


def compare(comparison: Comparison, repeats: int) -> None:
    """Print both median times, their ratio, and the largest relative difference of a result."""
    output_gradient = torch.randn_like(comparison.ours())

    def step(function: Callable[[], Tensor]) -> list[Tensor]:
        output = function()
        return [output.detach(), *torch.autograd.grad(output, comparison.leaves, output_gradient)]

    # These first steps also compile the kernels, and let cuDNN choose its own.
    pairs = zip(step(comparison.ours), step(comparison.theirs), strict=True)
    differences = [(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]
    our_times, their_times = [], []
    for _ in range(repeats):
        our_times.append(milliseconds(lambda: step(comparison.ours), output_gradient.is_cuda))
        their_times.append(milliseconds(lambda: step(comparison.theirs), output_gradient.is_cuda))
    ours, theirs = statistics.median(our_times), statistics.median(their_times)
    print(
        f"{comparison.name:42}{ours:10.3f}{theirs:10.3f}{theirs / ours:10.2f}"
        f"{torch.stack(differences).max().item():12.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--max-duration",
        type=int,
        nargs="+",
        default=[200, 1000],
        help="batch size, in seconds of audio",
    )
    parser.add_argument(
        "--repeats", type=int, default=9, help="number of timings per implementation"
    )
    args = parser.parse_args()
    if min(args.repeats, *args.max_duration) < 1:
        parser.error("--max-duration and --repeats must be at least 1.")

    on_gpu = torch.cuda.is_available()
    torch.set_default_device("cuda" if on_gpu else "cpu")
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}")
    print(f"{'':42}{'ours, ms':>10}{'torch, ms':>10}{'speed-up':>10}{'difference':>12}")
    for seconds in args.max_duration:
        # The first sizes are like AISHELL's, and the second like LibriSpeech's.
        for frames, width, vocabulary, kernel in [(112, 32, 4300, 31), (400, 96, 500, 15)]:
            rows = max(1, seconds * FRAMES_PER_SECOND // frames)
            compare(ctc_comparison(rows, frames, width, vocabulary), args.repeats)
            compare(depthwise_comparison(rows, frames, 512, kernel), args.repeats)


if __name__ == "__main__":
    main()
