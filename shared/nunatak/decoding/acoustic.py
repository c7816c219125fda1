"""A trained model, ready to turn batches into log-probabilities."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nunatak.data.batch import Batch
from nunatak.models.ctc import Encoded
from nunatak.tasks.ctc import CtcTask
from nunatak.tasks.precision import PrecisionConfig


class AcousticModel:
    def __init__(
        self, state: dict[str, Any], path: Path, device: torch.device, precision: PrecisionConfig
    ) -> None:
        """`state` is the checkpoint at `path`."""
        self.task = CtcTask.from_checkpoint(state, path).to(device)
        self.device, self.precision = device, precision
        precision.tune(device, few_shapes=False)

    @torch.inference_mode()
    def encode(self, batch: Batch) -> tuple[Encoded, Tensor]:
        """The model's outputs on its device, and their lengths on the CPU."""
        model = self.task.model
        with self.precision.autocast(self.device):
            encoded = model(
                batch.features.to(self.device, non_blocking=True), batch.feature_lengths
            )
        return encoded, model.output_lengths(batch.feature_lengths)
