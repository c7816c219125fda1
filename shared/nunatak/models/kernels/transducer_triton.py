# mypy: allow-untyped-defs
"""The RNN-T recursion in Triton. `transducer.plain_sum_paths` is its reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nunatak.models.kernels.ctc_triton import LOG_ZERO, SMALLEST_BLOCK, log_add


@triton.jit(do_not_specialize=["frames", "width"])
def walk_diagonals(by_blank, by_token, sums, frames, width, BLOCK: tl.constexpr):
    """Fill one row's table. The three pointers lead to contiguous (rows, frames, width) tensors."""
    u = tl.arange(0, BLOCK)
    previous = tl.maximum(u - 1, 0)
    node = (tl.program_id(0).to(tl.int64) * frames - u) * width + u
    # A column keeps its 0 until the diagonal reaches its first frame.
    total = tl.zeros([BLOCK], tl.float64)
    diagonal = 0
    while diagonal < frames + width - 1:
        is_inside = (u <= diagonal) & (diagonal - u < frames) & (u < width)
        blank = tl.load(by_blank + node, is_inside, 0)
        token = tl.load(by_token + node, is_inside & (u > 0), LOG_ZERO)
        total = log_add(total + blank, tl.gather(total, previous, 0) + token)
        tl.store(sums + node, total, is_inside)
        node += width
        diagonal += 1


def sum_paths(by_blank: Tensor, by_token: Tensor) -> Tensor:
    rows, frames, width = by_blank.shape
    sums = torch.empty_like(by_blank, dtype=torch.float64)
    block = max(triton.next_power_of_2(width), SMALLEST_BLOCK)
    walk_diagonals[(rows,)](by_blank, by_token, sums, frames, width, block)
    return sums
