"""The Zipformer's options, under icefall's names. Reading them needs no torch."""

import math
from dataclasses import dataclass

from nunatak.config import flag, option
from nunatak.errors import UserError

MAX_LIVE_FRAMES = 4096  # Bounds a stream's chunk and its left context, and so its memory.
UNLIMITED = -1  # As a chunk size or a left context, this means the whole utterance.
OUTPUT_DOWNSAMPLING = 2  # From the stacks' 50 Hz to the output's 25 Hz.
# These options change no weight's shape, so a fine-tuning run may set them anew.
TRAINING_ONLY = {
    "regularizer_steps",
    "balancers",
    "ref_duration",
    "chunk_size",
    "left_context_frames",
    "tail_frames",
    "train_on_tail",
}
PER_STACK = (
    "num_encoder_layers",
    "encoder_dim",
    "encoder_unmasked_dim",
    "feedforward_dim",
    "num_heads",
    "query_head_dim",
    "value_head_dim",
    "pos_head_dim",
    "cnn_module_kernel",
)


@dataclass(frozen=True, kw_only=True)
class StackSizes:
    """One stack's values of the options that have a value for each stack."""

    downsampling_factor: int
    num_encoder_layers: int
    encoder_dim: int
    encoder_unmasked_dim: int
    feedforward_dim: int
    num_heads: int
    query_head_dim: int
    value_head_dim: int
    pos_head_dim: int
    cnn_module_kernel: int


def _listed(values: tuple[int, ...]) -> str:
    return ",".join(map(str, values))


def check_chunk_sizes(
    chunk_sizes: tuple[int, ...], left_contexts: tuple[int, ...], factors: tuple[int, ...]
) -> None:
    """A chunk must hold a whole number of frames in every stack, and at the output."""
    unit = math.lcm(OUTPUT_DOWNSAMPLING, *factors)
    if not chunk_sizes or any(n != UNLIMITED and (n < 1 or n % unit) for n in chunk_sizes):
        raise UserError(
            f"--chunk-size {_listed(chunk_sizes)} does not fit --downsampling-factor "
            f"{_listed(factors)}. Use multiples of {unit}, or -1 for the whole utterance."
        )
    if not left_contexts or min(left_contexts) < UNLIMITED:
        raise UserError("--left-context-frames needs numbers of frames, or -1 for no limit.")


