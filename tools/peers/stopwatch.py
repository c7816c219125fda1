"""Timing a program by two clocks. CPU time is the steadier on a busy machine, with one thread."""

import time


class Stopwatch:
    """Adds up the time between each `start` and `stop`, or inside `with`."""

    HEADER = f"{'audio s / CPU s':>17}{'ours / it':>11}{'audio s / s':>13}{'ours / it':>11}"

    def __init__(self) -> None:
        self.cpu = self.wall = 0.0

    def start(self) -> None:
        self._started = time.process_time(), time.perf_counter()

    def stop(self, *_: object) -> None:
        self.cpu += time.process_time() - self._started[0]
        self.wall += time.perf_counter() - self._started[1]

    __enter__, __exit__ = start, stop

    def row(self, audio_seconds: float, ours: "Stopwatch") -> str:
        """The figures under `HEADER`. A ratio above 1 means that nunatak is faster."""
        return (
            f"{audio_seconds / self.cpu:17.2f}{self.cpu / ours.cpu:11.2f}"
            f"{audio_seconds / self.wall:13.2f}{self.wall / ours.wall:11.2f}"
        )
