"""A speech recogniser: any encoder, with the heads that the flags ask for on top of it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nunatak.errors import UserError
from nunatak.models.base import CtcModel, Encoded, Lengths, Predictions
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.base import CausalEncoder, Chunks, Encoder
from nunatak.models.encoders.registry import encoder_name
from nunatak.models.heads.attention_decoder import AttentionDecoder
from nunatak.models.heads.inter_ctc import INNER_HEADS
from nunatak.models.heads.transducer import Transducer
from nunatak.models.layers import ctc_output, length_mask


class AsrModel(CtcModel):
    """An encoder with a CTC output or a transducer or both, and perhaps further heads.

    `vocab_sizes` has the size of the final vocabulary, and then those of any inner ones.
    """

    config: HeadsConfig

    def __init__(self, encoder: Encoder, config: HeadsConfig, vocab_sizes: Sequence[int]) -> None:
        super().__init__(config)
        if not isinstance(encoder, Encoder):
            raise UserError(
                f"{type(encoder).__name__} must be a subclass of nunatak.Encoder, which tells the "
                "heads its width and its frame rate. See docs/changing-a-recipe.md."
            )
        self.encoder = encoder
        if config.has_ctc:
            self.output = ctc_output(encoder.dim, vocab_sizes[0])
        if config.has_decoder:
            own = encoder.make_decoder(vocab_sizes[0], config)
            self.decoder = own or AttentionDecoder(vocab_sizes[0], encoder.dim, config)
        inner_class = INNER_HEADS.get(config.model)
        self.inner = inner_class(config, encoder, vocab_sizes) if inner_class else None
        self.inter_weight = self.inner.weight if self.inner else 0.0
        self.transducer: Transducer | None = None
        if config.use_transducer:
            self.transducer = Transducer(
                encoder.dim, vocab_sizes[0], config, has_balancers=encoder.has_balancers
            )

    @property
    def heads(self) -> tuple[str, ...]:
        others = super().heads if self.config.has_ctc else ()
        return others if self.transducer is None else (*others, "transducer")

    def description(self) -> dict[str, Any]:
        encoder = {
            "name": encoder_name(type(self.encoder)),
            "config": asdict(self.encoder.config),
            "settings": self.encoder.settings(),
        }
        return {"model_config": asdict(self.config), "encoder": encoder}

    def identity(self) -> dict[str, Any]:
        heads = {name: getattr(self.config, name) for name in self.config.options_in_use}
        heads["use_ctc"] = self.config.has_ctc
        if self.inner:
            heads["inter_layers"] = self.inner.layers
        return heads | self.encoder.identity() | {"encoder": encoder_name(type(self.encoder))}

    def output_lengths(self, lengths: Lengths) -> Lengths:
        return self.encoder.output_lengths(lengths)

    def predict(self, features: Tensor, lengths: Tensor, with_inner: bool = True) -> Predictions:
        lengths = lengths.to(features.device, non_blocking=True)
        inner_logits: list[Tensor] = []
        if self.inner and (with_inner or self.inner.feeds_back):
            after_layer = self.inner.collector(self.output, inner_logits)
            hidden, lengths = self.encoder(features, lengths, after_layer)
        else:
            hidden, lengths = self.encoder(features, lengths)
        mask = length_mask(lengths, hidden.size(1))
        logits, rate = hidden[:, :, :0], self.config.ctc_dropout
        if self.config.has_ctc:
            logits = self.output(F.dropout(hidden, rate) if rate and self.training else hidden)
        return Predictions(logits=logits, hidden=hidden, mask=mask, inner_logits=inner_logits)

    def forward(self, features: Tensor, lengths: Tensor) -> Encoded:
        predicted = self.predict(features, lengths, with_inner=False)
        return Encoded(log_probs=predicted.log_probs, hidden=predicted.hidden, mask=predicted.mask)

    def forward_chunks(
        self, features: Tensor, lengths: Tensor, state: Tensor, chunks: Chunks
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Step live streams. Return their `hidden` states and any `log_probs`, and their state."""
        assert isinstance(self.encoder, CausalEncoder)
        after_layer = None
        if self.inner and self.inner.feeds_back:
            after_layer = self.inner.collector(self.output, [])
        hidden, state = self.encoder.forward_chunks(features, lengths, state, chunks, after_layer)
        outputs = {"hidden": hidden}
        if self.config.has_ctc:
            outputs["log_probs"] = self.output(hidden).float().log_softmax(dim=-1)
        return outputs, state
