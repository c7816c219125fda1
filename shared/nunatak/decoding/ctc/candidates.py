"""Pruning CTC outputs to the frames and tokens that the search has to look at."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nunatak.decoding.labels import FLOOR
from nunatak.decoding.lm.fixed_point import IMPOSSIBLE, Array, Device, place, to_fixed
from nunatak.text.tokenizer import BLANK_ID, UNKNOWN_ID

_FIRST_WRITTEN_ID = UNKNOWN_ID  # The blank and <sos/eos> come before it.


class FrameCandidates(NamedTuple):
    """One frame of each utterance that has frames left. Scores are fixed-point."""

    labels: Array  # (candidates, 1, utterances): the blank, then tokens from the best; see Prefixes
    scores: Array  # (candidates, 1, utterances), IMPOSSIBLE for the blank and for padding
    blank_scores: Array  # (utterances,)
    follows_blank: Array  # (utterances,): the frame before this one could only be a blank
    has_breaks: bool  # If true, each token comes twice: without and with a word boundary before it.


class Candidates:
    """The tokens that survive pruning on each frame of a batch, laid out as the search's steps.

    A frame on which only the blank survives moves every prefix alike, so it is no step.
    Utterances are in order of falling step count, and a finished one drops off the end. All that
    the host needs is read back here, once for the batch.
    """

    def __init__(
        self, log_probs: Tensor, lengths: Tensor, max_tokens: int, token_beam: float
    ) -> None:
        device = log_probs.device
        is_real = torch.arange(log_probs.size(1), device=device) < lengths.to(device)[:, None]
        blank = log_probs[..., BLANK_ID].nan_to_num(FLOOR, 0).clamp_min(FLOOR)
        written = log_probs[..., _FIRST_WRITTEN_ID:]
        best = written.amax(dim=-1)
        cutoff = torch.maximum(best, blank) - token_beam
        is_step = is_real & (best >= cutoff) & best.isfinite()
        blank_scores = to_fixed(blank)

        step_counts, order = is_step.sum(dim=1).sort(descending=True, stable=True)
        self.order: list[int] = order.tolist()  # The batch's row for each of our utterances.
        self.skipped_scores = (blank_scores * (is_real & ~is_step)).sum(dim=1)[order]

        # Lay the steps out as a packed sequence: every first step, then every second, and so on.
        utterances, frames = is_step[order].nonzero(as_tuple=True)
        steps = torch.arange(len(frames), device=device)
        steps -= (step_counts.cumsum(dim=0) - step_counts)[utterances]
        steps, packing = steps.sort(stable=True)
        rows, frames = order[utterances[packing]], frames[packing]

        scores, tokens = _best_tokens(written[rows, frames], cutoff[rows, frames], max_tokens)
        is_kept = scores > -torch.inf
        self._tokens = (tokens + _FIRST_WRITTEN_ID) * is_kept
        self._scores = to_fixed(scores.clamp_min(FLOOR)).masked_fill_(~is_kept, IMPOSSIBLE)
        self._blank_scores = blank_scores[rows, frames]
        self._follows_blank = ~is_step[rows, frames - 1]  # At frame 0 its value has no effect.
        sizes = steps.bincount()
        widths = torch.zeros_like(sizes).scatter_reduce_(0, steps, is_kept.sum(dim=1), "amax")
        self._sizes, self._widths = sizes.tolist(), widths.tolist()

    def steps(self, try_breaks: bool, device: Device) -> Iterator[FrameCandidates]:
        labels, scores = self._tokens.T * 2, self._scores.T
        if try_breaks:
            labels = torch.stack([labels, labels + 1], dim=1).flatten(0, 1)
            scores = scores.repeat_interleave(2, dim=0)
        labels = place(pad(labels, (0, 0, 1, 0), value=BLANK_ID).contiguous()[:, None], device)
        scores = place(pad(scores, (0, 0, 1, 0), value=IMPOSSIBLE).contiguous()[:, None], device)
        blanks, follows = place(self._blank_scores, device), place(self._follows_blank, device)
        start, copies = 0, 2 if try_breaks else 1
        for size, width in zip(self._sizes, self._widths, strict=True):
            rows, frames = slice(1 + width * copies), slice(start, start + size)
            choices = labels[rows, :, frames], scores[rows, :, frames]
            yield FrameCandidates(*choices, blanks[frames], follows[frames], try_breaks)
            start += size


def _best_tokens(log_probs: Tensor, cutoffs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best scores of (frames, tokens) and their columns, with -inf for those under the cutoff.

    Equal scores come in the order of their columns, which `topk` does not promise.
    """
    scores, tokens = log_probs.topk(min(count + 1, log_probs.size(1)))
    is_tie = (scores[:, 1:] == scores[:, :-1]) & (scores[:, 1:] >= cutoffs[:, None])
    tied = is_tie.any(dim=1).nonzero()[:, 0]
    tokens[tied] = log_probs[tied].argsort(dim=1, descending=True, stable=True)[:, : count + 1]
    return scores.masked_fill_(scores < cutoffs[:, None], -torch.inf)[:, :count], tokens[:, :count]
