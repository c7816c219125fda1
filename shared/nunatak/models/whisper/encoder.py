"""Whisper's encoder as its own decoder needs it: at its original gain, and with its padding."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.base import Lengths, divide_up
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.base import AfterLayer, unchanged
from nunatak.models.encoders.whisper import WhisperConfig, WhisperEncoder
from nunatak.models.layers import length_mask
from nunatak.models.whisper.decoder import WhisperDecoder
from nunatak.models.whisper.head import WhisperHead
from nunatak.models.whisper.padding import FRAMES, STAND_INS, attention_bias, padded_lengths, spans

_RANGE, _FLOOR = 8.0, -10.0  # log10 of power: the dynamic range, and the level of digital silence
_MARGIN = 8  # feature frames, enough for one output frame that sees only silence
_PADDED_ROWS = {"cpu": 1, "cuda": 32}  # of 30 s in one pass. One row fits a CPU's cache.


class WholeWhisperEncoder(WhisperEncoder):
    """Takes up to 30 s. Until it has been trained it pads to that, and then it uses stand-ins.

    `decoder` has the settings of `WhisperDecoder`.
    """

    decoder_head = WhisperHead
    max_input_frames = 2 * FRAMES
    positions: Tensor
    trained_frames: Tensor

    def __init__(
        self, config: WhisperConfig, num_features: int, decoder: Mapping[str, Any], **sizes: int
    ) -> None:
        super().__init__(config, num_features, **sizes)
        self._decoder = dict(decoder)
        self.register_buffer("positions", torch.zeros(FRAMES, self.dim))
        # The longest batch that it has been trained on, in feature frames, or 0 as it came.
        self.register_buffer("trained_frames", torch.zeros((), dtype=torch.long))

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"decoder": self._decoder}

    def make_decoder(self, vocab_size: int, heads: HeadsConfig) -> nn.Module:
        return WhisperDecoder(vocab_size, self.dim, self.config.dropout, **self._decoder)

    @property
    def needs_padding(self) -> bool:
        return not self.training and not self.trained_frames

    def output_lengths(self, lengths: Lengths) -> Lengths:
        return padded_lengths(divide_up(lengths, 2), FRAMES if self.needs_padding else STAND_INS)

    def forward(
        self, features: Tensor, lengths: Tensor, after_layer: AfterLayer = unchanged
    ) -> tuple[Tensor, Tensor]:
        x, padded = self._front_end(features, lengths), self.output_lengths(lengths)
        if self.needs_padding:
            places = torch.arange(FRAMES, device=x.device)
            parts = x.split(_PADDED_ROWS[x.device.type])
            hidden = [self._layers(part, places.expand(len(part), -1), None) for part in parts]
            return torch.cat(hidden), padded
        if self.training:
            self.trained_frames.clamp_(min=features.size(1))
        first, counts = spans(padded, padded_lengths(divide_up(features.size(1), 2), STAND_INS))
        # Training draws each stand-in's position, so that on average it sees the whole padding.
        share = torch.rand(counts.shape, device=x.device) if self.training else 0.5
        places = (first + (share * counts).long()).clamp(max=FRAMES - 1)
        return self._layers(x, places, attention_bias(counts)), padded

    def _front_end(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Scale as Whisper does, and convolve the features and a margin of silence."""
        frames = min(2 * divide_up(features.size(1), 2) + _MARGIN, self.max_input_frames)
        decades = F.pad(features.transpose(1, 2), (0, frames - features.size(1))) / math.log(10)
        decades = decades.masked_fill(~length_mask(lengths, frames)[:, None], _FLOOR)
        floor = (decades.amax(dim=(1, 2), keepdim=True) - _RANGE).clamp(min=_FLOOR)
        x = F.gelu(self.conv2(F.gelu(self.conv1((decades.maximum(floor) + 4) / 4))))
        return x.transpose(1, 2)  # ONNX lacks `mT`.

    def _layers(self, x: Tensor, places: Tensor, bias: Tensor | None) -> Tensor:
        """Run on the frames at the (rows, frames) `places` of 30 s, whose start `x` holds."""
        # The last frame of `x` has seen the convolutions' zeros, as the last of 30 s does. The one
        # before it is plain silence, as are all frames between them.
        last = x.size(1) - 1
        index = torch.where(places == FRAMES - 1, last, places.clamp(max=last - 1))
        x = x.gather(1, index[:, :, None].expand(-1, -1, self.dim)) + self.positions[places]
        for layer in self.layers:
            x = layer(x, bias)
        return self.layer_norm(x)
