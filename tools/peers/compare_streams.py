#!/usr/bin/env python3
"""Benchmark streaming ASR on one CPU core, against sherpa-onnx on an export of the same model.

speed: feeds packets to several streams in turn, and steps them as one batch. Seconds of audio for
each second of CPU time are the streams that a core could serve.
hour: follows one long stream, and gives the time and the memory of each tenth of it.
"""

import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from sherpa import open_sherpa

from nunatak import Recognizer
from nunatak.audio.io import read_audio
from nunatak.audio.windows import audio_files
from nunatak.config import option, parse_flags
from nunatak.errors import UserError, report_errors
from nunatak.inference.export.folder import export_model
from nunatak.runtime.checkpoints.file import load_checkpoint

Step = Callable[[np.ndarray], object]  # It takes a packet for each stream, as (streams, samples).


@dataclass(frozen=True)
class Options:
    """Benchmark."""

    checkpoint: Path | None = option(None, "Checkpoint of a causal RNN-T.")
    audio: Path | None = option(None, "A folder of speech, which is joined and repeated.")
    checks: tuple[Literal["speed", "hour"], ...] = option(("speed", "hour"), "Checks to run.")
    method: str = option("greedy_search", "Decoding method.")
    chunk_size: int = option(16, "Chunk size, in frames of 20 ms.", at_least=1)
    left_context_frames: int = option(128, "Left context, in frames of 20 ms.", at_least=0)
    streams: tuple[int, ...] = option((1, 8, 32), "Batch sizes, in streams.", at_least=1)
    chunks: int = option(30, "Number of timed chunks per stream.", at_least=1)
    minutes: float = option(60.0, "Duration of the long stream, in minutes.", at_least=1)


class Benchmark:
    """A model, and speech in packets of one chunk."""

    def __init__(self, options: Options) -> None:
        if options.checkpoint is None or options.audio is None:
            raise UserError("give --checkpoint FILE and --audio FOLDER.")
        self.options, self.checkpoint = options, options.checkpoint
        self.features = load_checkpoint(options.checkpoint)["features"]
        self.rate, self.packet_seconds = self.features["sample_rate"], options.chunk_size / 50
        paths = audio_files(str(options.audio))[:300]
        speech = np.concatenate([read_audio(Path(path), self.rate) for path in paths])
        size = round(self.packet_seconds * self.rate)
        self._packets = speech[: len(speech) // size * size].reshape(-1, size)
        self.recognizer = Recognizer(
            options.checkpoint,
            method=options.method,
            chunk_size=options.chunk_size,
            left_context_frames=options.left_context_frames,
            device="cpu",
        )

    def packets(self, number: int, streams: int) -> np.ndarray:
        """Each stream starts at a different offset in the speech."""
        return self._packets.take(number + 50 * np.arange(streams), axis=0, mode="wrap")

    def ours(self, count: int) -> Step:
        streams = [self.recognizer.stream(self.rate) for _ in range(count)]

        def step(packets: np.ndarray) -> object:
            for stream, packet in zip(streams, packets, strict=True):
                stream.feed(packet)
            return self.recognizer.step(streams)

        return step

    def theirs(self, recognizer: Any, count: int) -> Step:
        streams = [recognizer.create_stream() for _ in range(count)]

        def step(packets: np.ndarray) -> object:
            for stream, packet in zip(streams, packets, strict=True):
                stream.accept_waveform(self.rate, packet)
            while recognizer.is_ready(streams[0]):
                recognizer.decode_streams(streams)
            return [recognizer.get_result(stream) for stream in streams]

        return step

    def cpu_seconds(self, step: Step, streams: int, numbers: range) -> float:
        """The mean CPU time of a step."""
        started = time.process_time()
        for number in numbers:
            step(self.packets(number, streams))
        return (time.process_time() - started) / len(numbers)

    def speed(self) -> None:
        options = self.options
        shared = {"sample_rate": self.rate, "feature_dim": self.features["num_mel_bins"]}
        shared |= {"num_threads": 1, "decoding_method": options.method}
        with tempfile.TemporaryDirectory() as folder:
            limits = options.chunk_size, options.left_context_frames
            export_model(self.checkpoint, Path(folder), ["onnx"], int8=True, chunk_limits=limits)
            peers = [
                open_sherpa(Path(folder), "encoder", is_live=True, int8=int8, **shared)
                for int8 in (False, True)
            ]
        print("Streams in a batch, and streams per core: nunatak, sherpa-onnx, sherpa-onnx in int8")
        for count in options.streams:
            speeds = []
            for step in (self.ours(count), *(self.theirs(peer, count) for peer in peers)):
                self.cpu_seconds(step, count, range(3))
                seconds = self.cpu_seconds(step, count, range(3, 3 + options.chunks))
                speeds.append(count * self.packet_seconds / seconds)
            figures = "".join(f"{speed:8.1f}" for speed in speeds)
            print(f"{count:4}{figures}  {speeds[0] / speeds[1]:.2f} of sherpa-onnx", flush=True)

    def hour(self) -> None:
        step, tenth = self.ours(1), round(6 * self.options.minutes / self.packet_seconds)
        print("Minutes of audio, milliseconds per chunk, and resident memory in MB")
        for part in range(10):
            seconds = self.cpu_seconds(step, 1, range(part * tenth, (part + 1) * tenth))
            memory = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
            minutes = (part + 1) * self.options.minutes / 10
            print(f"{minutes:6.0f}{1000 * seconds:8.2f}{memory / 1e6:8.1f}", flush=True)


def main() -> None:
    options = parse_flags([Options], __doc__)[Options]
    torch.set_num_threads(1)
    benchmark = Benchmark(options)
    for check in options.checks:
        getattr(benchmark, check)()


if __name__ == "__main__":
    with report_errors():
        main()
