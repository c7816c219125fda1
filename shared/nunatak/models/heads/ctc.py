"""The CTC head, with intermediate CTC and CR-CTC."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.data.batching.batch import Batch
from nunatak.data.index import TokenCounts
from nunatak.errors import UserError, describe
from nunatak.models.base import Predictions
from nunatak.models.heads.base import Head, OnnxExport
from nunatak.models.heads.config import LossConfig
from nunatak.models.kernels import ctc
from nunatak.models.layers import length_mask


def load_k2_loss() -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    try:
        from nunatak.k2ops.loss import ctc_loss
    except (ImportError, OSError) as error:
        raise UserError(
            f"--ctc-loss k2 needs k2 in this Python, built for its torch ({describe(error)}). "
            "See docs/decoding.md, or use --ctc-loss torch, which gives the same loss."
        ) from None
    return ctc_loss


def ctc_losses(
    logits: Tensor,
    tokens: Tensor,
    token_lengths: Tensor,
    blank_id: int,
    *,
    lengths: Tensor,
    backend: str,
    zero_infinity: bool,
) -> Tensor:
    """The CTC loss of logits (batch, frames, vocabulary) for tokens (batch, width).

    `backend` is torch, k2, or kernel for our own, the only one without a host sync.
    """
    if backend == "torch":
        return F.ctc_loss(
            logits.float().log_softmax(dim=-1).transpose(0, 1),
            tokens,
            lengths,
            token_lengths,
            blank=blank_id,
            reduction="none",
            zero_infinity=zero_infinity,
        )
    if backend == "k2":
        losses = load_k2_loss()(logits.float().log_softmax(dim=-1), lengths, tokens, token_lengths)
    else:
        lengths = lengths.to(logits.device, non_blocking=True)
        token_lengths = token_lengths.to(logits.device, non_blocking=True)
        losses = ctc.ctc_losses(logits, tokens, lengths, token_lengths)
    return losses.masked_fill(losses.isposinf(), 0) if zero_infinity else losses


class ConsistencyLoss(nn.Module):
    """CR-CTC (Yao et al., 2024): per-frame KL divergence from the other view, detached."""

    is_compiled = True  # Fusing avoids a float32 copy of the logits.

    def forward(self, logits: Tensor, mask: Tensor) -> Tensor:
        """The second half of the (rows, frames, vocabulary) logits is the first's other view."""
        log_probs = logits.float().log_softmax(dim=-1)
        other = log_probs.detach().roll(len(log_probs) // 2, dims=0)
        divergence = F.kl_div(log_probs, other, reduction="none", log_target=True).sum(dim=-1)
        return torch.where(mask, divergence, 0).sum(dim=1)


def best_paths(
    log_probs: Tensor, lengths: Tensor, blank_id: int
) -> list[tuple[tuple[int, ...], float]]:
    """Greedy search: each utterance's tokens and path score. `lengths` is on the CPU."""
    best, path = (t.cpu() for t in log_probs.max(dim=-1))  # (batch, frames)
    is_real = length_mask(lengths, path.size(1))
    emits = is_real & (path != blank_id)
    emits[:, 1:] &= path[:, 1:] != path[:, :-1]
    scores = best.masked_fill(~is_real, 0).sum(dim=1).tolist()
    rows = zip(path.numpy(), emits.numpy(), scores, strict=True)
    return [(tuple(row[keep].tolist()), score) for row, keep, score in rows]


class CtcHead(Head):
    """The losses `ctc`, `inter` and `cr` on the model's logits, weighted by `scale` in all.

    The output layers belong to the model, since self-conditioning runs them inside the encoder.
    `blank_ids` has the final vocabulary's blank, then those of any intermediate vocabularies.
    """

    name = "ctc"

    def __init__(
        self, config: LossConfig, blank_ids: Sequence[int], scale: float, inter_weight: float
    ) -> None:
        weights = {"ctc": scale * (1 - inter_weight), "inter": scale * inter_weight}
        super().__init__(config, weights | {"cr": config.cr_ctc * scale * config.cr_loss_scale})
        self.blank_id, *self._inter_blank_ids = blank_ids
        self._consistency_loss = ConsistencyLoss() if "cr" in self.loss_weights else None
        # Our kernel and k2 take token 0 as the blank. See `kernels.switch`.
        self.kernels = {} if any(blank_ids) or config.ctc_loss == "k2" else {"ctc": False}
        if config.ctc_loss == "k2" and any(blank_ids):
            raise UserError("--ctc-loss k2 needs the blank to be token 0. Use --ctc-loss torch.")
        if not self.kernels:
            self.why_no_graph = f"{config.ctc_loss}'s CTC loss reads tensors on the host"

    def losses(self, batch: Batch, predicted: Predictions, lengths: Tensor) -> dict[str, Tensor]:
        assert predicted.logits is not None
        backend = "kernel" if self.kernels.get("ctc") else self.config.ctc_loss
        loss = functools.partial(ctc_losses, lengths=lengths, backend=backend)
        final = batch.tokens, batch.token_lengths, self.blank_id
        losses = {"ctc": loss(predicted.logits, *final, zero_infinity=self.zero_infinity)}
        if "inter" in self.loss_weights:
            finer = list(
                zip(
                    batch.inter_tokens,
                    batch.inter_token_lengths,
                    self._inter_blank_ids,
                    strict=True,
                )
            )
            zero_infinity = self.zero_infinity or bool(finer)  # Finer tokens need more frames.
            levels = [
                loss(logits, *(finer[level] if finer else final), zero_infinity=zero_infinity)
                for level, logits in enumerate(predicted.inner_logits)
            ]
            losses["inter"] = torch.stack(levels).mean(dim=0)
        if self._consistency_loss and self.training:
            losses["cr"] = self._consistency_loss(predicted.logits, predicted.mask)
        elif self._consistency_loss:  # Validation has only one view.
            losses["cr"] = 0 * batch.weights
        return losses

    def ramps(self, step: Tensor) -> dict[str, Tensor]:
        steps = self.config.cr_warmup_steps
        return {"cr": (step / steps).clamp(max=1)} if steps else {}

    def min_frames(self, counts: TokenCounts) -> np.ndarray:
        return counts.tokens + counts.repeats  # A blank must separate repeated tokens.

    def greedy_search(self, predicted: Predictions, lengths: Tensor) -> list[list[int]]:
        return [list(path) for path, _ in best_paths(predicted.log_probs, lengths, self.blank_id)]

    def export(self) -> OnnxExport:
        return OnnxExport(
            name="model",
            outputs=("log_probs", "log_probs_len"),
            read=lambda outputs: outputs["log_probs"],
            model_types={
                "features": "zipformer2_ctc",
                "NeMo features": "EncDecCTCModelBPE",
                "chunks": "zipformer2",
                "samples": "omnilingual-asr",
            },
            sherpa_calls={
                "features": 'from_zipformer_ctc(model="model.onnx"',
                "NeMo features": 'from_nemo_ctc(model="model.onnx"',
                "chunks": 'from_zipformer2_ctc(model="model.onnx"',
                "samples": 'from_omnilingual_asr_ctc(model="model.onnx"',
            },
        )
