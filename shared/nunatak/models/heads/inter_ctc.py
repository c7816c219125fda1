"""Intermediate CTC: predictions at inner encoder layers, each with its own CTC loss."""

from collections.abc import Sequence

from torch import Tensor, nn

from nunatak.errors import UserError
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.base import AfterLayer, Encoder
from nunatak.models.layers import ctc_output
from nunatak.text.tokenizer import Tokenizer


class InterCtc(nn.Module):
    """InterCTC: the final output layer is shared, in training only (Lee and Watanabe, 2021)."""

    feeds_back = False  # If true, decoding must compute the intermediate predictions too.
    default_levels = 1
    default_weight = 0.3

    def __init__(
        self, config: HeadsConfig, encoder: Encoder, tokenizers: Sequence[Tokenizer]
    ) -> None:
        super().__init__()
        self.layers = self.choose_layers(config, encoder, len(tokenizers) - 1)
        self.weight = config.inter_weight or self.default_weight

    @classmethod
    def choose_layers(cls, config: HeadsConfig, encoder: Encoder, levels: int) -> tuple[int, ...]:
        """The layers, counted from 1. By default `levels` of them cut the encoder into equal parts.

        If `levels` is 0, the paper's number is taken.
        """
        depth, layers = encoder.num_layers, config.inter_layers
        if depth < 2:
            raise UserError(
                f"--model {config.model} needs an encoder with inner layers, and this one offers "
                "none. Use --model ctc, a Conformer of two layers or more, or a Zipformer of two "
                "stacks or more."
            )
        if not layers:
            parts = min((levels or cls.default_levels) + 1, depth)
            return tuple(k * depth // parts for k in range(1, parts))
        if list(layers) != sorted(set(layers)) or layers[-1] >= depth:
            raise UserError(
                f"--inter-layers {','.join(map(str, layers))} must increase, and stay below the "
                f"encoder's {depth} layers."
            )
        return tuple(layers)

    def collector(self, output: nn.Module, logits: list[Tensor]) -> AfterLayer:
        """The encoder's `after_layer` callback. It appends each prediction to `logits`."""

        def after_layer(number: int, hidden: Tensor) -> Tensor:
            if number in self.layers:
                scores, hidden = self(len(logits), hidden, output)
                logits.append(scores)
            return hidden

        return after_layer

    def forward(self, level: int, hidden: Tensor, output: nn.Module) -> tuple[Tensor, Tensor]:
        """Return the logits at an inner layer, and the next layer's input."""
        return output(hidden), hidden


class SelfConditionedCtc(InterCtc):
    """Self-conditioned CTC: each prediction is fed back (Nozaki and Komatsu, 2021)."""

    feeds_back = True
    default_levels = 5
    default_weight = 0.5

    def __init__(
        self, config: HeadsConfig, encoder: Encoder, tokenizers: Sequence[Tokenizer]
    ) -> None:
        super().__init__(config, encoder, tokenizers)
        self.feedback = nn.Linear(tokenizers[0].vocab_size, encoder.dim)

    def forward(self, level: int, hidden: Tensor, output: nn.Module) -> tuple[Tensor, Tensor]:
        logits = output(hidden)
        return logits, hidden + self.feedback(logits.float().softmax(dim=-1))


class HierarchicalCtc(InterCtc):
    """HC-CTC: each level has its own vocabulary, output and feedback (Higuchi et al., 2022)."""

    feeds_back = True
    default_levels = 2

    def __init__(
        self, config: HeadsConfig, encoder: Encoder, tokenizers: Sequence[Tokenizer]
    ) -> None:
        super().__init__(config, encoder, tokenizers)
        inner = tokenizers[1:]
        self.inter_outputs = nn.ModuleList(
            ctc_output(encoder.dim, t.vocab_size, t.blank_id) for t in inner
        )
        self.feedbacks = nn.ModuleList(nn.Linear(t.vocab_size, encoder.dim) for t in inner)
        # By default every level counts as much as the final one.
        self.weight = config.inter_weight or len(inner) / len(tokenizers)

    def forward(self, level: int, hidden: Tensor, output: nn.Module) -> tuple[Tensor, Tensor]:
        logits = self.inter_outputs[level](hidden)
        return logits, hidden + self.feedbacks[level](logits.float().softmax(dim=-1))


INNER_HEADS: dict[str, type[InterCtc]] = {
    "inter_ctc": InterCtc,
    "sc_ctc": SelfConditionedCtc,
    "hc_ctc": HierarchicalCtc,
}
