"""Live audio: a stream for each source, and one batched step for any number of them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from nunatak.audio.channels import Channel, ChannelComparison, take_channel
from nunatak.audio.live import LiveFeatures, packet_samples
from nunatak.decoding.config import ChunkConfig
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.search import LiveSearch, Search
from nunatak.errors import UserError
from nunatak.inference.transcribe.live_text import LiveText
from nunatak.inference.transcribe.transcript import Partial, Transcript
from nunatak.models.asr.model import AsrModel
from nunatak.models.encoders.base import causal_encoder

# A stream that is behind catches up by this many feature frames per step. More would gain little,
# since attention's cost grows with the square of the step.
_MOST_STEP_FRAMES = 512


class Stream:
    """One source of live audio, from `Recognizer.stream`. Use it from one thread at a time."""

    def __init__(
        self, engine: "LiveEngine", sample_rate: int, pause_seconds: float, channel: Channel | None
    ) -> None:
        model = engine.model
        self._sample_rate, self._channel = sample_rate, channel
        self._comparisons: dict[int, ChannelComparison] = {}  # by number of channels
        self._engine, self._features = engine, LiveFeatures(sample_rate, model.task.features)
        self._text = LiveText(model.tokenizer, model.frame_seconds, pause_seconds)
        self._caches, self._search_state = engine.initial_state, engine.search.start()
        self._frames_done = self._outputs_done = 0  # the encoder's input and output frames
        self._transcript: Transcript | None = None

    def accept(self, samples: Any) -> Partial:
        """Take a packet of any size, and return the partial result.

        A packet is floats in [-1, 1], int16 or int32, as (samples,) or (samples, channels).
        """
        self.feed(samples)
        return self._engine.step([self])[0]

    def feed(self, samples: Any) -> None:
        """Take a packet, and leave the work to `Recognizer.step`, which batches many streams."""
        if self._features.has_ended:
            raise UserError("this stream is finished. Open another with recognizer.stream().")
        channels = packet_samples(samples)
        if not channels.size:
            return
        if self._channel is None and len(channels) > 1:
            self._refuse_different_speech(channels)
        channel = "mix" if self._channel is None else self._channel
        self._features.add(take_channel(channels, channel, "the packet"))

    def _refuse_different_speech(self, channels: np.ndarray) -> None:
        count = len(channels)
        if count not in self._comparisons:
            self._comparisons[count] = ChannelComparison(self._sample_rate, count)
        self._comparisons[count].follow(channels)
        if len(self._comparisons[count].followed) > 1:
            raise UserError(
                "the stream's channels hold different speech, which their average would garble. "
                'Feed each to a stream of its own, or give the Recognizer channel=0 or "mix".'
            )

    def finish(self) -> Transcript:
        """Recognise the audio that was still waiting for a whole chunk, and return everything."""
        if self._transcript is None:
            self._features.has_ended, search = True, self._engine.search
            self._engine.step([self])
            endings, nbest = search.endings(self._search_state), search.method.nbest or 0
            self._transcript = self._text.transcript(endings, self._features.seconds, nbest)
            self._caches = self._engine.initial_state  # frees the stream's caches
        return self._transcript


class LiveEngine:
    """What all streams of one recogniser share. No stream's state lies here."""

    def __init__(
        self, model: AcousticModel, search: Search, chunks: ChunkConfig, batch_frames: int
    ) -> None:
        """A step holds at most about `batch_frames` feature frames, over all its streams."""
        network, encoder = model.task.model, causal_encoder(model.task.model)
        if encoder is None or not isinstance(network, AsrModel):
            raise UserError(
                f"{model.path} is not causal, so it cannot stream. Transcribe whole "
                "recordings with it, or train a Zipformer with --causal true."
            )
        if search.method.neural_lm:
            raise UserError(
                "--neural-lm cannot stream. Leave it out, or transcribe whole recordings."
            )
        if not isinstance(search, LiveSearch):
            raise UserError(
                f"--method {search.method.name} cannot stream. Use ctc-decoding, or "
                "a transducer's greedy_search or modified_beam_search."
            )
        self.model, self.search, self._network = model, search, network
        self.chunks, self._batch_frames = encoder.live_chunks(*chunks.limits), batch_frames
        self.initial_state = encoder.initial_state(self.chunks)

    def _chunks_ready(self, stream: Stream) -> int:
        frames, shift = stream._features.frames, self.chunks.shift
        if not stream._features.has_ended:
            return max(0, frames - stream._frames_done - self.chunks.lookahead) // shift
        if not frames or self._network.output_lengths(frames) == stream._outputs_done:
            return 0
        return max(1, (frames + self.chunks.tail - stream._frames_done) // shift)

    def step(self, streams: Iterable[Stream]) -> list[Partial]:
        """Recognise all whole chunks that the streams hold, in batches."""
        streams, shift = list(streams), self.chunks.shift
        if not all(isinstance(each, Stream) and each._engine is self for each in streams):
            raise UserError("a recogniser steps only streams that its own stream() has opened.")
        waiting = list(dict.fromkeys(streams))
        while waiting := [stream for stream in waiting if self._chunks_ready(stream)]:
            count = min(max(1, _MOST_STEP_FRAMES // shift), *map(self._chunks_ready, waiting))
            rows = max(1, self._batch_frames // (count * shift))
            for first in range(0, len(waiting), rows):
                self._advance(waiting[first : first + rows], count)
        return [stream._text.partial(stream._features.seconds) for stream in streams]

    @torch.inference_mode()
    def _advance(self, streams: Sequence[Stream], count: int) -> None:
        """Run the encoder and the search over each stream's next `count` chunks."""
        shift, device = count * self.chunks.shift, self.model.device
        width = shift + self.chunks.lookahead
        shape = len(streams), width, self.model.task.features.width
        features = np.full(shape, self.chunks.tail_value, np.float32)
        lengths, output_lengths = [], []
        for own, stream in zip(features, streams, strict=True):
            first, frames = stream._frames_done, stream._features.frames
            if (available := min(width, frames - first)) > 0:
                own[:available] = stream._features.compute(first, first + available)
            lengths.append(min(width, available + self.chunks.tail))
            output_lengths.append(self._network.output_lengths(frames) - stream._outputs_done)
        with self.model.precision.autocast(device):
            tensors, caches = self._network.forward_chunks(
                torch.from_numpy(features).to(device),
                torch.tensor(lengths, device=device),
                torch.cat([stream._caches for stream in streams]),
                self.chunks,
            )
        outputs = Outputs(
            tensors, torch.tensor(output_lengths).clamp(max=tensors["hidden"].size(1))
        )
        progress = self.search.advance([stream._search_state for stream in streams], outputs)
        for row, stream in enumerate(streams):
            # A view would keep the whole batch's memory for as long as one stream is idle.
            stream._caches = caches if len(streams) == 1 else caches[row : row + 1].clone()
            stream._frames_done += shift
            stream._outputs_done += int(outputs.lengths[row])
            stream._features.forget_before(stream._frames_done)
            stream._text.update(progress[row])
