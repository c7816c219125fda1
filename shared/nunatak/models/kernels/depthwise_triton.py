# mypy: allow-untyped-defs
"""The depthwise convolution in Triton.

A program takes a tile of frames and channels of one row. Channels are next to each other in
memory, so every load is of whole cache lines, whatever its shift in time. Each tap loads the tile
again, shifted by one frame, and all but the first of those loads should hit the cache.

The numbers of channels and taps are constants, since a model has few of them. `frames` and `left`
are not, so one compilation serves every batch, and both the forward and the backward pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_FRAMES = tl.constexpr(64)
TILE_CHANNELS = tl.constexpr(64)  # In bf16 that is one cache line of 128 bytes.


@triton.jit
def _load_frames(row_start, t, c, frames, CHANNELS: tl.constexpr):
    """Frames t and channels c of one row, as float32, with zeros outside the row."""
    inside = (t >= 0) & (t < frames) & (c < CHANNELS)
    return tl.load(row_start + t.to(tl.int64) * CHANNELS + c, inside, 0).to(tl.float32)


@triton.jit(do_not_specialize=["frames", "left"])
def convolve(x, taps, bias, y, frames, left, CHANNELS: tl.constexpr, KERNEL: tl.constexpr):
    """x, y: (rows, frames, CHANNELS). taps: (KERNEL, CHANNELS), the transposed weight."""
    tiles = tl.cdiv(frames, TILE_FRAMES)
    row_offset = (tl.program_id(0) // tiles).to(tl.int64) * frames * CHANNELS
    t = tl.program_id(0) % tiles * TILE_FRAMES + tl.arange(0, TILE_FRAMES)[:, None]
    c = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    total = tl.zeros([TILE_FRAMES, TILE_CHANNELS], tl.float32)
    total += tl.load(bias + c, c < CHANNELS, 0).to(tl.float32)
    for k in range(KERNEL):
        tap = tl.load(taps + k * CHANNELS + c, c < CHANNELS, 0).to(tl.float32)
        total += tap * _load_frames(x + row_offset, t + k - left, c, frames, CHANNELS)
    tl.store(y + row_offset + t.to(tl.int64) * CHANNELS + c, total, (t < frames) & (c < CHANNELS))


@triton.jit(do_not_specialize=["frames", "left"])
def sum_tile_gradients(
    x,
    y_gradient,
    parts,
    frames,
    left,
    CHANNELS: tl.constexpr,
    KERNEL: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Sum one tile's share of the parameters' gradients into a part of its own.

    Adding the parts afterwards, instead of with atomics here, gives the same bits every time.
    The bias counts as one more tap, whose input is always 1.

    parts: (rows * tiles, KERNEL + 1, CHANNELS). BLOCK: a power of two above KERNEL.
    """
    tiles = tl.cdiv(frames, TILE_FRAMES)
    row_offset = (tl.program_id(0) // tiles).to(tl.int64) * frames * CHANNELS
    k = tl.arange(0, BLOCK)[:, None]
    c = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    total = tl.zeros([BLOCK, TILE_CHANNELS], tl.float32)
    t = tl.program_id(0) % tiles * TILE_FRAMES
    end = tl.minimum(t + TILE_FRAMES, frames)
    while t < end:
        inputs = _load_frames(x + row_offset, t + k - left, c, frames, CHANNELS)
        # Every tap loads the frame's gradient for itself, so threads exchange nothing.
        at_t = tl.zeros_like(k) + t
        gradient = _load_frames(y_gradient + row_offset, at_t, c, frames, CHANNELS)
        total += tl.where(k == KERNEL, 1, inputs) * gradient
        t += 1
    parts += tl.program_id(0).to(tl.int64) * (KERNEL + 1) * CHANNELS
    tl.store(parts + k * CHANNELS + c, total, (k <= KERNEL) & (c < CHANNELS))


def _grid(x: Tensor) -> tuple[int, int]:
    """Rows and frames share the first axis, because CUDA limits the others to 65,535 programs."""
    rows, frames, channels = x.shape
    return rows * triton.cdiv(frames, TILE_FRAMES.value), triton.cdiv(channels, TILE_CHANNELS.value)


def forward(x: Tensor, weight: Tensor, bias: Tensor, left: int) -> Tensor:
    channels, kernel = weight.shape
    y = torch.empty_like(x)
    convolve[_grid(x)](
        x, weight.T.contiguous(), bias, y, x.size(1), left, CHANNELS=channels, KERNEL=kernel
    )
    return y


def gradients(x: Tensor, y_gradient: Tensor, kernel: int, left: int) -> Tensor:
    _, frames, channels = x.shape
    grid = _grid(x)
    parts = x.new_empty((grid[0], kernel + 1, channels), dtype=torch.float32)
    block = triton.next_power_of_2(kernel + 1)
    sum_tile_gradients[grid](
        x, y_gradient, parts, frames, left, CHANNELS=channels, KERNEL=kernel, BLOCK=block
    )
    return parts.sum(dim=0)
