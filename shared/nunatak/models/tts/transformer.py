"""Transformer TTS (Li et al., 2019): tokens to mel frames, several frames per step."""

from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.layers import FeatureNorm, length_mask, rotary_positions, sinusoids
from nunatak.models.tts.config import TtsModelConfig
from nunatak.models.tts.layers import Cache, Convolutions, DecoderLayer, EncoderLayer, PreNet


class Prediction(NamedTuple):
    """Frames are normalised, as `TransformerTts.norm` makes them."""

    coarse: Tensor  # (batch, frames, bins), before the post-net
    refined: Tensor  # after it
    gate: Tensor  # (batch, steps): the logit that a step is the last
    alignments: Tensor  # (batch, guided heads of all layers, steps, tokens)


class Generated(NamedTuple):
    mel: Tensor  # (batch, frames, bins), as stage 1 computes it
    lengths: Tensor  # (batch,), frames
    stopped: Tensor  # (batch,): true if the gate ended it, and false if the cap did


class TransformerTts(nn.Module):
    """Tokens are padded with id 0, at least once. The first of those marks the end of the text."""

    def __init__(self, config: TtsModelConfig, bins: int, vocab_size: int) -> None:
        super().__init__()
        self.config, self.bins = config, bins
        dim, dropout = config.attention_dim, config.dropout
        sizes = (dim, config.nhead, config.feedforward_dim, dropout)
        self.norm = FeatureNorm(bins)
        self.embedding = nn.Embedding(vocab_size, dim)
        self.text_convolutions = Convolutions([dim] * 4, dropout)
        self.encoder = nn.ModuleList(EncoderLayer(*sizes) for _ in range(config.num_encoder_layers))
        self.encoder_norm = nn.LayerNorm(dim)
        self.prenet = PreNet(bins, config.prenet_dim, dim, config.prenet_dropout)
        self.decoder = nn.ModuleList(
            DecoderLayer(*sizes, config.guided_heads) for _ in range(config.num_decoder_layers)
        )
        self.decoder_norm = nn.LayerNorm(dim)
        self.to_frames = nn.Linear(dim, config.reduction_factor * bins)
        self.to_gate = nn.Linear(dim, 1)
        inner = [config.postnet_dim] * (config.postnet_layers - 1)
        self.postnet = Convolutions([bins, *inner, bins], dropout)

    def num_steps(self, frames: Tensor) -> Tensor:
        return (frames + self.config.reduction_factor - 1) // self.config.reduction_factor

    def _positions(self, length: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Absolute position encodings, which help cross-attention align, and then rotary ones."""
        dim = self.config.attention_dim
        cos, sin = rotary_positions(length, dim // self.config.nhead, device)
        return sinusoids(length, dim, device), cos, sin

    def _encode(self, tokens: Tensor, token_lengths: Tensor) -> tuple[Tensor, Tensor]:
        mask = length_mask(token_lengths + 1, tokens.size(1))
        absolute, cos, sin = self._positions(tokens.size(1), tokens.device)
        x = self.embedding(tokens)
        x = x + self.text_convolutions(x, mask)
        for layer in self.encoder:
            x = layer(x, (cos, sin), mask)
        return self.encoder_norm(x) + absolute, mask

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.decoder_norm(x)
        return self.to_frames(x).view(len(x), -1, self.bins), self.to_gate(x)[..., 0]

    def _decode(self, x: Tensor, memory: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Frames, gate and alignments of all steps at once, from the pre-net's output."""
        absolute, cos, sin = self._positions(x.size(1), x.device)
        x, alignments = x + absolute, []
        for layer in self.decoder:
            x, alignment = layer(x, (cos, sin), memory, mask)
            alignments.append(alignment)
        return *self._project(x), torch.cat(alignments, dim=1)

    def _refine(self, coarse: Tensor, lengths: Tensor) -> Tensor:
        return coarse + self.postnet(coarse, length_mask(lengths, coarse.size(1)))

    def forward(
        self, tokens: Tensor, token_lengths: Tensor, mel: Tensor, lengths: Tensor
    ) -> Prediction:
        """Teacher forcing: each step's input is the previous step's last ground-truth frame."""
        factor, frames = self.config.reduction_factor, mel.size(1)
        previous = F.pad(self.norm(mel), (0, 0, 1, 0))[:, :frames:factor]
        memory, mask = self._encode(tokens, token_lengths)
        coarse, gate, alignments = self._decode(self.prenet(previous), memory, mask)
        coarse = coarse[:, :frames]
        return Prediction(coarse, self._refine(coarse, lengths), gate, alignments)

    @torch.no_grad()
    def generate(
        self,
        tokens: Tensor,
        token_lengths: Tensor,
        max_frames: Tensor,
        *,
        gate_threshold: float = 0.5,
        dropout_seed: int | None = None,
        cached: bool = True,
    ) -> Generated:
        """Decode each row until its stop gate fires or it has `max_frames`, for at least a step.

        With a seed, the pre-net keeps its dropout. All rows then share one mask per step, so that a
        sentence still does not depend on its batch.
        """
        memory, mask = self._encode(tokens, token_lengths)
        steps = (max_frames // self.config.reduction_factor).clamp(min=1)
        max_steps = int(steps.max())
        absolute, cos, sin = self._positions(max_steps, tokens.device)
        layers = cast(Iterable[DecoderLayer], self.decoder if cached else ())
        caches = [Cache(layer, memory, max_steps) for layer in layers]
        noise = None if dropout_seed is None else torch.Generator().manual_seed(dropout_seed)
        stopped = torch.zeros_like(steps, dtype=torch.bool)
        frames = memory.new_zeros(len(tokens), 1, self.bins)
        inputs, outputs = [], []
        for step in range(max_steps):
            inputs.append(self.prenet(frames[:, -1:], noise))
            if cached:
                now = slice(step, step + 1)
                x = inputs[-1] + absolute[now]
                for cache in caches:
                    x = cache.step(x, (cos[now], sin[now]), mask)
                frames, gate = self._project(x)
            else:
                frames, gate, _ = self._decode(torch.cat(inputs, dim=1), memory, mask)
            outputs.append(frames[:, -self.config.reduction_factor :].clone())
            stops = (gate[:, -1].sigmoid() > gate_threshold) & (step < steps)
            stopped, steps = stopped | stops, steps.masked_fill(stops, step + 1)
            if bool((steps <= step + 1).all()):
                break
        lengths = steps * self.config.reduction_factor
        refined = self._refine(torch.cat(outputs, dim=1), lengths)
        return Generated(self.denormalize(refined), lengths, stopped)

    def denormalize(self, frames: Tensor) -> Tensor:
        return frames * self.norm.std + self.norm.mean
