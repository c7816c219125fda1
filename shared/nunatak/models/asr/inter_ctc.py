"""Conformers that also predict tokens at inner layers, each with a CTC loss of its own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from nunatak.errors import UserError
from nunatak.models.asr.ctc import ConformerCtc
from nunatak.models.base import Encoded
from nunatak.models.config import ModelConfig
from nunatak.models.layers import ctc_output


class InterCtc(ConformerCtc):
    """Lee and Watanabe (2021): inner layers share the output layer, and only in training."""

    options = (*ConformerCtc.options, "inter_layers", "inter_weight")
    default_levels = 1
    default_weight = 0.3

    def __init__(self, config: ModelConfig, num_features: int, vocab_size: int) -> None:
        super().__init__(config, num_features, vocab_size)
        self.inter_layers = self.chosen_layers(config)
        weight = config.inter_weight
        self.inter_weight = self._default_weight() if weight is None else weight

    @classmethod
    def chosen_layers(cls, config: ModelConfig, levels: int | None = None) -> tuple[int, ...]:
        """Counted from 1. By default up to `levels` of them cut the encoder into equal parts."""
        depth = config.num_encoder_layers
        if depth < 2:
            raise UserError(f"--model {config.model} needs --num-encoder-layers 2 or more.")
        layers = config.inter_layers
        if not layers:
            parts = min((levels or cls.default_levels) + 1, depth)
            return tuple(k * depth // parts for k in range(1, parts))
        if list(layers) != sorted(set(layers)) or layers[-1] >= depth:
            raise UserError(
                f"--inter-layers {','.join(map(str, layers))} must rise, and stay below "
                f"--num-encoder-layers {depth}."
            )
        return tuple(layers)

    def _default_weight(self) -> float:
        return self.default_weight

    def _predict(self, level: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities at an inner layer, and the next layer's input."""
        return self.output(x).float().log_softmax(dim=-1), x

    def forward_with_inner(self, features: Tensor, lengths: Tensor) -> tuple[Encoded, list[Tensor]]:
        x, rotation, mask = self._embed(features, lengths)
        inner: list[Tensor] = []
        for number, layer in enumerate(self.layers, 1):
            x = layer(x, rotation, mask)
            if number in self.inter_layers:
                log_probs, x = self._predict(len(inner), x)
                inner.append(log_probs)
        return Encoded(self.output(x).float().log_softmax(dim=-1), x, mask), inner


class _Conditioned(InterCtc):
    """Inner predictions change the layers above, so decoding makes them too."""

    def forward(self, features: Tensor, lengths: Tensor) -> Encoded:
        return self.forward_with_inner(features, lengths)[0]


class SelfConditionedCtc(_Conditioned):
    """Nozaki and Komatsu (2021): one shared layer adds each inner prediction to the encoder."""

    default_levels = 5
    default_weight = 0.5

    def __init__(self, config: ModelConfig, num_features: int, vocab_size: int) -> None:
        super().__init__(config, num_features, vocab_size)
        self.feedback = nn.Linear(vocab_size, config.attention_dim)

    def _predict(self, level: int, x: Tensor) -> tuple[Tensor, Tensor]:
        log_probs, x = super()._predict(level, x)  # a Conformer layer ends in a norm already
        return log_probs, x + self.feedback(log_probs.exp())


class HierarchicalCtc(_Conditioned):
    """Higuchi et al. (2022): each inner layer has its own vocabulary, output and feedback."""

    default_levels = 2

    def __init__(
        self,
        config: ModelConfig,
        num_features: int,
        vocab_size: int,
        inter_vocab_sizes: Sequence[int],
    ) -> None:
        super().__init__(config, num_features, vocab_size)
        dim, self._sizes = config.attention_dim, list(inter_vocab_sizes)
        self.inter_outputs = nn.ModuleList(ctc_output(dim, size) for size in self._sizes)
        self.feedbacks = nn.ModuleList(nn.Linear(size, dim) for size in self._sizes)

    @classmethod
    def inter_vocabularies(cls, config: ModelConfig) -> int:
        return len(cls.chosen_layers(config))

    def settings(self) -> dict[str, Any]:
        return {"inter_vocab_sizes": self._sizes}

    def _default_weight(self) -> float:
        return len(self.inter_layers) / (len(self.inter_layers) + 1)  # all levels count alike

    def _predict(self, level: int, x: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.inter_outputs[level](x).float().log_softmax(dim=-1)
        return log_probs, x + self.feedbacks[level](log_probs.exp())
