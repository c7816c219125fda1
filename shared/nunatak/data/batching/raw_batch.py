"""A batch that has been read, and whose features and augmentation are still to be computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nunatak.audio.batched_fbank import change_speed, exact_products
from nunatak.audio.features import Features
from nunatak.data.batching.augment import Transform, frames_at, real_frames, shift_pitch
from nunatak.data.batching.batch import Batch


@dataclass(frozen=True)
class RawBatch:
    """`finish` turns this into a `Batch`, in a loader worker or, with --device-features, on a GPU.

    The tensors have a row for each real cut. `inputs` holds `source`, which is samples or features,
    its `source_lengths`, the wanted `lengths` in frames, and the speed perturbation's inputs.
    """

    batch: Batch  # complete but for the features
    features: Features
    speeds: tuple[int, ...]  # the distinct speed factors, in per cent
    inputs: dict[str, Tensor]
    drawn: list[list[dict[str, Tensor]]]  # random choices, by transform and view

    def _moved(self, batch: Batch, move: Callable[[Tensor], Tensor]) -> "RawBatch":
        inputs, drawn = tree_map_only(Tensor, move, (self.inputs, self.drawn))
        return replace(self, batch=batch, inputs=inputs, drawn=drawn)

    def pin_memory(self) -> "RawBatch":
        return self._moved(self.batch.pin_memory(), Tensor.pin_memory)

    def to(self, device: torch.device) -> "RawBatch":
        return self._moved(self.batch.to(device), lambda x: x.to(device, non_blocking=True))

    def finish(self, transforms: Sequence[Transform]) -> Batch:
        """Compute the features at each cut's speed, and apply the transforms that were drawn."""
        lengths = self.inputs["lengths"]
        with exact_products():
            views = [self._at_speed()]
        is_real = real_frames(views[0], lengths)
        views[0] *= is_real
        for transform, choices in zip(transforms, self.drawn, strict=True):
            views = [transform.apply(view, lengths, drawn) for view in views for drawn in choices]
            views = [view.where(is_real, 0).float() for view in views]
        rows, frames, _ = self.batch.features.shape
        first, *others = (F.pad(x, (0, 0, 0, frames - x.size(1), 0, rows - len(x))) for x in views)
        return replace(self.batch, features=first, second_view=others[0] if others else None)

    def _at_speed(self) -> Tensor:
        inputs = self.inputs
        x, counts, lengths = inputs["source"], inputs["source_lengths"], inputs["lengths"]
        if x.ndim == 2:
            x, counts = change_speed(x, counts, inputs["speeds"], self.speeds)
            x, shift = self.features.extract_batch(x, counts), self.features.sample_rate // 100
            counts = ((counts + shift // 2) // shift).clamp(min=1)
        elif "pitch_sources" in inputs:
            x = shift_pitch(x, inputs["pitch_sources"])
        longest = int(self.batch.feature_lengths.max())  # on the host, so no sync
        steps = torch.arange(longest, device=x.device, dtype=torch.float64)
        return frames_at(x, (steps + 0.5) * counts[:, None] / lengths[:, None] - 0.5, counts)
