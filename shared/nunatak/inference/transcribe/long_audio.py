"""A long recording goes through the model in windows, which are joined at seams."""

from collections.abc import Iterable, Iterator

import numpy as np

from nunatak.audio.windows import Window, Windowing
from nunatak.decoding.model import Outputs
from nunatak.decoding.search import Search
from nunatak.inference.transcribe.config import WHOLE_SECONDS, WINDOW_SECONDS, RecognizerConfig

_QUIET_SECONDS = 0.2  # longer than the closure of a plosive


def windowing_for(search: Search, config: RecognizerConfig) -> Windowing:
    """Each window begins on a whole frame of the model, so that their frames line up."""
    model, shift = search.model, search.frame_seconds
    window = config.window or search.window_seconds or WINDOW_SECONDS
    step = round((window - (config.overlap or window / 5)) / shift)
    return Windowing(
        sample_rate=model.sample_rate,
        seconds=window,
        step=step * shift,
        whole_seconds=config.window or max(window, WHOLE_SECONDS),
    )


def cut_at_pauses(windows: Iterable[Window], step_seconds: float) -> Iterator[Window]:
    """Trim overlapping windows so that they meet where their overlap has the least energy.

    For a search without `find_seam`, whose tokens do not belong to single frames.
    """
    first = 0
    for window in windows:
        rate, end = window.sample_rate, len(window.samples)
        step = round(step_seconds * rate)
        if not window.is_last:
            energy = np.cumsum(window.samples[step:] ** 2, dtype=np.float64)
            width = min(round(_QUIET_SECONDS * rate), len(energy) // 2)
            end = step + int(np.argmin(energy[width:] - energy[:-width])) + width // 2
        yield window._replace(samples=window.samples[first:end], start=window.start + first / rate)
        first = end - step


class Stitcher:
    """Takes one recording's windows in order, and yields each of its frames once."""

    def __init__(self, search: Search) -> None:
        self._search = search
        # The newest window waits for the next to find their seam: its first frame, and its outputs.
        self._waiting: tuple[int, Outputs] | None = None

    def add(self, window: Window, outputs: Outputs) -> Iterator[tuple[int, Outputs]]:
        """The spans between seams that this window completes, each with its first frame."""
        first = round(window.start / self._search.frame_seconds)
        if self._search.find_seam is None:  # `cut_at_pauses` has left no overlap.
            yield first, outputs
            return
        if self._waiting:
            earlier_first, earlier = self._waiting
            tail = earlier.slice(
                0, first - earlier_first, first - earlier_first + int(outputs.lengths)
            )
            head = outputs.slice(0, 0, int(tail.lengths))
            seam = self._search.find_seam(tail, head)
            first, outputs = first + seam, outputs.slice(0, seam)
            yield earlier_first, earlier.slice(0, 0, first - earlier_first)
        self._waiting = None if window.is_last else (first, outputs)
        if window.is_last:
            yield first, outputs
