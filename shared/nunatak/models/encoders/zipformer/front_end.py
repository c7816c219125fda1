"""The Zipformer's convolutional front end, which halves the frame rate to 50 a second."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.errors import UserError
from nunatak.models.balancers import OFF, Balancing
from nunatak.models.base import Lengths
from nunatak.models.encoders.zipformer.parts import BiasNorm, small_linear, swoosh_l, swoosh_r
from nunatak.models.encoders.zipformer.past import Past
from nunatak.models.encoders.zipformer.regularizers import Rates, drop_channels, kept_rows
from nunatak.models.layers import length_mask

REACH = 9  # The three convolutions have no padding in time, so one output needs this many frames.
_CONVNEXT_REACH = 3  # Context on each side, in subsampled frames.
LOOKAHEAD = REACH - 2 + 2 * _CONVNEXT_REACH  # Feature frames needed after a chunk.
_FEWEST_BINS = 7
_FIRST_CHANNELS = 8
# Normalised features are small, and SwooshR has a slope of 0.2 near zero. With torch's usual
# weights, the speech would fade in each convolution, until the output was nearly all bias.
_INITIAL_GAIN = 3.0
_FIRST_GRADIENT_SCALE = 0.2  # icefall scales the first convolution's gradient, its largest.


def subsampled_lengths(lengths: Lengths) -> Lengths:
    """icefall cannot take fewer than `REACH` frames. Here they are padded, and give one."""
    return (lengths - (REACH - 2)) // 2 * (lengths >= REACH) + (lengths < REACH)


class ConvNeXt(nn.Module):
    """A residual block of a wide depthwise convolution and two pointwise ones."""

    # Most of the front end's work. Inductor fails on the whole front end's symbolic sizes.
    is_compiled = is_front_end = True

    def __init__(self, channels: int) -> None:
        super().__init__()
        size = 2 * _CONVNEXT_REACH + 1
        self.depthwise = nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels)
        self.project_in = nn.Linear(channels, 3 * channels)
        self.project_out = small_linear(3 * channels, channels, 0.01)

    def forward(self, x: Tensor, rates: Rates | None, balancing: Balancing) -> Tensor:
        """`x` is (rows, frames, bins, channels), and its padding must be zero."""
        mixed = self.depthwise(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        change = self.project_out(swoosh_l(balancing.balance(self.project_in(mixed), "hidden")))
        if rates is None:
            return x + change
        x = torch.addcmul(x, change, kept_rows(change, rates.skip_convnext))
        return balancing.whiten(balancing.balance(x, "convnext_output"), "convnext_output")

    def step(self, x: Tensor, past: Past) -> Tensor:
        """The streaming `forward`. The last frames of `x` are only its lookahead."""
        image = past.extend(x, _CONVNEXT_REACH, _CONVNEXT_REACH).permute(0, 3, 1, 2)
        layer, padding = self.depthwise, (0, _CONVNEXT_REACH)
        mixed = F.conv2d(image, layer.weight, layer.bias, 1, padding, groups=layer.groups)
        change = self.project_out(swoosh_l(self.project_in(mixed.permute(0, 2, 3, 1))))
        return x[:, :-_CONVNEXT_REACH] + change


class FrontEnd(nn.Module):
    """Three convolutions and a ConvNeXt block over time and frequency, and a projection."""

    def __init__(self, bins: int, channels: int, dim: int) -> None:
        super().__init__()
        if bins < _FEWEST_BINS:
            raise UserError(f"a Zipformer needs {_FEWEST_BINS} or more mel bins, and got {bins}.")
        middle = max(channels // 4, _FIRST_CHANNELS)
        self.first = nn.Conv2d(1, _FIRST_CHANNELS, 3, padding=(0, 1))
        self.second = nn.Conv2d(_FIRST_CHANNELS, middle, 3, stride=2)
        self.third = nn.Conv2d(middle, channels, 3, stride=(1, 2))
        with torch.no_grad():
            for convolution in (self.first, self.second, self.third):
                convolution.weight.mul_(_INITIAL_GAIN)
        self.convnext = ConvNeXt(channels)
        self.project = nn.Linear((bins - 3) // 4 * channels, dim)
        self.norm = BiasNorm(dim)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _convolve(self, x: Tensor, lengths: Tensor, balancing: Balancing) -> Tensor:
        """`x` is (rows, channels, frames, bins)."""
        for convolution in (self.first, self.second, self.third):
            x, place = convolution(x), "later_subsampling"
            if balancing.is_on:
                if convolution is self.first:
                    x, place = x.detach().lerp(x, _FIRST_GRADIENT_SCALE), "first_subsampling"
                lengths = (lengths - convolution.kernel_size[0]) // convolution.stride[0] + 1
                real = balancing.over(length_mask(lengths, x.size(2))[:, :, None])
                x = real.balance(x.permute(0, 2, 3, 1), place).permute(0, 3, 1, 2)
            x = swoosh_r(x)
        return x

    def forward(
        self,
        features: Tensor,
        lengths: Tensor,
        rates: Rates | None,
        past: Past | None = None,
        balancing: Balancing = OFF,
    ) -> Tensor:
        """Map (rows, frames, bins) to (rows, subsampled frames, dim)."""
        frames = features.size(1)
        x = torch.where(length_mask(lengths, frames)[:, :, None], features, 0)
        # Arithmetic, not a branch, so that an ONNX export holds for every length.
        x = F.pad(x, (0, 0, 0, (REACH - frames) * (frames < REACH)))
        x = self._convolve(x[..., None].permute(0, 3, 1, 2), lengths, balancing)
        is_real = length_mask(subsampled_lengths(lengths), x.size(2))[:, :, None]
        x, balancing = x.permute(0, 2, 3, 1) * is_real[..., None], balancing.over(is_real)
        x = self.convnext(x, rates, balancing) if past is None else self.convnext.step(x, past)
        x = self.norm(balancing.whiten(self.project(x.flatten(2)), "front_end_output"))
        return x if rates is None else drop_channels(x, rates.dropout)
