"""An ASR model made of any encoder and any heads."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nunatak.errors import UserError
from nunatak.models.base import Encoded, Lengths, Predictions, SpeechModel
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.base import CausalEncoder, Chunks, Encoder
from nunatak.models.encoders.registry import encoder_name
from nunatak.models.heads.inter_ctc import INNER_HEADS
from nunatak.models.layers import ctc_output, length_mask
from nunatak.text.tokenizer import Tokenizer


class AsrModel(SpeechModel):
    """An encoder with the CTC output layers and attention decoder that `config` asks for.

    `tokenizers` has the final tokenizer, then any intermediate ones. `attach_heads` adds the heads.
    """

    config: HeadsConfig

    def __init__(
        self, encoder: Encoder, config: HeadsConfig, tokenizers: Sequence[Tokenizer]
    ) -> None:
        super().__init__(config)
        if not isinstance(encoder, Encoder):
            raise UserError(
                f"{type(encoder).__name__} must be a subclass of nunatak.Encoder, which gives the "
                "heads its width and frame rate. See docs/changing-a-recipe.md."
            )
        self.encoder, vocab_size = encoder, tokenizers[0].vocab_size
        if config.has_ctc:
            self.output = ctc_output(encoder.dim, vocab_size, tokenizers[0].blank_id)
        if config.has_decoder:
            self.decoder = encoder.make_decoder(vocab_size, config)
        inner_class = INNER_HEADS.get(config.model)
        self.inner = inner_class(config, encoder, tokenizers) if inner_class else None
        self.inter_weight = self.inner.weight if self.inner else 0.0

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
        logits, rate = None, self.config.ctc_dropout
        if self.config.has_ctc:
            logits = self.output(F.dropout(hidden, rate) if rate and self.training else hidden)
        return Predictions(logits=logits, hidden=hidden, mask=mask, inner_logits=inner_logits)

    def forward(self, features: Tensor, lengths: Tensor) -> Encoded:
        predicted = self.predict(features, lengths, with_inner=False)
        log_probs = None if predicted.logits is None else predicted.log_probs
        return Encoded(log_probs=log_probs, hidden=predicted.hidden, mask=predicted.mask)

    def forward_chunks(
        self, features: Tensor, lengths: Tensor, state: Tensor, chunks: Chunks
    ) -> tuple[dict[str, Tensor], Tensor]:
        """One streaming step. Return their `hidden` states and any `log_probs`, and their state."""
        assert isinstance(self.encoder, CausalEncoder)
        after_layer = None
        if self.inner and self.inner.feeds_back:
            after_layer = self.inner.collector(self.output, [])
        hidden, state = self.encoder.forward_chunks(features, lengths, state, chunks, after_layer)
        outputs = {"hidden": hidden}
        if self.config.has_ctc:
            outputs["log_probs"] = self.output(hidden).float().log_softmax(dim=-1)
        return outputs, state
