"""The contract that every encoder keeps, so that any head can sit on it."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from nunatak.models.base import Lengths
from nunatak.models.config import HeadsConfig

# An inner CTC head passes this to the encoder. It is called with a layer's number, from 1, and
# that layer's output, and it returns what the next layer should take.
AfterLayer = Callable[[int, Tensor], Tensor]


def unchanged(_number: int, hidden: Tensor) -> Tensor:
    """The `AfterLayer` of a model with no inner head."""
    return hidden


class Encoder(nn.Module):
    """An encoder turns features and their lengths into hidden states and their lengths.

    A checkpoint rebuilds a subclass as `Class(config, num_features, **settings)`, where `config`
    is an instance of its `Config`. What lies in the padding must not change any real frame's
    output, one frame must be enough input, and every parameter must take part in every batch.
    """

    Config: ClassVar[type]  # This dataclass holds the encoder's sizes, and declares its flags.
    needs_characters: ClassVar[bool] = False  # True trains on characters, whatever stage 2 made.
    is_causal = False  # If this is true, no frame sees a later chunk, and `limit_context` works.

    def __init__(self, config: Any, dim: int, num_layers: int = 0) -> None:
        """`dim` is the width of the hidden states.

        An encoder that gives `num_layers` can carry inner CTC losses. Its `forward` must then take
        an `AfterLayer` as a third argument, and call it after each of those layers.
        """
        super().__init__()
        self.config, self.dim, self.num_layers = config, dim, num_layers

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, frames, bins) to (batch, output frames, dim), and return the new lengths.

        `lengths` is (batch,), and lies on the same device as the features.
        """
        raise NotImplementedError

    def output_lengths(self, lengths: Lengths) -> Lengths:
        """The number of output frames for so many input frames. More input never gives fewer."""
        return lengths

    def follow_training(self, step: Tensor, step_seconds: float) -> None:
        """The task calls this before each training batch, for the sake of any schedules.

        `step` lies on the device. A step holds at most `step_seconds` of audio, over all ranks.
        """

    def limit_context(self, chunk_size: int | None, left_frames: int | None) -> dict[str, int]:
        """Set a causal encoder's chunks outside training, and return the limits now in force."""
        raise NotImplementedError

    def make_decoder(self, vocab_size: int, heads: HeadsConfig) -> nn.Module | None:
        """An attention decoder of the encoder's own kind, or None for the usual one."""
        return None

    def settings(self) -> dict[str, Any]:
        """Plain data beyond the config, which a checkpoint keeps and hands back as keywords."""
        return {}


class CausalEncoder(Encoder):
    """An encoder that can also run on live audio, one chunk at a time.

    Its chunks' outputs, joined, must equal what `forward` gives for the whole utterance.
    """

    def initial_state(self, rows: int) -> list[Tensor]:
        """Return the caches of `rows` streams that have heard nothing, each with a row a stream."""
        raise NotImplementedError

    def forward_chunk(self, features: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the hidden states of the next (rows, frames, bins), and the state after them."""
        raise NotImplementedError
