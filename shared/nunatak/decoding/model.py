"""A trained model, and all that decoding knows of its features and its frame rate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.config import Settings
from nunatak.data.batching.batch import Batch, Example, collate
from nunatak.data.batching.plan import Shape
from nunatak.decoding.config import ChunkConfig
from nunatak.errors import UserError
from nunatak.models.encoders.base import UNLIMITED, causal_encoder
from nunatak.runtime.checkpoints.average import uses_average
from nunatak.runtime.checkpoints.config import AverageConfig
from nunatak.runtime.precision import PrecisionConfig
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.loading import load_task

_LONG_INPUT = 60_000  # frames, enough for edge effects not to change the subsampling factor


@dataclass(frozen=True)
class Outputs:
    """What a search reads of the model's outputs for several utterances, such as `log_probs`."""

    tensors: dict[str, Tensor]  # Each is (utterances, frames, values), on the model's device.
    lengths: Tensor  # (utterances,), on the CPU

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def slice(self, row: int, start: int = 0, end: int | None = None) -> "Outputs":
        """Some frames of one utterance, without padding."""
        frames = range(int(self.lengths[row]))[start:end]
        tensors = {k: x[row : row + 1, frames.start : frames.stop] for k, x in self.tensors.items()}
        return Outputs(tensors=tensors, lengths=torch.tensor([len(frames)]))

    @staticmethod
    def join(parts: Sequence["Outputs"]) -> "Outputs":
        if len(parts) == 1:
            return parts[0]
        tensors = {
            name: pad_sequence([row for part in parts for row in part[name]], batch_first=True)
            for name in parts[0].tensors
        }
        return Outputs(tensors=tensors, lengths=torch.cat([part.lengths for part in parts]))


class AcousticModel:
    """A trained recogniser on its device, which turns batches into outputs for a search."""

    def __init__(
        self,
        task: AsrTask,
        path: Path,
        device: torch.device,
        precision: PrecisionConfig,
        variant: Mapping[str, Any] | None = None,
    ) -> None:
        """`path` is the checkpoint of `task`. `variant` records its weights and chunk sizes."""
        self.task, self.variant = task.to(device), dict(variant or {})
        self.path, self.device, self.precision = path, device, precision
        self.tokenizer, self.heads = self.task.tokenizer, self.task.model.heads
        self.sample_rate = self.task.features.sample_rate
        frames = int(self.task.model.output_lengths(torch.tensor([_LONG_INPUT])))
        self.frame_seconds = round(_LONG_INPUT / frames) / FRAMES_PER_SECOND
        precision.tune(device, few_shapes=False)

    @property
    def is_chunked(self) -> bool:
        """True if the encoder runs under the mask that simulates a live stream."""
        return self.variant.get("chunk_size", UNLIMITED) != UNLIMITED

    @property
    def latency_ms(self) -> int:
        """Algorithmic latency: a chunk and the encoder's lookahead."""
        encoder = causal_encoder(self.task.model)
        assert encoder is not None
        return encoder.latency_frames(self.variant["chunk_size"]) * 1000 // FRAMES_PER_SECOND

    def batch(self, recordings: Sequence[np.ndarray]) -> Batch:
        """A batch for `encode`, from mono samples at `sample_rate`."""
        config = self.task.features
        examples = [Example(features=config.extract(samples)) for samples in recordings]
        shape = Shape(len(examples), max(len(example.features) for example in examples))
        return collate(examples, shape, config.width)

    @torch.inference_mode()
    def encode(self, batch: Batch, names: Sequence[str] = ("log_probs",)) -> Outputs:
        """A search that reads `features` gets only those, and runs the model itself."""
        model, features = self.task.model, batch.features.to(self.device, non_blocking=True)
        if "features" in names:
            return Outputs(tensors={"features": features}, lengths=batch.feature_lengths)
        with self.precision.autocast(self.device):
            encoded = model(features, batch.feature_lengths)
        lengths = model.output_lengths(batch.feature_lengths)
        return Outputs(tensors={name: getattr(encoded, name) for name in names}, lengths=lengths)


def load_model(
    state: dict[str, Any],
    path: Path,
    device: torch.device,
    settings: Settings,
    recipe: Path | None,
    *,
    checks_code: bool = True,
) -> AcousticModel:
    """The recogniser in the checkpoint `state`, with the weights and chunks that flags choose."""
    averaged = uses_average(state, path, settings[AverageConfig].use_averaged_model)
    task = load_task(state, path, AsrTask, recipe, averaged=averaged, checks_code=checks_code)
    variant: dict[str, Any] = {"averaged": True} if averaged else {}
    limits, encoder = settings[ChunkConfig].limits, causal_encoder(task.model)
    if encoder is not None:
        in_force = encoder.limit_context(*limits)
        if limits != (None, None) or in_force["chunk_size"] != UNLIMITED:
            variant |= in_force
    elif limits != (None, None):
        raise UserError(
            f"{path} is not causal, so it cannot run in chunks. Leave out --chunk-size and "
            "--left-context-frames, or train a Zipformer with --causal true."
        )
    return AcousticModel(task, path, device, settings[PrecisionConfig], variant)
