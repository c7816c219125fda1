"""The losses of speech recognition, each one number for each utterance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from nunatak.config import option
from nunatak.errors import UserError, describe
from nunatak.models.base import CtcModel, Encoded
from nunatak.models.layers import length_mask
from nunatak.text.tokenizer import BLANK_ID, SOS_EOS_ID


@dataclass(frozen=True)
class LossConfig:
    """Tokens and losses."""

    tokenizer: str | None = option(
        None,
        "char, a number of BPE pieces, or a SentencePiece model, tokens.txt or Hugging Face "
        "tokenizer.json (default: from stage 2)",
    )
    inter_tokenizers: tuple[str, ...] = option(
        (), "hc_ctc's, lowest layer first, each as --tokenizer (default: made from the text)"
    )
    label_smoothing: float = option(0.1, "Of the attention decoder", at_least=0, at_most=1)
    ctc_loss: Literal["torch", "k2"] = option("torch", "Whose CTC loss to use")
    cr_ctc: bool = option(False, "Train on two views of each cut, and make their outputs agree")
    cr_loss_scale: float = option(0.2, "Weight of CR-CTC's consistency loss", at_least=0)
    time_mask_ratio: float = option(2.5, "CR-CTC multiplies the time masking by this", at_least=0)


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
    log_probs: Tensor,
    tokens: Tensor,
    token_lengths: Tensor,
    *,
    lengths: Tensor,
    use_k2: bool,
    may_not_fit: bool,
) -> Tensor:
    """A transcript that its frames cannot hold costs 0 if `may_not_fit`, and else infinity."""
    if use_k2:
        losses = load_k2_loss()(log_probs, lengths, tokens, token_lengths)
        return losses.masked_fill(losses.isinf(), 0) if may_not_fit else losses
    return F.ctc_loss(
        log_probs.transpose(0, 1),
        tokens,
        lengths,
        token_lengths,
        blank=BLANK_ID,
        reduction="none",
        zero_infinity=may_not_fit,
    )


def consistency_losses(encoded: Encoded) -> Tensor:
    """CR-CTC (Yao et al., 2024): each frame's divergence from the other view's, held fixed.

    The batch's second half is the other view of its first half.
    """
    log_probs = encoded.log_probs
    other = log_probs.detach().roll(len(log_probs) // 2, dims=0)
    divergence = F.kl_div(log_probs, other, reduction="none", log_target=True).sum(dim=-1)
    return torch.where(encoded.mask, divergence, 0).sum(dim=1)


def attention_losses(
    model: CtcModel, encoded: Encoded, tokens: Tensor, lengths: Tensor, smoothing: float = 0.0
) -> Tensor:
    """Minus the decoder's log-probability of each sequence and its end.

    tokens: (batch * n, width), wider than the longest sequence. lengths: (batch * n,).
    """
    assert model.decoder is not None
    width = tokens.size(1)
    targets = torch.where(length_mask(lengths, width), tokens, SOS_EOS_ID)
    inputs = F.pad(targets[:, :-1], (1, 0), value=SOS_EOS_ID)
    logits = model.decoder(inputs, encoded.hidden, encoded.mask).float()
    losses = F.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), reduction="none", label_smoothing=smoothing
    )
    return (losses.view_as(targets) * length_mask(lengths + 1, width)).sum(dim=1)