@dataclass(frozen=True, kw_only=True)
class ZipformerConfig:
    """The Zipformer encoder. A list has a value for each stack, or one value for all of them.

    The defaults are icefall's medium size.
    """

    downsampling_factor: tuple[int, ...] = option(
        (1, 2, 4, 8, 4, 2), "Downsampling of each stack, from 50 Hz.", at_least=1
    )
    num_encoder_layers: tuple[int, ...] = option(
        (2, 2, 3, 4, 3, 2), "Layers per stack.", at_least=1
    )
    encoder_dim: tuple[int, ...] = option(
        (192, 256, 384, 512, 384, 256), "Dimension per stack.", at_least=4
    )
    encoder_unmasked_dim: tuple[int, ...] = option(
        (192, 192, 256, 256, 256, 192), "Channels exempt from feature masking.", at_least=1
    )
    feedforward_dim: tuple[int, ...] = option(
        (512, 768, 1024, 1536, 1024, 768), "Feed-forward dimension per stack.", at_least=2
    )
    num_heads: tuple[int, ...] = option(
        (4, 4, 4, 8, 4, 4), "Attention heads per stack.", at_least=1
    )
    query_head_dim: tuple[int, ...] = option((32,), "Query dimension per head.", at_least=1)
    value_head_dim: tuple[int, ...] = option((12,), "Value dimension per head.", at_least=1)
    pos_head_dim: tuple[int, ...] = option((4,), "Position dimension per head.", at_least=1)
    pos_dim: int = option(48, "Relative position encoding dimension; even.", at_least=2)
    cnn_module_kernel: tuple[int, ...] = option(
        (31, 31, 15, 15, 15, 31), "Convolution kernel size per stack; odd.", at_least=1
    )
    subsampling_channels: int = option(128, "Subsampling channels.", at_least=1)

    causal: bool = option(False, "Train a streaming model. Implies --encoder zipformer.")
    chunk_size: tuple[int, ...] = option(
        (16, 32, 64, UNLIMITED),
        "Chunk sizes sampled per batch, in 20 ms frames; -1 is unlimited.",
        at_least=UNLIMITED,
    )
    left_context_frames: tuple[int, ...] = option(
        (64, 128, 256, UNLIMITED),
        "Left contexts sampled per batch, in 20 ms frames; -1 is unlimited.",
        at_least=UNLIMITED,
    )
    tail_frames: int = option(
        16,
        "Tail padding that lets a causal model emit its last word, in 20 ms frames.",
        at_least=0,
        at_most=500,
    )
    train_on_tail: bool = option(True, "Add --tail-frames in training too, unlike icefall.")

    dropout: float = option(0.1, "Dropout rate.", at_least=0, at_most=0.9)
    regularizer_steps: int = option(
        20_000, "Steps over which the regularisation decays.", at_least=0
    )
    balancers: bool = option(
        False, "Apply icefall's Balancer and Whiten, also to the RNN-T predictor."
    )
    ref_duration: float | None = option(
        None, "Reference batch duration for those steps, in seconds.", at_least=1
    )

    attention_decoder_dim: int = option(512, "Attention decoder dimension; even.", at_least=2)
    attention_decoder_attention_dim: int = option(512, "Its attention dimension.", at_least=1)
    attention_decoder_num_heads: int = option(8, "Its attention heads.", at_least=1)
    attention_decoder_feedforward_dim: int = option(2048, "Its feed-forward dimension.", at_least=1)

    def __post_init__(self) -> None:
        count = len(self.downsampling_factor)
        if not count:
            raise UserError("--downsampling-factor needs a value for each stack, such as 1,2,4,2.")
        for name in PER_STACK:
            values = getattr(self, name)
            if len(values) not in (1, count):
                raise UserError(
                    f"{flag(name)} {_listed(values)} has {len(values)} values, and "
                    f"--downsampling-factor {_listed(self.downsampling_factor)} makes {count} "
                    "stacks. Give a value for each stack, or one for all."
                )
        if any(kernel % 2 == 0 for kernel in self.cnn_module_kernel):
            raise UserError(f"--cnn-module-kernel {_listed(self.cnn_module_kernel)} must be odd.")
        if min(self.feedforward_dim) < 2:
            raise UserError(f"--feedforward-dim {_listed(self.feedforward_dim)} must be 2 or more.")
        for name in ("pos_dim", "attention_decoder_dim"):
            if getattr(self, name) % 2:
                raise UserError(f"{flag(name)} {getattr(self, name)} must be even.")
        if self.attention_decoder_attention_dim % self.attention_decoder_num_heads:
            raise UserError(
                f"--attention-decoder-attention-dim {self.attention_decoder_attention_dim} must be "
                f"a multiple of --attention-decoder-num-heads {self.attention_decoder_num_heads}."
            )
        if any(stack.encoder_unmasked_dim > stack.encoder_dim for stack in self.stacks):
            raise UserError(
                f"--encoder-unmasked-dim {_listed(self.encoder_unmasked_dim)} exceeds "
                f"--encoder-dim {_listed(self.encoder_dim)} in a stack. Lower it."
            )
        if self.causal:
            check_chunk_sizes(self.chunk_size, self.left_context_frames, self.downsampling_factor)

    @property
    def stacks(self) -> list[StackSizes]:
        lists = {name: getattr(self, name) for name in PER_STACK}
        return [
            StackSizes(
                downsampling_factor=factor,
                **{name: values[index if len(values) > 1 else 0] for name, values in lists.items()},
            )
            for index, factor in enumerate(self.downsampling_factor)
        ]

    def idle_options(self, *, has_decoder: bool) -> list[str]:
        """The options that have no effect. Its attention decoder has its own number of heads."""
        causal_only = ["chunk_size", "left_context_frames", "tail_frames", "train_on_tail"]
        names = ["nhead"] if self.causal else ["nhead", *causal_only]
        return names if has_decoder else [*names, *DECODER_OPTIONS]


DECODER_OPTIONS = [name for name in vars(ZipformerConfig) if name.startswith("attention_decoder")]
