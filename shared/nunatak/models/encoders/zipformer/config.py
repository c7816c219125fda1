"""The Zipformer's options, under icefall's names. Reading them needs no torch."""

import math
from dataclasses import dataclass

from nunatak.config import flag, option
from nunatak.errors import UserError

MOST_LIVE_FRAMES = 4096  # This bounds a stream's chunk and its left context, and so its memory.
UNLIMITED = -1  # As a chunk size or a left context, this means the whole utterance.
OUTPUT_DOWNSAMPLING = 2  # The stacks pass on 50 frames a second, and the encoder gives out 25.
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
        (1, 2, 4, 8, 4, 2), "Each stack runs at 50 frames a second over this.", at_least=1
    )
    num_encoder_layers: tuple[int, ...] = option((2, 2, 3, 4, 3, 2), "The layers.", at_least=1)
    encoder_dim: tuple[int, ...] = option(
        (192, 256, 384, 512, 384, 256), "The width of each stack.", at_least=4
    )
    encoder_unmasked_dim: tuple[int, ...] = option(
        (192, 192, 256, 256, 256, 192), "Training never masks so many channels.", at_least=1
    )
    feedforward_dim: tuple[int, ...] = option(
        (512, 768, 1024, 1536, 1024, 768), "The middle feed-forward module's width.", at_least=2
    )
    num_heads: tuple[int, ...] = option((4, 4, 4, 8, 4, 4), "The attention heads.", at_least=1)
    query_head_dim: tuple[int, ...] = option((32,), "The width of a head's queries.", at_least=1)
    value_head_dim: tuple[int, ...] = option((12,), "The width of a head's values.", at_least=1)
    pos_head_dim: tuple[int, ...] = option((4,), "The width of a head's positions.", at_least=1)
    pos_dim: int = option(48, "The even width of the relative positions' encoding.", at_least=2)
    cnn_module_kernel: tuple[int, ...] = option(
        (31, 31, 15, 15, 15, 31), "The odd number of frames in a convolution.", at_least=1
    )
    subsampling_channels: int = option(128, "The channels of the subsampling.", at_least=1)

    causal: bool = option(False, "Train on chunks, in which no frame sees a later chunk.")
    chunk_size: tuple[int, ...] = option(
        (16, 32, 64, UNLIMITED),
        "With --causal, each batch draws one of these, in frames of 20 ms. -1 is no limit.",
        at_least=UNLIMITED,
    )
    left_context_frames: tuple[int, ...] = option(
        (64, 128, 256, UNLIMITED),
        "With --causal, each batch draws how far attention sees before a chunk. -1 is no limit.",
        at_least=UNLIMITED,
    )
    tail_frames: int = option(
        16,
        "With --causal, the model always hears so many frames of silence after an utterance, in "
        "which it can still give out the last word.",
        at_least=0,
        at_most=500,
    )
    train_on_tail: bool = option(
        True, "Add --tail-frames in training too. icefall adds them only when it decodes."
    )

    dropout: float = option(0.1, "The dropout rate.", at_least=0, at_most=0.9)
    regularizer_steps: int = option(
        20_000, "The regularisers start strong, and relax over so many steps.", at_least=0
    )
    balancers: bool = option(
        False, "Apply icefall's Balancer and Whiten, also to a transducer's predictor."
    )
    ref_duration: float | None = option(
        None, "Count those steps as if each held so many seconds of audio.", at_least=1
    )

    attention_decoder_dim: int = option(512, "The even width of --att-rate's decoder.", at_least=2)
    attention_decoder_attention_dim: int = option(512, "The width of its attention.", at_least=1)
    attention_decoder_num_heads: int = option(8, "The number of its heads.", at_least=1)
    attention_decoder_feedforward_dim: int = option(2048, "Its feed-forward width.", at_least=1)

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
        """The fields that have no effect with the other choices."""
        causal_only = ["chunk_size", "left_context_frames", "tail_frames", "train_on_tail"]
        names = [] if self.causal else causal_only
        return names if has_decoder else [*names, *DECODER_OPTIONS]


DECODER_OPTIONS = [name for name in vars(ZipformerConfig) if name.startswith("attention_decoder")]
