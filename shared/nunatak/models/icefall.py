"""The Conformer of icefall's conformer_ctc recipes, for checkpoints imported from there."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.base import CtcModel, Encoded, Lengths
from nunatak.models.config import ModelConfig
from nunatak.models.icefall_layers import (
    SUBSAMPLING_REACH,
    Decoder,
    EncoderLayer,
    FixedNorm,
    UnpaddedSubsampling,
    interleaved_sinusoids,
)
from nunatak.models.layers import ctc_output, length_mask, position_angles


class IcefallConformer(CtcModel):
    options = (
        *("attention_dim", "nhead", "feedforward_dim", "num_encoder_layers", "cnn_module_kernel"),
        *("dropout", "att_rate", "num_decoder_layers"),
    )

    def __init__(
        self,
        config: ModelConfig,
        num_features: int,
        vocab_size: int,
        feature_scale: float | None = None,  # None normalises the features instead
        has_convolution_norm: bool = True,
    ) -> None:
        super().__init__(config)
        self._feature_scale, self._has_convolution_norm = feature_scale, has_convolution_norm
        dim, dropout = config.attention_dim, config.dropout
        shape = dim, config.nhead, config.feedforward_dim
        self.feature_norm = FixedNorm(num_features) if feature_scale is None else nn.Identity()
        self.subsampling = UnpaddedSubsampling(num_features, dim)
        self.layers = nn.ModuleList(
            EncoderLayer(*shape, config.cnn_module_kernel, dropout, has_convolution_norm)
            for _ in range(config.num_encoder_layers)
        )
        self.norm = nn.LayerNorm(dim)
        self.output = ctc_output(dim, vocab_size)
        if config.att_rate:
            self.decoder = Decoder(vocab_size, *shape, config.num_decoder_layers, dropout)

    def settings(self) -> dict[str, Any]:
        return {
            "feature_scale": self._feature_scale,
            "has_convolution_norm": self._has_convolution_norm,
        }

    def output_lengths(self, lengths: Lengths) -> Lengths:
        # icefall cannot take fewer than 7 frames; here they are padded, and give one.
        return (lengths - 3) // 4 * (lengths >= SUBSAMPLING_REACH) + (lengths < SUBSAMPLING_REACH)

    def forward(self, features: Tensor, lengths: Tensor) -> Encoded:
        lengths, dim = lengths.to(features.device, non_blocking=True), self.config.attention_dim
        x = self.feature_norm(features) * (self._feature_scale or 1.0)
        x = torch.where(length_mask(lengths, x.size(1))[:, :, None], x, 0)
        x = self.subsampling(F.pad(x, (0, 0, 0, SUBSAMPLING_REACH - 1))) * dim**0.5
        x = x[:, : self.output_lengths(features.size(1))]
        mask = length_mask(self.output_lengths(lengths), x.size(1))
        angles = position_angles(x.size(1), dim, x.device)
        distances = interleaved_sinusoids(torch.cat([-angles[1:].flip(0), angles]))
        for layer in self.layers:
            x = layer(x, distances, mask)
        x = self.norm(x)
        return Encoded(self.output(x).float().log_softmax(dim=-1), x, mask)
