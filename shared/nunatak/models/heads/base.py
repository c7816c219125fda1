"""The head contract: losses, greedy search and export on top of an encoder's output."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from torch import Tensor, nn

from nunatak.data.batching.batch import Batch
from nunatak.data.index import TokenCounts
from nunatak.models.base import Predictions

# What an exported encoder takes: whole utterances' features, a stream's chunks, or samples.
# NeMo's features are (batch, bins, frames).
OnnxInput = Literal["features", "NeMo features", "chunks", "samples"]


class OnnxStep(NamedTuple):
    """An ONNX file that a search calls for each token, such as a joiner."""

    name: str
    function: Callable[..., Tensor]
    make_inputs: Callable[[int], dict[str, Tensor]]  # Test inputs by name, given the batch size.
    output: str
    metadata: Mapping[str, Any]
    gives_tokens: bool  # True if the output's last axis is the vocabulary.


class OnnxExport(NamedTuple):
    """A head's ONNX files: one with the encoder and the head's per-frame part, and its steps."""

    name: str  # The first file's name, without `.onnx`.
    outputs: tuple[str, str]  # The names of that file's output and of its lengths.
    # Computes that output, (batch, frames, values), from the model's `hidden` and `log_probs`.
    read: Callable[[Mapping[str, Tensor]], Tensor]
    # For each supported input, the `model_type` in the file's metadata, which sherpa-onnx reads.
    model_types: Mapping[OnnxInput, str] = {"features": "custom"}
    sherpa_calls: Mapping[OnnxInput, str] = {}  # Logged, to show how sherpa-onnx opens the files.
    steps: Sequence[OnnxStep] = ()
    gives_tokens: bool = True


class Head(nn.Module):
    """An output of an ASR model. docs/reference/new-head.md has a complete example.

    A recipe's subclass is built as `Class(config, dim, tokenizer)`, where `config` is an instance
    of its `Config` and `dim` is the encoder's width. In the methods, `lengths` is the number of
    encoder frames in each row. It is on the CPU, except inside a CUDA graph.
    """

    name: ClassVar[str]  # The key in `model.heads`, and the prefix of its weights.
    Config: ClassVar[type]  # A dataclass of its sizes, which declares its flags.
    why_no_graph = ""  # Why a CUDA graph cannot capture `losses`, if it cannot.
    max_tokens: int | None = None  # Training and validation leave out longer transcripts.
    has_joined_cuts = False  # The task sets this under --join-seconds.

    def __init__(self, config: Any, loss_weights: Mapping[str, float]) -> None:
        """`loss_weights` names the losses in the order in which they are summed."""
        super().__init__()
        self.config = config
        self.loss_weights = {name: weight for name, weight in loss_weights.items() if weight}

    def losses(self, batch: Batch, predicted: Predictions, lengths: Tensor) -> dict[str, Tensor]:
        """Each loss in `loss_weights`, as a (rows,) tensor."""
        raise NotImplementedError

    def counts(self, batch: Batch) -> dict[str, float]:
        """The normaliser of each loss that is not normalised by the number of tokens."""
        return {}

    def ramps(self, step: Tensor) -> dict[str, Tensor]:
        """A factor for each loss whose weight changes with the step. See `Task.ramps`."""
        return {}

    def min_frames(self, counts: TokenCounts) -> np.ndarray:
        """The fewest encoder frames for each cut's transcript. Training skips shorter cuts."""
        return counts.tokens

    def greedy_search(self, predicted: Predictions, lengths: Tensor) -> list[list[int]]:
        """The token ids of each row. A head that only adds an auxiliary loss leaves this out."""
        raise NotImplementedError

    def validation_search(
        self, batch: Batch, predicted: Predictions, lengths: Tensor
    ) -> list[list[int]]:
        """`greedy_search`, for a head that takes a prompt from the batch, such as the language."""
        return self.greedy_search(predicted, lengths)

    def languages(self, predicted: Predictions, lengths: Tensor) -> list[dict[str, float]]:
        """Each row's probability of each language, if the tokenizer is multilingual."""
        raise NotImplementedError

    def export(self) -> OnnxExport | None:
        """The head's ONNX files, or None if it has none."""
        return None

    @property
    def has_search(self) -> bool:
        return type(self).greedy_search is not Head.greedy_search

    @property
    def zero_infinity(self) -> bool:
        """Whether a transcript that is too long for its frames costs 0, and not infinity.

        Training skips such cuts, so there an infinity is a fault, unless joining cuts caused it.
        """
        return not self.training or self.has_joined_cuts
