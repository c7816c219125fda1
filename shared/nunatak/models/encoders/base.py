"""The encoder contract, which lets any head run on any encoder."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from nunatak.audio.fbank import SILENCE
from nunatak.models.base import Lengths
from nunatak.models.config import HeadsConfig
from nunatak.models.heads.attention import AttentionHead
from nunatak.models.heads.attention_decoder import AttentionDecoder
from nunatak.models.heads.base import Head

UNLIMITED = -1  # As a chunk size or a left context: the whole utterance.
# Intermediate CTC passes this to the encoder. It is called with a layer's number, from 1, and
# that layer's output, and it returns what the next layer should take.
AfterLayer = Callable[[int, Tensor], Tensor]


def unchanged(_number: int, hidden: Tensor) -> Tensor:
    """The `AfterLayer` of a model without intermediate CTC."""
    return hidden


class Encoder(nn.Module):
    """An encoder turns features and their lengths into hidden states and their lengths.

    A checkpoint rebuilds a subclass as `Class(config, num_features, **settings)`, where `config`
    is an instance of its `Config`. Padding must not change any real frame's
    output, one frame must be enough input, and every parameter must take part in every batch.
    """

    Config: ClassVar[type]  # A dataclass of the encoder's sizes, which declares its flags.
    needs_characters: ClassVar[bool] = False  # True trains on characters, whatever stage 2 made.
    decoder_head: ClassVar[Callable[..., Head]] = AttentionHead  # Runs `make_decoder`'s module.
    max_input_frames: int | None = None  # Training and validation leave out longer cuts.
    has_balancers = False  # True also gives a transducer's predictor its Balancers.

    def __init__(self, config: Any, dim: int, num_layers: int = 0) -> None:
        """`dim` is the width of the hidden states.

        An encoder that gives `num_layers` supports intermediate CTC. Its `forward` must then take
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
        """The lengths after subsampling. It must be non-decreasing."""
        return lengths

    def follow_training(self, step: Tensor, step_seconds: float) -> None:
        """Called before each training batch, to advance any schedules.

        `step` lies on the device. A step holds at most `step_seconds` of audio, over all ranks.
        """

    def make_decoder(self, vocab_size: int, heads: HeadsConfig) -> nn.Module:
        """The attention decoder that goes with this encoder."""
        return AttentionDecoder(vocab_size, self.dim, heads)

    def identity(self) -> dict[str, Any]:
        """The options, by name, that must stay the same when a run resumes."""
        return asdict(self.config)

    def settings(self) -> dict[str, Any]:
        """Plain data beyond the config, which a checkpoint keeps and hands back as keywords."""
        return {}


class Chunks(NamedTuple):
    """How a causal encoder consumes a stream."""

    size: int  # --chunk-size
    left_frames: int  # --left-context-frames
    shift: int  # Feature frames per chunk.
    lookahead: int  # Feature frames that a step needs after its last chunk.
    tail: int  # Feature frames of silence appended to the stream.
    tail_value: float = SILENCE  # Every bin of those frames has this value.


class CausalEncoder(Encoder):
    """An encoder that can also run streaming, a few chunks at a time.

    Its steps' outputs, joined, must equal what `forward` gives under the same `limit_context`.
    """

    is_causal = True  # A class that is causal only with some of its options sets this for each.

    def limit_context(self, chunk_size: int | None, left_frames: int | None) -> dict[str, int]:
        """Set the chunks of `forward` outside training, and return the limits now in force."""
        raise NotImplementedError

    def live_chunks(self, chunk_size: int | None, left_frames: int | None) -> Chunks:
        """The chunks of a stream. None chooses a default, and a value of no limit is refused."""
        raise NotImplementedError

    def latency_frames(self, chunk_size: int) -> int:
        """The algorithmic latency in feature frames: one chunk and its lookahead."""
        raise NotImplementedError

    def initial_state(self, chunks: Chunks) -> Tensor:
        """The (1, values) caches at the start of a stream, which must all be zero."""
        raise NotImplementedError

    def forward_chunks(
        self,
        features: Tensor,
        lengths: Tensor,
        state: Tensor,
        chunks: Chunks,
        after_layer: AfterLayer | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden states of each stream's next chunks, and the state after them.

        `features` has whole chunks and the lookahead. Only a stream whose tail ends in them may
        have a length short of that, and it must still have an output frame to come.
        """
        raise NotImplementedError


def causal_encoder(model: nn.Module) -> CausalEncoder | None:
    encoder = getattr(model, "encoder", None)
    return encoder if isinstance(encoder, CausalEncoder) and encoder.is_causal else None
