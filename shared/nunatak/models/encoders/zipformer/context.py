"""A stack's attention masks: padding, and in a causal model the chunks.

A chunk's size is a tensor, and no shape depends on its value. So training can draw a size for each
batch inside one CUDA graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nunatak.models.balancers import OFF, Balancing
from nunatak.models.encoders.zipformer.config import UNLIMITED
from nunatak.models.encoders.zipformer.past import Past
from nunatak.models.layers import length_mask

_LONGER_THAN_ANY_INPUT = 2**30
_HIDDEN = -3e4  # Finite even in fp16, or a fully masked padding frame would be NaN.


def as_frames(limit: int) -> int:
    """A chunk size or a left context as a number that can be compared with others."""
    return _LONGER_THAN_ANY_INPUT if limit == UNLIMITED else limit


class Chunking(NamedTuple):
    """How one batch is cut into chunks, in frames of 20 ms."""

    size: Tensor
    left_chunks: Tensor  # Left context, in chunks.
    smallest_size: int  # The smallest `size` that could be drawn.
    past: Past | None = None  # Only in streaming.


def _draw(limits: tuple[int, ...], device: torch.device) -> Tensor:
    # A graph cannot hold a copy from the host, so the choices are filled in on the device.
    choices = torch.stack([torch.full((), as_frames(n), device=device) for n in limits])
    if len(limits) == 1:
        return choices[0]
    return choices.gather(0, torch.randint(len(limits), (1,), device=device))[0]


def draw_chunking(
    sizes: tuple[int, ...], left_contexts: tuple[int, ...], device: torch.device
) -> Chunking:
    """Choose a size and a left context, which is rounded down to whole chunks but at least one."""
    size = _draw(sizes, device)
    return Chunking(
        size=size,
        left_chunks=(_draw(left_contexts, device) // size).clamp(min=1),
        smallest_size=min(map(as_frames, sizes)),
    )


class ChunkLayout(NamedTuple):
    """Where a stack's frames lie in their chunks, for a convolution that stays inside each."""

    # Each frame's place in a longer sequence, in which half a kernel of zeros separates chunks.
    places: Tensor | None  # (frames,), or None if a live step has only one chunk
    spread_frames: int  # The length of that sequence.
    # One-hot: a frame's place among its chunk's first `kernel` frames, and then among the last.
    edges: Tensor  # (rows, frames, 2 * kernel)


class Context(NamedTuple):
    """What all layers of a stack share for one batch."""

    is_real: Tensor  # (rows, frames, 1), false on padding
    attention_bias: Tensor  # (rows, 1, frames or 1, keys), very low where attention may not look
    distances: Tensor  # (frames + keys, pos_dim), from `encode_distances`
    chunks: ChunkLayout | None  # Only in a causal model.
    past: Past | None = None
    past_frames: int = 0  # In streaming, the cached frames that the keys begin with.
    balancing: Balancing = OFF

    def with_past(self, x: Tensor) -> Tensor:
        """Turn (rows, frames, width) into (rows, keys, width)."""
        return x if self.past is None else self.past.extend(x, self.past_frames)


def past_frames(chunking: Chunking | None, factor: int) -> int:
    """How many frames of earlier steps a stack attends to, if it is downsampled by `factor`."""
    return chunking.past.left_frames // factor if chunking and chunking.past else 0


def stack_context(
    lengths: Tensor,
    frames: int,
    distances: Tensor,
    chunking: Chunking | None,
    *,
    factor: int,
    kernel: int,
    balancing: Balancing,
) -> Context:
    """`lengths` and `frames` count the frames of the stack, which is downsampled by `factor`."""
    is_real = length_mask(lengths, frames)
    is_seen, layout = is_real[:, None, None, :], None
    past, earlier = chunking.past if chunking else None, past_frames(chunking, factor)
    if chunking is not None:
        time, size = torch.arange(frames, device=lengths.device), chunking.size // factor
        chunk = key_chunk = time // size
        if past is not None:
            held = past.held // factor
            keys = torch.arange(earlier + frames, device=lengths.device)
            is_seen = (keys >= earlier - held[:, None]) & (keys < earlier + lengths[:, None])
            is_seen, key_chunk = is_seen[:, None, None, :], keys // size - earlier // size
            lengths = lengths + held
        chunks_back = chunk[:, None] - key_chunk
        is_seen = is_seen & (chunks_back >= 0) & (chunks_back <= chunking.left_chunks)

        # An utterance that is shorter than a chunk is a chunk of its own length.
        own_size = torch.minimum(lengths, size)[:, None]
        from_start = (time % own_size)[:, :, None]
        among_last = from_start - own_size[:, :, None] + kernel
        taps, gap = torch.arange(kernel, device=lengths.device), kernel // 2
        smallest = chunking.smallest_size // factor
        layout = ChunkLayout(
            places=None if past is not None and frames == smallest else time + chunk * gap,
            spread_frames=frames + (frames - 1) // smallest * gap,
            edges=torch.cat([from_start == taps, among_last == taps], dim=2).float(),
        )
    is_real = is_real[:, :, None]
    return Context(
        is_real=is_real,
        attention_bias=torch.where(is_seen, 0.0, _HIDDEN),
        distances=distances,
        chunks=layout,
        past=past,
        past_frames=earlier,
        balancing=balancing.over(is_real),
    )
