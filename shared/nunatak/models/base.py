"""The base classes of ASR models, and their outputs."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from nunatak.errors import UserError
from nunatak.models.layers import FeatureNorm

if TYPE_CHECKING:
    from nunatak.models.heads.base import Head

Lengths = TypeVar("Lengths", Tensor, np.ndarray, int)

_MAX_INPUT_FRAMES = 2**30


def divide_up(lengths: Lengths, factor: int) -> Lengths:
    """Divide, and round up."""
    return (lengths + factor - 1) // factor


class Encoded(NamedTuple):
    """A model's outputs for decoding."""

    log_probs: Tensor | None  # CTC's (batch, frames, vocabulary) in float32, or None without CTC
    hidden: Tensor  # (batch, frames, dim), the encoder's output
    mask: Tensor  # (batch, frames), false on padding


class Predictions(NamedTuple):
    """A model's outputs for the losses. Unnormalised logits save a fused loss a copy."""

    logits: Tensor | None  # CTC's (batch, frames, vocabulary), or None without CTC
    hidden: Tensor  # (batch, frames, dim), the encoder's output
    mask: Tensor  # (batch, frames), false on padding
    inner_logits: list[Tensor]  # One for each intermediate CTC loss, over the same frames.

    @property
    def log_probs(self) -> Tensor:
        if self.logits is None:
            raise UserError("the recipe reads CTC's log_probs, so it needs --use-ctc true.")
        return self.logits.float().log_softmax(dim=-1)


class SpeechModel(nn.Module):
    """What training and decoding need of an ASR model: an `AsrModel`, or a user's `CtcModel`."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.heads: dict[str, Head] = {}  # In the order in which their losses are summed.
        self.decoder: nn.Module | None = None  # It has the interface of `AttentionDecoder`.
        self.inter_weight = 0.0  # The intermediate losses' share of the CTC loss.

    def add_head(self, head: "Head") -> None:
        # A head without weights gets a private attribute, which leaves `self.ctc` to a subclass.
        attribute = head.name if head.state_dict() else f"_{head.name}_losses"
        if head.name in self.heads or hasattr(self, attribute):
            raise UserError(f"{type(head).__name__}: the name {head.name!r} is taken. Change it.")
        self.heads[head.name] = head
        self.add_module(attribute, head)

    @property
    def main_head(self) -> "Head":
        """The head that validation decodes with, as decoding does by default."""
        return next(head for head in self.heads.values() if head.has_search)

    def forward(self, features: Tensor, lengths: Tensor) -> Encoded:
        """Run on features (batch, frames, bins), whose lengths are at least 1 and on any device."""
        raise NotImplementedError

    def predict(self, features: Tensor, lengths: Tensor) -> Predictions:
        """Training calls this, where decoding calls `forward`."""
        raise NotImplementedError

    def description(self) -> dict[str, Any]:
        """The plain data from which a checkpoint rebuilds this model."""
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        """The options, by name, that must stay the same when a run resumes."""
        raise NotImplementedError

    def output_lengths(self, lengths: Lengths) -> Lengths:
        """The lengths after subsampling. It must be non-decreasing."""
        return lengths

    def min_input_frames(self, output_frames: np.ndarray) -> np.ndarray:
        """The fewest input frames for each number of output frames, found by bisection."""
        wanted, places = np.unique(output_frames, return_inverse=True)
        low, high = torch.ones(len(wanted), dtype=torch.long), torch.tensor(_MAX_INPUT_FRAMES)
        while (low < high).any():
            middle = (low + high) // 2
            is_enough = self.output_lengths(middle) >= torch.from_numpy(wanted)
            low, high = low.where(is_enough, middle + 1), middle.where(is_enough, high)
        return low.numpy()[places]

    def fit_features(self, frames: Tensor) -> None:
        """Called before training, with (frames, bins) sampled from the training set."""
        for module in self.modules():
            if isinstance(module, FeatureNorm):
                module.fit(frames)


class CtcModel(SpeechModel):
    """A user's whole model with a CTC output, named by `--model file.py:Class`.

    It is built as `Class(config, num_features, vocab_size, **settings)` with a `ModelConfig`, and
    defines `forward` and, if it subsamples, `output_lengths`. The task adds the CTC head, and the
    attention head if it sets `self.decoder`.
    """

    # The fields of the config that it reads. Other flags are refused; None takes all.
    options: ClassVar[tuple[str, ...] | None] = None
    needs_characters: ClassVar[bool] = False  # True trains on characters, whatever stage 2 made.

    @classmethod
    def inter_vocabularies(cls, config: Any) -> int:
        """The number of intermediate predictions with their own tokenizers: all of them, or none.

        If there are any, the class is also given the setting `inter_vocab_sizes`.
        """
        return 0

    def settings(self) -> dict[str, Any]:
        """Plain data beyond the config, which a checkpoint stores and passes back as keywords."""
        return {}

    def description(self) -> dict[str, Any]:
        return {"model_config": asdict(self.config), "model_settings": self.settings()}

    def identity(self) -> dict[str, Any]:
        values = asdict(self.config)
        return {name: values[name] for name in ("model", *(self.options or values))}

    def forward_with_inner(self, features: Tensor, lengths: Tensor) -> tuple[Encoded, list[Tensor]]:
        """Override this to add intermediate log-probabilities, over the same frames."""
        return self(features, lengths), []

    def predict(self, features: Tensor, lengths: Tensor) -> Predictions:
        (log_probs, hidden, mask), inner = self.forward_with_inner(features, lengths)
        return Predictions(logits=log_probs, hidden=hidden, mask=mask, inner_logits=inner)
