"""A long recording goes through the model in windows, whose outputs are joined at seams."""

from collections.abc import Iterator

from nunatak.audio.windows import Window, Windowing
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.search import Search
from nunatak.inference.transcribe.config import WHOLE_SECONDS, WINDOW_SECONDS, RecognizerConfig


def windowing_for(model: AcousticModel, config: RecognizerConfig) -> Windowing:
    """Each window begins on a whole frame of the model, so that their frames line up."""
    window = config.window or WINDOW_SECONDS
    step = round((window - (config.overlap or window / 5)) / model.frame_seconds)
    return Windowing(
        sample_rate=model.sample_rate,
        seconds=window,
        step=step * model.frame_seconds,
        whole_seconds=config.window or WHOLE_SECONDS,
    )


class Stitcher:
    """Takes one recording's windows in order, and gives out each of its frames once."""

    def __init__(self, search: Search) -> None:
        self._search = search
        # The newest window waits for the next to find their seam: its first frame, and its outputs.
        self._waiting: tuple[int, Outputs] | None = None

    def add(self, window: Window, outputs: Outputs) -> Iterator[tuple[int, Outputs]]:
        """The stretches between seams that this window completes, each with its first frame."""
        first = round(window.start / self._search.model.frame_seconds)
        if self._waiting:
            earlier_first, earlier = self._waiting
            tail = earlier.slice(
                0, first - earlier_first, first - earlier_first + int(outputs.lengths)
            )
            head = outputs.slice(0, 0, int(tail.lengths))
            assert self._search.find_seam is not None
            seam = self._search.find_seam(tail, head)
            first, outputs = first + seam, outputs.slice(0, seam)
            yield earlier_first, earlier.slice(0, 0, first - earlier_first)
        self._waiting = None if window.is_last else (first, outputs)
        if window.is_last:
            yield first, outputs
