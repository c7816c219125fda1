"""A depthwise convolution over time that reads and writes (rows, frames, channels) as it is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def depthwise_convolution(x: Tensor, weight: Tensor, bias: Tensor, left: int) -> Tensor:
    """y[r, t, c] = bias[c] + the sum over k of weight[c, k] * x[r, t + k - left, c].

    x: (rows, frames, channels), taken as zero outside its frames. y has its shape and dtype.
    weight: (channels, kernel). bias: (channels,).
    left: frames of left context. `kernel // 2` is centred, and `kernel - 1` is causal.

    The sum is in float32. Autocast does not apply, so float32 weights are not rounded.
    """
    if (x.dim(), weight.dim()) != (3, 2) or not x.shape[2:] == weight.shape[:1] == bias.shape:
        shapes = [tuple(tensor.shape) for tensor in (x, weight, bias)]
        raise ValueError(
            "The depthwise convolution takes the shapes (rows, frames, channels), "
            f"(channels, kernel) and (channels,), but got {shapes}."
        )
    if not 0 <= left < weight.size(1):
        raise ValueError(f"A kernel of {weight.size(1)} frames cannot have {left} on its left.")
    return depthwise_forward(x, weight, bias, left)


@torch.library.custom_op("nunatak::depthwise_forward", mutates_args=(), device_types="cpu")
def depthwise_forward(x: Tensor, weight: Tensor, bias: Tensor, left: int) -> Tensor:
    y = bias.float().expand(x.shape).clone(memory_format=torch.contiguous_format)
    for k, shifted in enumerate(_shifted_copies(x, weight.size(1), left)):
        y.addcmul_(shifted, weight[:, k].float())
    return y.to(x.dtype)


@torch.library.custom_op("nunatak::depthwise_gradients", mutates_args=(), device_types="cpu")
def parameter_gradients(x: Tensor, y_gradient: Tensor, kernel: int, left: int) -> Tensor:
    """Return float32 (kernel + 1, channels): the gradient of each tap, and last of the bias."""
    y_gradient = y_gradient.float()
    taps = [(shifted * y_gradient).sum(dim=(0, 1)) for shifted in _shifted_copies(x, kernel, left)]
    return torch.stack([*taps, y_gradient.sum(dim=(0, 1))])


def _shifted_copies(x: Tensor, kernel: int, left: int) -> list[Tensor]:
    """What each tap of the kernel sees, as float32 views in the shape of x."""
    padded = F.pad(x.float(), (0, 0, left, kernel - 1 - left))
    return [padded[:, k : k + x.size(1)] for k in range(kernel)]


@depthwise_forward.register_kernel("cuda")
def forward_with_triton(x: Tensor, weight: Tensor, bias: Tensor, left: int) -> Tensor:
    from nunatak.models.kernels import depthwise_triton

    with torch.cuda.device_of(x):  # Triton launches on the current device.
        return depthwise_triton.forward(x.contiguous(), weight, bias.contiguous(), left)


@parameter_gradients.register_kernel("cuda")
def gradients_with_triton(x: Tensor, y_gradient: Tensor, kernel: int, left: int) -> Tensor:
    from nunatak.models.kernels import depthwise_triton

    with torch.cuda.device_of(x):
        return depthwise_triton.gradients(x.contiguous(), y_gradient.contiguous(), kernel, left)


@depthwise_forward.register_fake
def _empty_output(x: Tensor, weight: Tensor, bias: Tensor, left: int) -> Tensor:
    return x.new_empty(x.shape)


@parameter_gradients.register_fake
def _empty_gradients(x: Tensor, y_gradient: Tensor, kernel: int, left: int) -> Tensor:
    return x.new_empty((kernel + 1, x.size(2)), dtype=torch.float32)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.left = inputs
    ctx.save_for_backward(x, weight)


def _differentiate(ctx: Any, y_gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    channels, kernel = weight.shape
    x_gradient = weight_gradient = bias_gradient = None
    if ctx.needs_input_grad[0]:
        # This is the same convolution, mirrored in time and without a bias.
        right = kernel - 1 - ctx.left
        x_gradient = depthwise_forward(
            y_gradient, weight.flip(1), weight.new_zeros(channels), right
        )
    if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
        gradients = parameter_gradients(x, y_gradient, kernel, ctx.left)
        weight_gradient, bias_gradient = gradients[:-1].T.contiguous(), gradients[-1]
    return x_gradient, weight_gradient, bias_gradient, None


depthwise_forward.register_autograd(_differentiate, setup_context=_save_for_backward)
