"""What training and decoding need of a whole speech recogniser."""

from dataclasses import asdict
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from nunatak.models.layers import FeatureNorm

Lengths = TypeVar("Lengths", Tensor, np.ndarray, int)

_MOST_INPUT_FRAMES = 2**30


def divide_up(lengths: Lengths, factor: int) -> Lengths:
    """Divide, and round up."""
    return (lengths + factor - 1) // factor


class Encoded(NamedTuple):
    """What a model gives decoding for a batch."""

    log_probs: Tensor  # (batch, frames, vocabulary), float32
    hidden: Tensor  # (batch, frames, dim), for the attention decoder
    mask: Tensor  # (batch, frames), true on real frames


class Predictions(NamedTuple):
    """What a model gives the losses for a batch.

    The scores are not normalised, because a fused loss is faster without a normalised copy.
    """

    logits: Tensor  # (batch, frames, vocabulary)
    hidden: Tensor  # (batch, frames, dim), the encoder's output
    mask: Tensor  # (batch, frames), true on real frames
    inner_logits: list[Tensor]  # One for each inner CTC loss, over the same frames.

    @property
    def log_probs(self) -> Tensor:
        return self.logits.float().log_softmax(dim=-1)


class CtcModel(nn.Module):
    """A whole recogniser with a CTC output, whose blank is token 0.

    `AsrModel` is the one that joins an encoder to heads. A subclass of your own, named by
    `--model file.py:Class`, is built as `Class(config, num_features, vocab_size, **settings)` with
    a `ModelConfig`. It defines `forward` and, if it subsamples, `output_lengths`.
    """

    # These are the fields of the config that it reads. Other flags are refused; None takes all.
    options: ClassVar[tuple[str, ...] | None] = None
    needs_characters: ClassVar[bool] = False  # True trains on characters, whatever stage 2 made.

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.decoder: nn.Module | None = None  # It is called as `AttentionDecoder` is.
        self.inter_weight = 0.0  # This is the inner predictions' share of the CTC loss.

    @classmethod
    def inter_vocabularies(cls, config: Any) -> int:
        """How many inner predictions have tokenizers of their own, which is all of them or none.

        If any have, the class is also given the setting `inter_vocab_sizes`.
        """
        return 0

    @property
    def heads(self) -> tuple[str, ...]:
        """The names of the heads that decoding can use. Each provides some of the searches."""
        return ("ctc",) if self.decoder is None else ("ctc", "attention")

    def settings(self) -> dict[str, Any]:
        """Plain data beyond the config, which a checkpoint keeps and hands back as keywords."""
        return {}

    def description(self) -> dict[str, Any]:
        """The plain data from which a checkpoint rebuilds this model."""
        return {"model_config": asdict(self.config), "model_settings": self.settings()}

    def identity(self) -> dict[str, Any]:
        """The options, by name, that must stay the same when a run resumes."""
        values = asdict(self.config)
        return {name: values[name] for name in ("model", *(self.options or values))}

    def forward(self, features: Tensor, lengths: Tensor) -> Encoded:
        """Run on features (batch, frames, bins), whose lengths are at least 1 and on any device."""
        raise NotImplementedError

    def forward_with_inner(self, features: Tensor, lengths: Tensor) -> tuple[Encoded, list[Tensor]]:
        """Override this to add inner layers' log-probabilities, over the same frames."""
        return self(features, lengths), []

    def predict(self, features: Tensor, lengths: Tensor) -> Predictions:
        """Training calls this, where decoding calls `forward`."""
        (log_probs, hidden, mask), inner = self.forward_with_inner(features, lengths)
        return Predictions(logits=log_probs, hidden=hidden, mask=mask, inner_logits=inner)

    def output_lengths(self, lengths: Lengths) -> Lengths:
        """The number of output frames for so many input frames. More input never gives fewer."""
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
        """This is called before training, with (frames, bins) from all over the training set."""
        for module in self.modules():
            if isinstance(module, FeatureNorm):
                module.fit(frames)
