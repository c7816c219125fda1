"""What training and decoding need of a CTC model."""

from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from nunatak.models.config import ModelConfig
from nunatak.models.layers import FeatureNorm

Lengths = TypeVar("Lengths", Tensor, np.ndarray, int)

_MOST_INPUT_FRAMES = 2**30


def divide_up(lengths: Lengths, factor: int) -> Lengths:
    return (lengths + factor - 1) // factor


class Encoded(NamedTuple):
    log_probs: Tensor  # (batch, frames, vocabulary), float32
    hidden: Tensor  # (batch, frames, dim), for the attention decoder
    mask: Tensor  # (batch, frames), true on real frames


class CtcModel(nn.Module):
    """A subclass is built as `Class(config, num_features, vocab_size, **settings)`.

    It defines `forward` and, if it subsamples, `output_lengths`. The blank is token 0.
    """

    # The fields of ModelConfig that it reads; the other flags are refused. None takes them all.
    options: ClassVar[tuple[str, ...] | None] = None
    needs_characters: ClassVar[bool] = False  # true trains on characters, whatever stage 2 made

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.decoder: nn.Module | None = None  # called as AttentionDecoder is
        self.inter_weight = 0.0  # the inner predictions' share of the CTC loss

    @classmethod
    def inter_vocabularies(cls, config: ModelConfig) -> int:
        """How many inner predictions have tokenizers of their own: all of them, or none.

        If any have, the class is also given the setting `inter_vocab_sizes`.
        """
        return 0

    def settings(self) -> dict[str, Any]:
        """Plain data beyond the config. A checkpoint keeps it, and hands it back as keywords."""
        return {}

    def forward(self, features: Tensor, lengths: Tensor) -> Encoded:
        """features: (batch, frames, bins). lengths: (batch,), each at least 1, on any device."""
        raise NotImplementedError

    def forward_with_inner(self, features: Tensor, lengths: Tensor) -> tuple[Encoded, list[Tensor]]:
        """What training calls: also inner layers' log-probabilities, over the same frames."""
        return self(features, lengths), []

    def output_lengths(self, lengths: Lengths) -> Lengths:
        """Output frames for so many input frames. More input never gives fewer."""
        return lengths

    def min_input_frames(self, output_frames: np.ndarray) -> np.ndarray:
        """The fewest input frames that give so many output frames, found by bisection."""
        wanted, places = np.unique(output_frames, return_inverse=True)
        low, high = torch.ones(len(wanted), dtype=torch.long), torch.tensor(_MOST_INPUT_FRAMES)
        while (low < high).any():
            middle = (low + high) // 2
            is_enough = self.output_lengths(middle) >= torch.from_numpy(wanted)
            low, high = low.where(is_enough, middle + 1), middle.where(is_enough, high)
        return low.numpy()[places]

    def fit_features(self, frames: Tensor) -> None:
        """Called once before training, with (frames, bins) from all over the training set."""
        for module in self.modules():
            if isinstance(module, FeatureNorm):
                module.fit(frames)
