"""The Conformer with a CTC output."""

from typing import ClassVar

from torch import Tensor, nn

from nunatak.models.asr.attention_decoder import AttentionDecoder
from nunatak.models.base import CtcModel, Encoded, Lengths, divide_up
from nunatak.models.config import ModelConfig
from nunatak.models.encoders.conformer import ConformerLayer, Subsampling
from nunatak.models.layers import FeatureNorm, Rotation, ctc_output, length_mask, rotary_positions


class ConformerCtc(CtcModel):
    """A Conformer with a CTC output and, if `att_rate` is set, an attention decoder."""

    options: ClassVar[tuple[str, ...]] = (
        *("attention_dim", "nhead", "feedforward_dim", "num_encoder_layers", "cnn_module_kernel"),
        *("subsampling_factor", "subsampling_channels", "dropout", "att_rate"),
        "num_decoder_layers",
    )

    def __init__(self, config: ModelConfig, num_features: int, vocab_size: int) -> None:
        super().__init__(config)
        dim, heads, hidden_dim = config.attention_dim, config.nhead, config.feedforward_dim
        self.feature_norm = FeatureNorm(num_features)
        self.subsampling = Subsampling(
            num_features, config.subsampling_channels, dim, config.subsampling_factor
        )
        self.layers = nn.ModuleList(
            ConformerLayer(dim, heads, hidden_dim, config.cnn_module_kernel, config.dropout)
            for _ in range(config.num_encoder_layers)
        )
        self.output = ctc_output(dim, vocab_size)
        if config.att_rate:
            self.decoder = AttentionDecoder(
                vocab_size, dim, heads, hidden_dim, config.num_decoder_layers, config.dropout
            )

    def output_lengths(self, lengths: Lengths) -> Lengths:
        return divide_up(lengths, self.config.subsampling_factor)

    def _embed(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Rotation, Tensor]:
        """The first layer's arguments."""
        lengths = lengths.to(features.device, non_blocking=True)
        x = self.subsampling(self.feature_norm(features), lengths)
        mask = length_mask(self.output_lengths(lengths), x.size(1))
        return x, rotary_positions(x.size(1), x.size(2) // self.config.nhead, x.device), mask

    def forward(self, features: Tensor, lengths: Tensor) -> Encoded:
        x, rotation, mask = self._embed(features, lengths)
        for layer in self.layers:
            x = layer(x, rotation, mask)
        return Encoded(self.output(x).float().log_softmax(dim=-1), x, mask)
