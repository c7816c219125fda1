"""The pruned RNN-T loss (Kuang et al., 2022, arXiv:2206.13236), which equals k2's.

The full joiner on every node of the lattice would take frames * tokens * vocabulary values. So a
simple joiner, which only adds two vectors, goes over the whole lattice first. The full joiner then
runs on a band of a few nodes in each frame, where the simple one's paths lie.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.heads.config import LossConfig
from nunatak.models.kernels.ctc import LOG_ZERO
from nunatak.models.kernels.transducer import Lattice, solve_lattice, solve_modified_lattice
from nunatak.models.layers import length_mask

if TYPE_CHECKING:
    from nunatak.models.heads.transducer import Transducer

_TINY = torch.finfo(torch.float32).tiny


def simple_scores(
    of_frames: Tensor,
    of_contexts: Tensor,
    tokens: Tensor,
    counts: Tensor,
    blank: int,
    config: LossConfig,
) -> tuple[Tensor, Tensor]:
    """The simple joiner's scores of the blank and of the next token, both (rows, frames, width).

    Its logits are `of_frames`, (rows, frames, vocabulary), plus `of_contexts`, (rows, width,
    vocabulary). The exponential of a sum is a product, so one matrix product normalises them all.
    """
    am, lm = of_frames.log_softmax(dim=-1), of_contexts.log_softmax(dim=-1)
    frames = am.size(1)
    am_pair = (
        am[:, :, blank, None],
        am.gather(2, tokens[:, None].expand(-1, frames, -1)),
    )

    def of_context(log_probs: Tensor) -> tuple[Tensor, Tensor]:
        return log_probs[:, None, :, blank], log_probs.gather(2, tokens[:, :, None]).mT

    def joined(log_probs: Tensor) -> list[Tensor]:
        normalizers = (am.exp() @ log_probs.exp().mT + _TINY).log()
        return [a + b - normalizers for a, b in zip(am_pair, of_context(log_probs), strict=True)]

    # Smoothing: interpolate with the predictor alone, and with the encoder plus a unigram.
    lm_only, am_only = config.lm_only_scale, config.am_only_scale
    blanks, labels = (
        (1 - lm_only - am_only) * both + lm_only * alone
        for both, alone in zip(joined(lm), of_context(lm), strict=True)
    )
    if am_only:
        is_real = length_mask(counts + 1, tokens.size(1))[:, :, None]
        unigram = ((lm.exp() * is_real).sum(dim=(0, 1)) / is_real.sum() + _TINY).log()
        alone = joined(unigram.expand_as(lm))
        blanks, labels = blanks + am_only * alone[0], labels + am_only * alone[1]
    return blanks, labels


def _suffix_min(values: Tensor) -> Tensor:
    return values.flip(1).cummin(dim=1).values.flip(1)


def choose_band(
    simple: Lattice, lengths: Tensor, counts: Tensor, size: int, is_modified: bool
) -> Tensor:
    """Return (rows, frames, size): for each frame, the consecutive token counts that are kept.

    The band starts at no token and ends at the last. It never falls, and never rises faster than
    a path within it can.
    """
    _, frames, width = simple.blank_occupancy.shape
    if is_modified:  # A path has one node in each frame.
        kept = (simple.blank_occupancy + simple.token_occupancy).unfold(2, size, 1).sum(dim=3)
    else:  # A path that leaves a frame within the band is kept, unless it came up from below.
        kept = simple.blank_occupancy.unfold(2, size, 1).sum(dim=3)
        kept = kept - F.pad(simple.token_occupancy, (1, 0))[:, :, : width - size + 1]
    last_start = (counts + 1 - size).clamp(min=0)[:, None]
    is_too_high = ~length_mask(last_start[:, 0] + 1, kept.size(2))
    starts = kept.masked_fill(is_too_high[:, None], -torch.inf).argmax(dim=2)
    starts = _suffix_min(starts.where(length_mask(lengths - 1, frames), last_start))
    steepest = (1 if is_modified else size - 1) * torch.arange(frames, device=starts.device)
    starts = steepest - _suffix_min(steepest - starts).clamp(min=0)
    return starts[:, :, None] + torch.arange(size, device=starts.device)


class _BandScores(nn.Module):
    """The full joiner's scores of the blank and of the next token, on the nodes of the band."""

    is_compiled = True  # Fusing avoids a float32 copy of the logits.

    def forward(
        self, frames: Tensor, predicted: Tensor, tokens: Tensor, band: Tensor, head: "Transducer"
    ) -> tuple[Tensor, Tensor]:
        places = band.flatten(1)
        predicted = predicted.gather(1, places[:, :, None].expand(-1, -1, predicted.size(2)))
        logits = head.join(frames[:, :, None], predicted.unflatten(1, band.shape[1:]))
        log_probs = logits.log_softmax(dim=-1, dtype=torch.float32)
        wanted = tokens.gather(1, places).view_as(band)
        pairs = log_probs.gather(
            3, torch.stack([torch.full_like(wanted, head.blank_id), wanted], dim=3)
        )
        return pairs[..., 0], pairs[..., 1]


class TransducerLoss(nn.Module):
    """Each utterance's `simple` and `pruned` loss."""

    def __init__(self, config: LossConfig) -> None:
        super().__init__()
        self.config = config
        self._band_scores = _BandScores()

    def forward(
        self,
        head: "Transducer",
        hidden: Tensor,
        tokens: Tensor,
        lengths: Tensor,
        counts: Tensor,
        *,
        use_kernel: bool = False,
    ) -> dict[str, Tensor]:
        """`tokens` is (rows, width), and must be wider than the longest transcript in `counts`.

        A transcript that rises more steeply than the band can has an infinite pruned loss.
        """
        device = hidden.device
        lengths, counts = (each.to(device, non_blocking=True) for each in (lengths, counts))
        is_modified = self.config.rnnt_type == "modified"
        solve = solve_modified_lattice if is_modified else solve_lattice
        tokens = tokens.where(length_mask(counts, tokens.size(1)), head.blank_id)
        history = torch.cat([head.first_context(len(tokens), device), tokens[:, :-1]], dim=1)
        contexts = head.read_tokens(history)
        of_frames, of_contexts = head.simple_frames(hidden), head.simple_context(contexts)
        with torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):
            scores = simple_scores(
                of_frames.float(), of_contexts.float(), tokens, counts, head.blank_id, self.config
            )
        simple = solve(*scores, lengths, counts, use_kernel=use_kernel)

        size = min(self.config.prune_range, tokens.size(1))
        band = choose_band(simple, lengths, counts, size, is_modified)
        in_band = self._band_scores(
            head.project_frames(hidden), head.project_context(contexts), tokens, band, head
        )
        outside = torch.full_like(simple.blank_occupancy, LOG_ZERO)
        blanks, labels = (outside.scatter(2, band, each) for each in in_band)
        pruned = solve(blanks, labels, lengths, counts, use_kernel=use_kernel)
        return {"simple": simple.losses, "pruned": pruned.losses}
