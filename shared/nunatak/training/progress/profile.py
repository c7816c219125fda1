"""A trace of a few steps, for Perfetto or chrome://tracing, and a table of what took the time."""

import logging
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from nunatak.files import try_writing, write_text
from nunatak.files.draft import replacing
from nunatak.runtime.ranks.group import Group

logger = logging.getLogger(__name__)

SKIPPED_STEPS = 40  # the first steps choose kernels and fill caches
TRACED_STEPS = 5


class Profile:
    """Traces a few steps once the run has settled, or its last ones if it is short."""

    def __init__(self, exp_dir: Path, group: Group) -> None:
        self._path = exp_dir / "profile" / f"trace-rank-{group.rank}.json"
        self._has_gpu = group.device.type == "cuda"
        activities = [ProfilerActivity.CPU] + ([ProfilerActivity.CUDA] if self._has_gpu else [])
        self._profiler = torch.profiler.profile(activities=activities, record_shapes=True)
        self._skipped = self._traced = 0
        self._is_written = False

    def before_step(self, steps_left: float) -> None:
        if self._traced == TRACED_STEPS:
            self.close()
        elif self._traced or self._skipped == SKIPPED_STEPS or steps_left <= TRACED_STEPS:
            if not self._traced:
                self._profiler.start()
            self._traced += 1
        else:
            self._skipped += 1

    def close(self) -> None:
        if self._is_written:
            return
        self._is_written = True
        if not self._traced:
            logger.warning("The run ended before a step was traced.")
            return
        self._profiler.stop()
        order = "self_device_time_total" if self._has_gpu else "self_cpu_time_total"
        table = self._profiler.key_averages().table(sort_by=order, row_limit=40)
        with try_writing(self._path):
            with replacing(self._path.parent) as draft:
                write_text(draft / f"{self._path.stem}.txt", table)
                self._profiler.export_chrome_trace(str(draft / self._path.name))
            logger.info("A trace of %d steps is in %s", self._traced, self._path)
