"""The workers' half of --device-features: read each cut, and draw its random choices."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nunatak.audio.fbank import FRAMES_PER_SECOND
from nunatak.batching import augment
from nunatak.batching.batch import Example, collate
from nunatak.batching.dataset import SpeechDataset, view_configs
from nunatak.batching.device_augment import RawBatch
from nunatak.batching.plan import BatchRequest, frames_at_speed
from nunatak.errors import UserError

Parts = dict[str, np.ndarray]


def _stack(arrays: Sequence[np.ndarray | None], length: int = 0) -> Tensor:
    """Zeros stand for a missing array, and pad the others to `length` or more."""
    present = [array for array in arrays if array is not None]
    length = max(length, *map(len, present))
    stacked = np.zeros((len(arrays), length, *present[0].shape[1:]), present[0].dtype)
    for row, array in enumerate(arrays):
        if array is not None:
            stacked[row, : len(array)] = array
    return torch.from_numpy(stacked)


class RawDataset(SpeechDataset):
    def __getitem__(self, request: BatchRequest) -> RawBatch:  # type: ignore[override]
        examples, rows, unreadable = [], [], []
        for row, speed in zip(request.cuts.tolist(), request.speeds.tolist(), strict=True):
            try:
                example, parts = self._read(row, speed, request.epoch)
            except UserError as error:
                unreadable.append(str(error))
            else:
                examples.append(example)
                rows.append(parts)
        speeds = tuple(sorted({int(parts["speeds"][0]) for parts in rows}))
        tensors = self._join(rows, request.shape.frames, max(speeds)) if rows else {}
        batch = collate(examples, request.shape, 0, unreadable)
        return RawBatch(batch, self.features, speeds, tensors)

    def _join(self, rows: Sequence[Parts], frames: int, fastest: int) -> dict[str, Tensor]:
        def column(name: str, length: int = 0) -> Tensor:
            return _stack([parts.get(name) for parts in rows], length)

        names = {name for parts in rows for name in parts}
        per_frame = self.features.sample_rate // FRAMES_PER_SECOND if self.on_the_fly else 1
        # The size follows from the batch's shape, so that the FFT's plans are used again.
        tensors = {"source": column("source", math.ceil((frames + 2) * fastest / 100) * per_frame)}
        for name in names & {"source_lengths", "lengths", "speeds", "noise_gains"}:
            tensors[name] = column(name)[:, 0]
        for name in names & {"noise", "times"}:
            tensors[name] = column(name, frames)
        if "times" in names:
            tensors["frame_masks"] = column("frame_masks", frames).transpose(1, 2).contiguous()
            tensors["bin_masks"] = column("bin_masks")
        return tensors

    def _read(self, row: int, speed: float, epoch: int) -> tuple[Example, Parts]:
        cut = self.index[row]
        source = self._reader.read(row, cut)
        frames = int(frames_at_speed(self.index.frames[row], speed))
        numbers = {"source_lengths": len(source), "lengths": frames, "speeds": round(100 * speed)}
        parts = {"source": source} | {name: np.array([n]) for name, n in numbers.items()}
        if self.augmentation and epoch:
            rng = self._generator(row, epoch)
            if (noise := self._draw_noise(rng)) is not None:
                places = rng.integers(len(noise)) + np.arange(frames)
                parts["noise"] = noise.take(places, axis=0, mode="wrap")
                gain = 10 ** (-rng.uniform(*augment.NOISE_SNR_DB) / 10)
                parts["noise_gains"] = np.array([gain], np.float32)
            parts |= self._draw_masks(frames, self.augmentation, rng)
        return self._with_text(cut, speed, np.zeros((frames, 0), np.float32)), parts

    def _draw_masks(
        self, frames: int, config: augment.AugmentConfig, rng: np.random.Generator
    ) -> Parts:
        bins = self.features.num_mel_bins
        if self.two_view_mask_ratio is not None:
            warp_only, masks_only = view_configs(config, self.two_view_mask_ratio)
            times = augment.draw_spec_augment(frames, bins, warp_only, rng)[0]
            views = [augment.draw_spec_augment(frames, bins, masks_only, rng) for _ in range(2)]
        elif config.enable_spec_aug:
            views = [augment.draw_spec_augment(frames, bins, config, rng)]
            times = views[0][0]
        else:
            return {}
        _, in_time, in_bins = zip(*views, strict=True)
        return {"times": times, "frame_masks": np.stack(in_time, 1), "bin_masks": np.stack(in_bins)}
