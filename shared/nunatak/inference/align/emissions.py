"""CTC emissions of a long recording, pruned to a size that is independent of the vocabulary."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nunatak.audio.channels import Channel
from nunatak.audio.windows import Sound, Window
from nunatak.decoding.beam import FLOOR
from nunatak.decoding.search import Search
from nunatak.errors import UserError
from nunatak.inference.transcribe.config import RecognizerConfig
from nunatak.inference.transcribe.long_audio import Stitcher, windowing_for
from nunatak.logs import progress_bar

MAX_HOURS = 24
_TOP_K = 16
_SILENT = -1  # stands for the blank, and for tokens without letters


@dataclass(frozen=True)
class Emissions:
    """Each frame's top-k tokens. A cost is a log-probability deficit to the best token, in nats."""

    tokens: np.ndarray  # (frames, k) like `costs`, best first
    costs: np.ndarray
    blank_costs: np.ndarray  # (frames,): cost of the best silent token
    best: np.ndarray  # (frames,): the greedy path, with silent tokens merged into one

    @classmethod
    def from_log_probs(cls, chunks: Iterable[Tensor], is_silent: np.ndarray) -> Self:
        """Join chunks of (frames, vocabulary). `is_silent` marks the tokens without letters."""
        parts, silent = [], torch.from_numpy(is_silent)
        for log_probs in chunks:
            log_probs = log_probs.float().nan_to_num(FLOOR, 0, FLOOR)
            scores, tokens = log_probs.topk(min(_TOP_K, log_probs.size(1)))
            blanks = log_probs[:, silent.to(log_probs.device)].amax(dim=1)
            own = tokens.int(), (scores[:, :1] - scores).half(), (scores[:, 0] - blanks).half()
            parts.append([tensor.cpu().numpy() for tensor in own])
        kept, costs, blank_costs = map(np.concatenate, zip(*parts, strict=True))
        best = np.where(is_silent[kept[:, 0]], _SILENT, kept[:, 0])
        return cls(tokens=kept, costs=costs, blank_costs=blank_costs, best=best)

    def __len__(self) -> int:
        return len(self.best)

    @functools.cached_property
    def is_speech(self) -> np.ndarray:
        return self.best != _SILENT

    def onsets(self, frames: range) -> np.ndarray:
        """Mask of the frames in which the greedy path starts a token."""
        best = self.best[frames.start : frames.stop]
        return (best != _SILENT) & (np.diff(best, prepend=_SILENT) != 0)


class WindowedEncoder:
    """Runs a model over one channel in windows, and also measures duration and frame power."""

    def __init__(
        self, sound: Sound, channel: Channel, search: Search, config: RecognizerConfig
    ) -> None:
        self._sound, self._channel, self._search, self._config = sound, channel, search, config
        self._windowing = windowing_for(search, config)
        self._powers: list[np.ndarray] = []
        self.duration = 0.0  # seconds

    def powers(self) -> np.ndarray:
        """The signal power in each output frame, once `log_probs` is exhausted."""
        return np.concatenate(self._powers)

    def log_probs(self) -> Iterator[Tensor]:
        """Yield the recording's frames, as chunks of (frames, vocabulary)."""
        model, config, stitcher = self._search.model, self._config, Stitcher(self._search)
        windows = self._sound.windows(self._windowing, self._channel)
        size = config.batch_size or max(1, int(config.max_duration / self._windowing.seconds))
        with progress_bar(Path(self._sound.name).name, None, " s") as bar:
            while batch := list(itertools.islice(windows, size)):
                outputs = model.encode(model.batch([window.samples for window in batch]))
                for row, window in enumerate(batch):
                    self._measure(window)
                    for _, chunk in stitcher.add(window, outputs.slice(row)):
                        yield chunk["log_probs"][0]
                bar.update(round(self.duration) - bar.n)

    def _measure(self, window: Window) -> None:
        self.duration = window.start + len(window.samples) / window.sample_rate
        if self.duration > 3600 * MAX_HOURS:
            raise UserError(
                f"{self._sound.name} is over the limit of {MAX_HOURS} hours. Split it, and its "
                "text too."
            )
        seconds = self._search.model.frame_seconds
        own = self.duration - window.start if window.is_last else self._windowing.step
        starts = np.arange(max(1, round(own / seconds))) * seconds * window.sample_rate
        sums = np.add.reduceat(
            window.samples[: round(own * window.sample_rate)] ** 2, starts.astype(int)
        )
        self._powers.append(sums / (seconds * window.sample_rate))
