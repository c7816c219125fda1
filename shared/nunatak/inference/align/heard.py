"""What a CTC model heard in a long recording, in a size that does not grow with its vocabulary."""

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
from nunatak.decoding.labels import FLOOR
from nunatak.decoding.search import Search
from nunatak.errors import UserError
from nunatak.inference.transcribe.config import RecognizerConfig
from nunatak.inference.transcribe.long_audio import Stitcher, windowing_for
from nunatak.logs import progress_bar
from nunatak.text.tokenizer import BLANK_ID

MAX_HOURS = 24
_TOKENS_KEPT = 16


@dataclass(frozen=True)
class Heard:
    """Each frame's likeliest tokens. A cost says how many nats a token lies below the best."""

    tokens: np.ndarray  # This and `costs` are (frames, 16), with the likeliest token first.
    costs: np.ndarray
    blank_costs: np.ndarray  # This is (frames,), for the likeliest of the tokens without a sound.
    best: np.ndarray  # This is (frames,), and has the blank for every token without a sound.

    @classmethod
    def from_log_probs(cls, stretches: Iterable[Tensor], is_silent: np.ndarray) -> Self:
        """Join stretches of (frames, vocabulary). `is_silent` marks the tokens without a sound."""
        parts, silent = [], torch.from_numpy(is_silent)
        for log_probs in stretches:
            log_probs = log_probs.float().nan_to_num(FLOOR, 0, FLOOR)
            scores, tokens = log_probs.topk(min(_TOKENS_KEPT, log_probs.size(1)))
            blanks = log_probs[:, silent.to(log_probs.device)].amax(dim=1)
            own = tokens.int(), (scores[:, :1] - scores).half(), (scores[:, 0] - blanks).half()
            parts.append([tensor.cpu().numpy() for tensor in own])
        kept, costs, blank_costs = map(np.concatenate, zip(*parts, strict=True))
        best = np.where(is_silent[kept[:, 0]], BLANK_ID, kept[:, 0])
        return cls(tokens=kept, costs=costs, blank_costs=blank_costs, best=best)

    def __len__(self) -> int:
        return len(self.best)

    def onsets(self, frames: range) -> np.ndarray:
        """Mark those of these frames in which the best path begins a token."""
        best = self.best[frames.start : frames.stop]
        return (best != BLANK_ID) & (np.diff(best, prepend=BLANK_ID) != 0)


class Listener:
    """Runs a model over one channel, and notes the recording's length and loudness on the way."""

    def __init__(
        self, sound: Sound, channel: Channel, search: Search, config: RecognizerConfig
    ) -> None:
        self._sound, self._channel, self._search, self._config = sound, channel, search, config
        self._windowing = windowing_for(search.model, config)
        self._powers: list[np.ndarray] = []
        self.duration = 0.0  # This is in seconds.

    def powers(self) -> np.ndarray:
        """The mean square of the samples in each of the model's frames, once all are heard."""
        return np.concatenate(self._powers)

    def log_probs(self) -> Iterator[Tensor]:
        """Yield the recording's frames, as stretches of (frames, vocabulary)."""
        model, config, stitcher = self._search.model, self._config, Stitcher(self._search)
        windows = self._sound.windows(self._windowing, self._channel)
        size = config.batch_size or max(1, int(config.max_duration / self._windowing.seconds))
        with progress_bar(Path(self._sound.name).name, None, " s") as bar:
            while batch := list(itertools.islice(windows, size)):
                outputs = model.encode(model.batch([window.samples for window in batch]))
                for row, window in enumerate(batch):
                    self._measure(window)
                    for _, stretch in stitcher.add(window, outputs.slice(row)):
                        yield stretch["log_probs"][0]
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
