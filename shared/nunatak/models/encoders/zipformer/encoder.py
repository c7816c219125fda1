"""The Zipformer: a front end, and stacks of layers that each have a frame rate and a width."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.audio.fbank import SILENCE
from nunatak.errors import UserError
from nunatak.models.balancers import OFF, Balancing, BalancingSchedule
from nunatak.models.base import Lengths, divide_up
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.base import AfterLayer, CausalEncoder, Chunks
from nunatak.models.encoders.zipformer.attention import encode_distances
from nunatak.models.encoders.zipformer.config import (
    MAX_LIVE_FRAMES,
    OUTPUT_DOWNSAMPLING,
    UNLIMITED,
    ZipformerConfig,
    check_chunk_sizes,
)
from nunatak.models.encoders.zipformer.context import (
    Chunking,
    as_frames,
    draw_chunking,
    past_frames,
    stack_context,
)
from nunatak.models.encoders.zipformer.decoder import ZipformerDecoder
from nunatak.models.encoders.zipformer.front_end import (
    LOOKAHEAD,
    REACH,
    FrontEnd,
    subsampled_lengths,
)
from nunatak.models.encoders.zipformer.layer import ZipformerLayer
from nunatak.models.encoders.zipformer.parts import Bypass, Downsample, upsample
from nunatak.models.encoders.zipformer.past import Past
from nunatak.models.encoders.zipformer.regularizers import Rates, kept_rows, progress_at, rates_at
from nunatak.models.layers import FeatureNorm, length_mask

_ICEFALL_TAIL_VALUE = math.log(1e-10)


def _with_width(x: Tensor, dim: int) -> Tensor:
    """Cut off the last channels of `x`, or add channels of zeros, so that it has `dim`."""
    return F.pad(x, (0, dim - x.size(2)))


class Stack(nn.Module):
    """Layers that run on downsampled frames. It takes and gives 50 frames a second."""

    def __init__(self, config: ZipformerConfig, index: int) -> None:
        super().__init__()
        self.sizes, self.pos_dim = config.stacks[index], config.pos_dim
        self.first_layer = sum(stack.num_encoder_layers for stack in config.stacks[:index])
        factor = self.sizes.downsampling_factor
        self.downsample = Downsample(factor) if factor > 1 else None
        self.layers = nn.ModuleList(
            ZipformerLayer(self.sizes, config.pos_dim, is_causal=config.causal)
            for _ in range(self.sizes.num_encoder_layers)
        )
        self.bypass = Bypass(self.sizes.encoder_dim) if factor > 1 else None

    def _channel_mask(self, kept_parts: Tensor) -> Tensor:
        """A (rows, 1, dim) mask: the unmasked channels, and `kept_parts` halves of the rest."""
        dim, unmasked = self.sizes.encoder_dim, self.sizes.encoder_unmasked_dim
        width = unmasked + (dim - unmasked) * kept_parts.long() // 2
        return torch.arange(dim, device=width.device) < width

    def forward(
        self,
        x: Tensor,
        lengths: Tensor,
        chunking: Chunking | None,
        rates: Rates | None,
        kept_parts: Tensor | None,
        balancing: Balancing,
    ) -> Tensor:
        factor, kernel = self.sizes.downsampling_factor, self.sizes.cnn_module_kernel
        y = x if self.downsample is None else self.downsample(x, lengths)
        frames = y.size(1)
        keys = frames + past_frames(chunking, factor)
        distances = encode_distances(frames, keys, self.pos_dim, y.device)
        if rates is not None:
            is_kept = torch.rand_like(distances) >= rates.position_dropout
            distances = distances * is_kept / (1 - rates.position_dropout)
        context = stack_context(
            divide_up(lengths, factor),
            frames,
            distances,
            chunking,
            factor=factor,
            kernel=kernel,
            balancing=balancing,
        )
        if rates is None or kept_parts is None:
            for layer in self.layers:
                y = layer(y, context, None, None)
        else:
            channel_mask = self._channel_mask(kept_parts)
            y = y * channel_mask
            for index, layer in enumerate(self.layers, self.first_layer):
                y = layer(y, context, rates, kept_rows(y, rates.skip_layer[index])) * channel_mask
        return y if self.bypass is None else self.bypass(x, upsample(y, factor, x.size(1)), rates)


class Zipformer(CausalEncoder):
    """The Zipformer. For intermediate CTC, each of its stacks counts as one layer."""

    Config = ZipformerConfig
    config: ZipformerConfig

    def __init__(self, config: ZipformerConfig, num_features: int) -> None:
        count = len(config.stacks)
        super().__init__(config, dim=max(config.encoder_dim), num_layers=count)
        self.feature_norm = FeatureNorm(num_features)
        self.subsampling = FrontEnd(
            num_features, config.subsampling_channels, config.encoder_dim[0]
        )
        # --compile takes the members of a ModuleList, which should be layers and not whole stacks.
        self.stacks = nn.ModuleDict({str(index): Stack(config, index) for index in range(count)})
        self.downsample = Downsample(OUTPUT_DOWNSAMPLING)
        self.is_causal, self.has_balancers = config.causal, config.balancers
        self.balancing = BalancingSchedule() if config.balancers else None
        self._tail = 2 * config.tail_frames if config.causal else 0  # It counts feature frames.
        self._tail_value = SILENCE if config.train_on_tail else _ICEFALL_TAIL_VALUE
        self._step: Tensor | None = None
        self.chunk_size = max(config.chunk_size, key=as_frames)
        self.left_context_frames = self._usual_left_frames(self.chunk_size)

    def _usual_left_frames(self, chunk_size: int) -> int:
        """Training's largest left context. In chunks it has a limit, as a stream needs."""
        choices = self.config.left_context_frames
        return max(choices, key=as_frames) if chunk_size == UNLIMITED else max(choices)

    def _checked_left_frames(self, chunk_size: int, left_frames: int | None) -> int:
        """The left context that is given or else the usual one, if the stacks can use the pair."""
        left = self._usual_left_frames(chunk_size) if left_frames is None else left_frames
        check_chunk_sizes((chunk_size,), (left,), self.config.downsampling_factor)
        return left

    def limit_context(self, chunk_size: int | None, left_frames: int | None) -> dict[str, int]:
        """Limits are in frames of 20 ms, and -1 is none. At first they are training's largest."""
        size = self.chunk_size if chunk_size is None else chunk_size
        left = self._checked_left_frames(size, left_frames)
        self.chunk_size, self.left_context_frames = size, left
        return {"chunk_size": size, "left_context_frames": left}

    def live_chunks(self, chunk_size: int | None, left_frames: int | None) -> Chunks:
        """The default is training's smallest chunk, whose latency is the lowest."""
        size = min(self.config.chunk_size, key=as_frames) if chunk_size is None else chunk_size
        left = self._checked_left_frames(size, left_frames)
        if not (0 < size <= MAX_LIVE_FRAMES and 0 <= left <= MAX_LIVE_FRAMES):
            raise UserError(
                f"a live stream cannot use --chunk-size {size} with --left-context-frames {left}. "
                f"Give each a limit of at most {MAX_LIVE_FRAMES}, such as 16 and 128."
            )
        return Chunks(
            size=size,
            left_frames=left,
            shift=2 * size,
            lookahead=LOOKAHEAD,
            tail=self._tail,
            tail_value=self._tail_value,
        )

    def latency_frames(self, chunk_size: int) -> int:
        return 2 * chunk_size + LOOKAHEAD

    @torch.no_grad()
    def initial_state(self, chunks: Chunks) -> Tensor:
        bins = self.feature_norm.mean
        features = bins.new_zeros(1, chunks.shift + chunks.lookahead, len(bins))
        lengths = torch.full((1,), features.size(1), device=bins.device)
        return self.forward_chunks(features, lengths, bins.new_zeros(1, 1), chunks)[1].zero_()

    def forward_chunks(
        self,
        features: Tensor,
        lengths: Tensor,
        state: Tensor,
        chunks: Chunks,
        after_layer: AfterLayer | None = None,
    ) -> tuple[Tensor, Tensor]:
        past = Past(state, left_frames=max(1, chunks.left_frames // chunks.size) * chunks.size)
        x = self.subsampling(self.feature_norm(features), lengths, None, past)
        frames = int(x.size(1))
        chunking = draw_chunking((chunks.size,), (chunks.left_frames,), x.device)
        inner_lengths = subsampled_lengths(lengths).clamp(max=frames)
        hidden = self._run_stacks(x, inner_lengths, chunking._replace(past=past), None, after_layer)
        return hidden, past.next_state(frames)

    def identity(self) -> dict[str, Any]:
        values = super().identity()
        if not (self.config.causal and self.config.train_on_tail):
            del values["tail_frames"]  # Training never sees it.
        return values

    def follow_training(self, step: Tensor, step_seconds: float) -> None:
        reference = self.config.ref_duration
        self._step = step * (step_seconds / reference) if reference else step

    def make_decoder(self, vocab_size: int, heads: HeadsConfig) -> nn.Module:
        return ZipformerDecoder(vocab_size, self.dim, heads.num_decoder_layers, self.config)

    def _tail_in_force(self) -> int:
        return 0 if self.training and not self.config.train_on_tail else self._tail

    def output_lengths(self, lengths: Lengths) -> Lengths:
        return divide_up(subsampled_lengths(lengths + self._tail_in_force()), OUTPUT_DOWNSAMPLING)

    def _chunking(self, device: torch.device) -> Chunking | None:
        if not self.config.causal:
            return None
        if self.training:
            return draw_chunking(self.config.chunk_size, self.config.left_context_frames, device)
        return draw_chunking((self.chunk_size,), (self.left_context_frames,), device)

    def forward(
        self, features: Tensor, lengths: Tensor, after_layer: AfterLayer | None = None
    ) -> tuple[Tensor, Tensor]:
        rates, balancing = None, OFF
        if self.training:
            step = torch.zeros((), device=features.device) if self._step is None else self._step
            progress = progress_at(step, self.config)
            rates = rates_at(progress, self.config)
            if self.balancing is not None:  # A filler has one frame, and stays out of statistics.
                balancing = self.balancing(progress, (lengths >= REACH)[:, None, None])
        output_lengths = self.output_lengths(lengths)
        if tail := self._tail_in_force():
            features = F.pad(features, (0, 0, 0, tail))
            is_audio = length_mask(lengths, features.size(1))[:, :, None]
            features, lengths = torch.where(is_audio, features, self._tail_value), lengths + tail
        x = self.subsampling(self.feature_norm(features), lengths, rates, balancing=balancing)
        inner_lengths, chunking = subsampled_lengths(lengths), self._chunking(x.device)
        hidden = self._run_stacks(x, inner_lengths, chunking, rates, after_layer, balancing)
        return hidden, output_lengths

    def _run_stacks(
        self,
        x: Tensor,
        inner_lengths: Tensor,
        chunking: Chunking | None,
        rates: Rates | None,
        after_layer: AfterLayer | None,
        balancing: Balancing = OFF,
    ) -> Tensor:
        """Map the front end's 50 frames a second to the output's 25."""
        kept_parts = None
        if rates is not None:  # A row keeps 0, 1 or 2 halves of each stack's maskable channels.
            kept_parts = kept_rows(x, rates.mask_channels) * (1 + kept_rows(x, rates.mask_channels))

        # Each channel of the output comes from the latest stack that is wide enough to have it.
        output = _with_width(x, self.dim)
        for number, (stack, sizes) in enumerate(
            zip(self.stacks.values(), self.config.stacks, strict=True), 1
        ):
            x = _with_width(x, sizes.encoder_dim)
            x = stack(x, inner_lengths, chunking, rates, kept_parts, balancing)
            output = torch.cat([x, output[:, :, sizes.encoder_dim :]], dim=2)
            if after_layer is not None and number < self.num_layers:
                # Intermediate CTC gets the output as it would be here, and may add to it.
                so_far = self.downsample(output, inner_lengths)
                added = after_layer(number, so_far) - so_far
                output = output + upsample(added, OUTPUT_DOWNSAMPLING, x.size(1))
                x = output[:, :, : sizes.encoder_dim]
        return self.downsample(output, inner_lengths)
