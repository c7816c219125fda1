"""The losses of speech recognition, each of which gives one number for each utterance."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.errors import UserError, describe
from nunatak.models.base import CtcModel
from nunatak.models.kernels import ctc
from nunatak.models.layers import length_mask
from nunatak.text.tokenizer import BLANK_ID, SOS_EOS_ID


def load_k2_loss() -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    try:
        from nunatak.k2ops.loss import ctc_loss
    except (ImportError, OSError) as error:
        raise UserError(
            f"--ctc-loss k2 needs k2 in this Python, built for its torch ({describe(error)}). "
            "See docs/graphs.md, or use --ctc-loss torch, which gives the same loss."
        ) from None
    return ctc_loss


def ctc_losses(
    logits: Tensor,
    tokens: Tensor,
    token_lengths: Tensor,
    *,
    lengths: Tensor,
    backend: str,
    may_not_fit: bool,
) -> Tensor:
    """The CTC loss of logits (batch, frames, vocabulary) for tokens (batch, width).

    A transcript that its frames cannot hold costs 0 if `may_not_fit`, and otherwise infinity.
    `backend` is torch, k2, or kernel for our own, which alone reads nothing on the host.
    """
    if backend == "torch":
        return F.ctc_loss(
            logits.float().log_softmax(dim=-1).transpose(0, 1),
            tokens,
            lengths,
            token_lengths,
            blank=BLANK_ID,
            reduction="none",
            zero_infinity=may_not_fit,
        )
    if backend == "k2":
        losses = load_k2_loss()(logits.float().log_softmax(dim=-1), lengths, tokens, token_lengths)
    else:
        lengths = lengths.to(logits.device, non_blocking=True)
        token_lengths = token_lengths.to(logits.device, non_blocking=True)
        losses = ctc.ctc_losses(logits, tokens, lengths, token_lengths)
    return losses.masked_fill(losses.isposinf(), 0) if may_not_fit else losses


class ConsistencyLoss(nn.Module):
    """CR-CTC (Yao et al., 2024): each frame's divergence from the other view's, held fixed."""

    is_compiled = True  # Compiled, it writes no float32 copy of the whole vocabulary's scores.

    def forward(self, logits: Tensor, mask: Tensor) -> Tensor:
        """The second half of the (rows, frames, vocabulary) logits is the first's other view."""
        log_probs = logits.float().log_softmax(dim=-1)
        other = log_probs.detach().roll(len(log_probs) // 2, dims=0)
        divergence = F.kl_div(log_probs, other, reduction="none", log_target=True).sum(dim=-1)
        return torch.where(mask, divergence, 0).sum(dim=1)


class SequenceLoss(nn.Module):
    """The cross-entropy of each sequence, with label smoothing."""

    is_compiled = True

    def __init__(self, smoothing: float = 0.0) -> None:
        super().__init__()
        self.smoothing = smoothing

    def forward(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """`logits` is (rows, steps, vocabulary), and the others are (rows, steps)."""
        losses = F.cross_entropy(
            logits.float().flatten(0, 1),
            targets.flatten(),
            reduction="none",
            label_smoothing=self.smoothing,
        )
        return (losses.view_as(targets) * mask).sum(dim=1)


def attention_losses(
    model: CtcModel,
    hidden: Tensor,
    mask: Tensor,
    tokens: Tensor,
    lengths: Tensor,
    loss: SequenceLoss | None = None,
) -> Tensor:
    """Minus the decoder's log-probability of each sequence and its end.

    `tokens` is (batch * n, width) and has n sequences in a row for each utterance. It must be wider
    than the longest sequence. `lengths` is (batch * n,).
    """
    assert model.decoder is not None
    width, lengths = tokens.size(1), lengths.to(tokens.device, non_blocking=True)
    targets = torch.where(length_mask(lengths, width), tokens, SOS_EOS_ID)
    inputs = F.pad(targets[:, :-1], (1, 0), value=SOS_EOS_ID)
    logits = model.decoder(inputs, hidden, mask)
    return (loss or SequenceLoss())(logits, targets, length_mask(lengths + 1, width))
