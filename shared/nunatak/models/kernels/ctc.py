"""A CTC loss that takes logits, and reads its lengths on the device.

`F.ctc_loss` reads its lengths on the host, so a CUDA graph cannot hold it. It also needs the
log-probabilities of the whole vocabulary in float32, although a transcript uses few of them.

Here the forward pass keeps two small float32 tensors for the backward pass:

    normalizers  (rows, frames). The log-sum-exp of each frame's logits.
    occupancy    (rows, frames, 1 + width). The probability, over all alignments of the transcript,
                 that the frame emits the blank (column 0) or token u (column 1 + u). A token that
                 occurs several times has its whole sum at its first position, and 0 elsewhere.

Both are zero on padded frames. The gradient of a row's loss with respect to a frame's logits is
their softmax, minus the occupancy at the blank and at the transcript's tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Stands for the log of zero. It is finite so that the difference of two of them is not NaN.
LOG_ZERO = -1e30


def ctc_losses(logits: Tensor, tokens: Tensor, lengths: Tensor, token_lengths: Tensor) -> Tensor:
    """The negative log-likelihood of each row's transcript, as float32 of shape (rows,).

    logits: (rows, frames, vocabulary), unnormalised, in float32 or a half precision. Blank is 0.
    tokens: (rows, width), padded with zeros.
    lengths, token_lengths: (rows,), on the logits' device.

    A transcript that does not fit in its frames costs infinity and has a zero gradient. So does
    one that holds the blank or a token outside the vocabulary, since raising an error would take
    a host sync. NaN in a real frame makes the loss NaN. Padded frames may hold anything.
    """
    rows = logits.shape[:1]
    if (logits.dim(), tokens.dim()) != (3, 2) or not (
        tokens.shape[:1] == lengths.shape == token_lengths.shape == rows
    ):
        shapes = [tuple(x.shape) for x in (logits, tokens, lengths, token_lengths)]
        raise ValueError(
            "The CTC loss takes the shapes (rows, frames, vocabulary), (rows, width), (rows,) "
            f"and (rows,), but got {shapes}."
        )
    return ctc_forward(logits, tokens, lengths, token_lengths)[0]


@torch.library.custom_op("nunatak::ctc_forward", mutates_args=(), device_types="cpu")
def ctc_forward(
    logits: Tensor, tokens: Tensor, lengths: Tensor, token_lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the losses, the normalizers and the occupancy."""
    frames, vocabulary = logits.shape[1:]
    is_real = torch.arange(frames) < lengths[:, None]
    normalizers = logits.float().logsumexp(dim=2).where(is_real, 0)
    # logsumexp passes an infinite logit on, which would look like a transcript that does not fit.
    normalizers = normalizers.where(normalizers.isfinite(), torch.nan)
    scores = logits.gather(2, _columns(tokens, logits)).double() - normalizers[:, :, None]
    is_token = F.pad((tokens > 0) & (tokens < vocabulary), (1, 0), value=True)
    scores = scores.where(is_token[:, None], LOG_ZERO).clamp(min=LOG_ZERO).transpose(0, 1)

    # torch's recursion runs on those 1 + width columns, in float64, as if they were the whole
    # vocabulary. Each token is renamed to the column of its first place, so repeats stay repeats.
    ordered, places = tokens.sort(dim=1, stable=True)
    renamed = 1 + places.gather(1, torch.searchsorted(ordered.contiguous(), tokens.contiguous()))
    problem = (
        scores,
        renamed,
        lengths.clamp(0, frames).tolist(),
        token_lengths.clamp(0, tokens.size(1)).tolist(),
    )
    # Autograd is off inside an operator, so the two halves of F.ctc_loss are called by name.
    # Its backward half returns the probabilities minus the occupancy.
    losses, alphas = torch.ops.aten._ctc_loss(*problem)
    gradient = torch.ops.aten._ctc_loss_backward(
        torch.ones_like(losses), *problem, losses, alphas, 0
    )
    fits = losses < -LOG_ZERO / 2
    occupancy = (scores.exp() - gradient).transpose(0, 1)
    occupancy = occupancy.where((is_real & fits[:, None])[:, :, None], 0)
    losses = losses.where(fits, torch.inf).where(normalizers.isfinite().all(dim=1), torch.nan)
    return losses.float(), normalizers.contiguous(), occupancy.float().contiguous()


@torch.library.custom_op("nunatak::ctc_backward", mutates_args=(), device_types="cpu")
def ctc_backward(
    loss_gradients: Tensor,
    logits: Tensor,
    tokens: Tensor,
    lengths: Tensor,
    losses: Tensor,
    normalizers: Tensor,
    occupancy: Tensor,
) -> Tensor:
    """Return the gradient of the logits, in their shape and dtype."""
    gradient = (logits.float() - normalizers[:, :, None]).exp_()
    gradient.scatter_add_(2, _columns(tokens, logits), -occupancy)
    gradient *= loss_gradients[:, None, None]
    is_padding = torch.arange(logits.size(1)) >= lengths[:, None]
    gradient.masked_fill_((is_padding | losses.isposinf()[:, None])[:, :, None], 0)
    return gradient.to(logits.dtype).contiguous()


def _columns(tokens: Tensor, logits: Tensor) -> Tensor:
    """Where the blank and each token lie in the vocabulary: (rows, frames, 1 + width)."""
    columns = F.pad(tokens, (1, 0)).clamp(0, logits.size(2) - 1)
    return columns[:, None].expand(-1, logits.size(1), -1)


@ctc_forward.register_kernel("cuda")
def forward_with_triton(*arguments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from nunatak.models.kernels import ctc_triton

    with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device.
        return ctc_triton.forward(*(x.contiguous() for x in arguments))


@ctc_backward.register_kernel("cuda")
def backward_with_triton(*arguments: Tensor) -> Tensor:
    from nunatak.models.kernels import ctc_triton

    with torch.cuda.device_of(arguments[0]):
        return ctc_triton.backward(*(x.contiguous() for x in arguments))


@ctc_forward.register_fake
def empty_results(logits: Tensor, tokens: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The losses, normalizers and occupancy, not yet filled in."""
    rows, frames = logits.shape[:2]
    return (
        logits.new_empty((rows,), dtype=torch.float32),
        logits.new_empty((rows, frames), dtype=torch.float32),
        logits.new_empty((rows, frames, 1 + tokens.size(1)), dtype=torch.float32),
    )


@ctc_backward.register_fake
def _empty_gradient(loss_gradients: Tensor, logits: Tensor, *_: Tensor) -> Tensor:
    return logits.new_empty(logits.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    logits, tokens, lengths, _ = inputs
    losses, normalizers, occupancy = output
    ctx.save_for_backward(logits, tokens, lengths, losses, normalizers, occupancy)
    ctx.mark_non_differentiable(normalizers, occupancy)
    ctx.set_materialize_grads(False)  # Otherwise autograd fills a gradient of zeros for those two.


def _differentiate(ctx: Any, loss_gradients: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if loss_gradients is None:
        return None, None, None, None
    return ctc_backward(loss_gradients, *ctx.saved_tensors), None, None, None


ctc_forward.register_autograd(_differentiate, setup_context=_save_for_backward)
