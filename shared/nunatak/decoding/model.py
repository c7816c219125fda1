"""A trained model, and all that decoding knows of its features and its frame rate."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from nunatak.audio.fbank import FRAMES_PER_SECOND, compute_features
from nunatak.batching.batch import Batch, Example, collate
from nunatak.batching.dataset import SpeechDataset
from nunatak.batching.plan import Shape
from nunatak.data.index import CutIndex
from nunatak.models.base import Encoded
from nunatak.models.layers import length_mask
from nunatak.precision import PrecisionConfig
from nunatak.tasks.ctc import CtcTask, attention_losses

_LONG_INPUT = 60_000  # feature frames; so many that the edges do not sway the frame rate


@dataclass(frozen=True)
class Outputs:
    """The model's outputs for several utterances, on its device."""

    log_probs: Tensor  # (utterances, frames, vocabulary), float32
    lengths: Tensor  # (utterances,), on the CPU
    hidden: Tensor | None = None  # (utterances, frames, dim), if the attention decoder is to run

    def slice(self, row: int, start: int = 0, end: int | None = None) -> "Outputs":
        """Some frames of one utterance, without padding."""
        length = int(self.lengths[row])
        place = slice(row, row + 1), slice(start, length if end is None else min(end, length))
        log_probs = self.log_probs[place]
        hidden = None if self.hidden is None else self.hidden[place]
        return Outputs(log_probs, torch.tensor([log_probs.size(1)]), hidden)

    @staticmethod
    def join(parts: Sequence["Outputs"]) -> "Outputs":
        if len(parts) == 1:
            return parts[0]
        hidden = [row for part in parts if part.hidden is not None for row in part.hidden]
        return Outputs(
            pad_sequence([row for part in parts for row in part.log_probs], batch_first=True),
            torch.cat([part.lengths for part in parts]),
            pad_sequence(hidden, batch_first=True) if hidden else None,
        )


class AcousticModel:
    def __init__(
        self, state: dict[str, Any], path: Path, device: torch.device, precision: PrecisionConfig
    ) -> None:
        """`state` is the checkpoint at `path`."""
        self.task = CtcTask.from_checkpoint(state, path).to(device)
        self.path, self.device, self.precision = path, device, precision
        self.tokenizer = self.task.tokenizer
        self.sample_rate = self.task.features.sample_rate
        self.has_attention_decoder = self.task.model.decoder is not None
        frames = int(self.task.model.output_lengths(torch.tensor([_LONG_INPUT])))
        self.frame_seconds = round(_LONG_INPUT / frames) / FRAMES_PER_SECOND  # of an output frame
        precision.tune(device, few_shapes=False)

    def dataset(self, cuts: CutIndex, on_the_fly: bool) -> Dataset[Batch]:
        """Batches of these cuts for `encode`; from the audio, if the stored features do not fit."""
        stored, needed = cuts.feature_config(), self.task.features
        on_the_fly = on_the_fly or needed.takes_samples or stored not in (None, needed)
        return SpeechDataset(cuts, needed, on_the_fly=on_the_fly)

    def batch(self, recordings: Sequence[np.ndarray]) -> Batch:
        """A batch for `encode`, from mono samples at `sample_rate`."""
        config = self.task.features
        examples = [
            Example("", "", len(samples) / self.sample_rate, compute_features(samples, config))
            for samples in recordings
        ]
        shape = Shape(len(examples), max(len(example.features) for example in examples))
        return collate(examples, shape, config.width)

    @torch.inference_mode()
    def encode(self, batch: Batch, *, keep_hidden: bool = False) -> Outputs:
        model = self.task.model
        with self.precision.autocast(self.device):
            encoded = model(
                batch.features.to(self.device, non_blocking=True), batch.feature_lengths
            )
        lengths = model.output_lengths(batch.feature_lengths)
        return Outputs(encoded.log_probs, lengths, encoded.hidden if keep_hidden else None)

    @torch.inference_mode()
    def attention_scores(self, outputs: Outputs, sequences: Sequence[Sequence[int]]) -> list[float]:
        """The decoder's log-probabilities; each utterance has as many sequences, in a row."""
        assert outputs.hidden is not None
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        width = int(lengths.max()) + 1
        tokens = torch.tensor([[*s, *[0] * (width - len(s))] for s in sequences])
        mask = length_mask(outputs.lengths.to(self.device), outputs.hidden.size(1))
        encoded = Encoded(outputs.log_probs, outputs.hidden, mask)
        with self.precision.autocast(self.device):
            losses = attention_losses(
                self.task.model, encoded, tokens.to(self.device), lengths.to(self.device)
            )
        return (-losses).tolist()
