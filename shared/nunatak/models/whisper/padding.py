"""Whisper's 30 s of padding, represented by a few weighted frames.

Whisper has only ever seen 30 s, and loops if the silence after a shorter utterance is left out.
But that silence is one frame at many positions. So a sample of those positions can stand in for
all, if each counts in attention as often as the frames that it replaces. A model that is tuned
this way costs what its speech lasts, and still works in programs that pad to 30 s.
"""

import torch
from torch import Tensor

from nunatak.models.base import Lengths

FRAMES = 1500  # 30 s, in encoder frames
STAND_INS = 32


def padded_lengths(lengths: Lengths, stand_ins: int) -> Lengths:
    """The encoder frames of an utterance with its stand-ins: `min(lengths + stand_ins, 1500)`."""
    excess = lengths + stand_ins - FRAMES
    return lengths + stand_ins - excess * (excess > 0)


def spans(padded: Tensor, frames: int) -> tuple[Tensor, Tensor]:
    """For each of (rows, frames): the first position that it stands for, and how many.

    `padded` is from `padded_lengths`. Speech stands for itself, and a frame past the row's end for
    nothing. Stand-ins are densest right after the speech, where the decoder looks for its end.
    """
    frame = torch.arange(frames + 1, device=padded.device).minimum(padded[:, None])
    stand_in = (frame - (padded[:, None] - STAND_INS)).clamp(min=0)
    edges = frame + (FRAMES - padded[:, None]) * stand_in**2 // STAND_INS**2
    return edges[:, :-1], edges[:, 1:] - edges[:, :-1]  # ONNX lacks `diff`.


def attention_bias(counts: Tensor) -> Tensor:
    """The (rows, 1, 1, frames) additive mask by which each key counts `counts` times."""
    return counts.float().log()[:, None, None, :]


def key_bias(padded: Tensor, frames: int) -> Tensor:
    """`attention_bias` for an encoder output of `frames` frames."""
    return attention_bias(spans(padded, frames)[1])
