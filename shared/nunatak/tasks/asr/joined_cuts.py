"""Joining a batch's short cuts into longer rows with pauses, as a live stream has them.

A causal model trained only on single trimmed utterances learns to wait for the end of its input,
and an RNN-T learns that nothing follows a sentence. In streaming it then drops the words before a
pause and all words after one. Every shape here depends on the batch's shape alone, and torch draws
every choice, so a CUDA graph can replay it.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from nunatak.audio.fbank import SILENCE
from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.data.batching.batch import Batch
from nunatak.models.layers import length_mask
from nunatak.text.tokenizer import NO_TOKEN, Tokenizer

# The frames of pause in a row: a fixed number, plus a number per cut.
_PAUSE_FRAMES, _PAUSE_FRAMES_PER_CUT = 30, 15
# Half of the pauses are digital silence. The others hold noise, whose level lies within this range
# above a cut's quietest values, in nats.
_NOISE_LEVELS = (-3.0, 4.0)


def _in_groups(x: Tensor, groups: int, size: int) -> Tensor:
    """Turn (rows, ...) into (groups, size, ...), with rows of zeros where there are too few."""
    missing = x.new_zeros(groups * size - len(x), *x.shape[1:])
    return torch.cat([x, missing]).unflatten(0, (groups, size))


def _lay_out(
    lengths: Tensor, gaps: Tensor, width: int, total: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Concatenate each group's sequences, which are `width` apart, each behind its gap.

    Return three (groups, total): the latest sequence that has begun at each place, the index of
    the place's value in the flattened group, and whether the place lies in that sequence at all.
    """
    starts = (gaps + lengths).cumsum(dim=1) - lengths
    place = torch.arange(total, device=lengths.device)
    member = (place[:, None] >= starts[:, None, 1:]).sum(dim=2)
    offset = place - starts.gather(1, member)
    is_inside = (offset >= 0) & (offset < lengths.gather(1, member))
    return member, member * width + offset.clamp(0, width - 1), is_inside


def _pick(x: Tensor, index: Tensor) -> Tensor:
    """Take (groups, frames) frames from (groups, any, bins)."""
    return x.gather(1, index[:, :, None].expand(-1, -1, x.size(2)))


class _TokenJoiner(nn.Module):
    """Joins transcripts, with a space between two unless the second begins with one."""

    needs_space: Tensor

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.space, ids = tokenizer.space_id, range(tokenizer.vocab_size)
        needs = [self.space != NO_TOKEN and not tokenizer.starts_word(i) for i in ids]
        self.register_buffer("needs_space", torch.tensor(needs), persistent=False)

    def forward(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map (groups, size, width) and (groups, size) to (groups, size * width) and (groups,)."""
        _, size, width = tokens.shape
        follows_text = (lengths > 0) & (lengths.cumsum(dim=1) > lengths)
        spaces = (self.needs_space.take(tokens[:, :, 0]) & follows_text).long()
        _, index, is_inside = _lay_out(lengths, spaces, width, size * width)
        joined = tokens.flatten(1).gather(1, index).where(is_inside, self.space)
        total = (lengths + spaces).sum(dim=1)
        return joined * length_mask(total, size * width), total


class JoinCuts(nn.Module):
    """Makes rows of as many cuts as fit in `seconds`. A longer cut only gains pauses around it."""

    def __init__(self, seconds: float, tokenizers: Sequence[Tokenizer]) -> None:
        super().__init__()
        self._frames = round(seconds * FRAMES_PER_SECOND)
        self._joiners = nn.ModuleDict({str(n): _TokenJoiner(t) for n, t in enumerate(tokenizers)})

    def forward(self, batch: Batch) -> Batch:
        """The new batch has all its tensors on the device. Its ids and texts remain the cuts'."""
        (rows, frames, _), device = batch.features.shape, batch.features.device
        groups = -(-rows // max(1, self._frames // frames))
        size = -(-rows // groups)

        def grouped(x: Tensor) -> Tensor:
            return _in_groups(x.to(device, non_blocking=True), groups, size)

        weights = grouped(batch.weights)
        lengths = grouped(batch.feature_lengths) * (weights > 0)
        # Cubing gives many short pauses and a few long ones. Half of the rows begin with speech at
        # once, and half end with it.
        shares = torch.rand(groups, size + 1, device=device) ** 3 + 1e-6
        pause_frames = _PAUSE_FRAMES + size * _PAUSE_FRAMES_PER_CUT
        pauses = (pause_frames * shares / shares.sum(dim=1, keepdim=True)).long()
        pauses[:, ::size] *= torch.rand(groups, 2, device=device) < 0.5
        total = size * frames + pause_frames
        member, index, is_speech = _lay_out(lengths, pauses[:, :-1], frames, total)
        new_lengths = (lengths.sum(dim=1) + pauses.sum(dim=1)).clamp(min=1)

        is_cut = length_mask(batch.feature_lengths.to(device, non_blocking=True), frames)
        quietest = grouped(batch.features.where(is_cut[:, :, None], torch.inf).amin(dim=1))
        levels = torch.empty(groups, size, 1, device=device).uniform_(*_NOISE_LEVELS)
        is_digital = torch.rand(groups, size, 1, device=device) < 0.5
        background = _pick((quietest + levels).masked_fill(is_digital, -torch.inf), member)
        background = (background + torch.randn_like(background) / 2).clamp(min=SILENCE)

        def joined(features: Tensor) -> Tensor:
            speech = _pick(grouped(features).flatten(1, 2), index)
            is_real = length_mask(new_lengths, total)[:, :, None]
            return speech.where(is_speech[:, :, None], background) * is_real

        levels_of_tokens = zip(
            self._joiners.values(),
            (batch.tokens, *batch.inter_tokens),
            (batch.token_lengths, *batch.inter_token_lengths),
            strict=True,
        )
        (tokens, counts), *inner = (join(grouped(t), grouped(n)) for join, t, n in levels_of_tokens)
        return replace(
            batch,
            features=joined(batch.features),
            second_view=None if batch.second_view is None else joined(batch.second_view),
            feature_lengths=new_lengths,
            tokens=tokens,
            token_lengths=counts,
            weights=weights.amax(dim=1),
            inter_tokens=torch.stack([t for t, _ in inner]) if inner else batch.inter_tokens,
            inter_token_lengths=torch.stack([n for _, n in inner])
            if inner
            else batch.inter_token_lengths,
        )
