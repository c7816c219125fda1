"""The Zipformer's convolution module, for whole utterances and for chunks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.encoders.zipformer.context import ChunkLayout, Context
from nunatak.models.encoders.zipformer.parts import small_linear, swoosh_r
from nunatak.models.encoders.zipformer.past import Past
from nunatak.models.kernels.depthwise import depthwise_convolution


class Depthwise(nn.Conv1d):
    """A depthwise convolution on (rows, frames, channels) that is centred, or else causal."""

    bias: Tensor

    def __init__(self, channels: int, kernel: int, *, is_causal: bool = False) -> None:
        super().__init__(channels, channels, kernel, groups=channels)
        self.is_causal, self.left = is_causal, kernel - 1 if is_causal else kernel // 2
        self.kernels = {"depthwise": False}  # See `kernels.switch`.

    def forward(self, x: Tensor, past: Past | None = None) -> Tensor:
        if past is not None:
            x = past.extend(x, self.left)
        elif self.kernels["depthwise"]:
            return depthwise_convolution(x, self.weight[:, 0], self.bias, self.left)
        elif self.is_causal:
            x = F.pad(x, (0, 0, self.left, 0))
        # As a channels-last conv2d it needs no copy of its input, and has fast kernels.
        image, padding = x[:, None].permute(0, 3, 1, 2), (0, 0 if self.is_causal else self.left)
        y = F.conv2d(image, self.weight[:, :, None], self.bias, 1, padding, groups=self.groups)
        return y.permute(0, 2, 3, 1).flatten(1, 2)


class ChunkedDepthwise(nn.Module):
    """The sum of a causal convolution of half the width, and a full one that stays in its chunk.

    The second sees less near a chunk's edges, so a learned factor corrects it there.
    """

    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__()
        self.causal = Depthwise(channels, (kernel + 1) // 2, is_causal=True)
        self.within_chunk = Depthwise(channels, kernel)
        self.edge_scales = nn.Parameter(torch.zeros(2, channels, kernel))  # the start, and the end

    def forward(self, x: Tensor, chunks: ChunkLayout, past: Past | None) -> Tensor:
        if chunks.places is None:
            within_chunk = self.within_chunk(x)
        else:
            rows, _, channels = x.shape
            places = chunks.places[None, :, None].expand_as(x)
            spread = x.new_zeros(rows, chunks.spread_frames, channels).scatter(1, places, x)
            within_chunk = self.within_chunk(spread).gather(1, places)
        correction = chunks.edges @ self.edge_scales.transpose(1, 2).flatten(0, 1)
        return self.causal(x, past) + within_chunk * (1 + correction)


class ConvolutionModule(nn.Module):
    """A gated depthwise convolution along time, which padding cannot reach."""

    def __init__(self, dim: int, kernel: int, *, is_causal: bool) -> None:
        super().__init__()
        self.project_in = nn.Linear(dim, 2 * dim)
        self.depthwise = ChunkedDepthwise(dim, kernel) if is_causal else Depthwise(dim, kernel)
        self.project_out = small_linear(dim, dim, 0.05)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x, balancing = self.project_in(x), context.balancing
        if balancing.is_on:
            values, gate = x.chunk(2, dim=2)
            x = values * balancing.balance(gate, "convolution_gate").sigmoid()
        else:
            x = F.glu(x)
        chunks = () if context.chunks is None else (context.chunks, context.past)
        x = self.depthwise(x * context.is_real, *chunks)
        x = balancing.whiten(balancing.balance(x, "depthwise"), "depthwise")
        return self.project_out(swoosh_r(x))
