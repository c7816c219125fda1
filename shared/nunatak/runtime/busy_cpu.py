"""Stops torch's threads from spinning while other processes need the cores.

Between operators, OpenMP's threads spin as they wait for each other. On an idle machine that gains
a tenth. If a thread has lost its core, the others spin in vain, and training gets ten times slower.
Fewer threads would cure that too, but would change how sums round, and so a resumed run's result.

libgomp reads its spin count only once. But it does not spin while it has more threads than there
are cores, so a team of sleeping threads serves as the switch.
"""

import ctypes
import functools
import os
import threading
import time
from pathlib import Path

import torch

_PERIOD_SECONDS = 0.5
_BUSY_CORES = 0.25  # load from other processes, in cores, that counts as contention


def _others_seconds(cores: set[int]) -> float:
    """The CPU time that other processes have had on these cores, plus a constant."""
    names, ticks = {f"cpu{core}" for core in cores}, 0
    for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in names:
            ticks += sum(map(int, counts[:3]))  # user, nice and system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def _sleep_while_busy(gomp: ctypes.CDLL, cores: set[int], spare: int) -> None:
    """Start a team of sleeping threads, which lasts as long as the calling thread."""
    nothing = ctypes.CDLL(None).getpid
    gomp.GOMP_parallel(nothing, None, len(cores) + 1, 0)
    while _is_busy(cores, spare):
        pass


def _is_busy(cores: set[int], spare: int) -> bool:
    """Watch for one period whether other processes take more than the `spare` cores."""
    before, started = _others_seconds(cores), time.monotonic()
    time.sleep(_PERIOD_SECONDS)
    taken = (_others_seconds(cores) - before) / (time.monotonic() - started)
    return taken > spare + _BUSY_CORES


def _watch(gomp: ctypes.CDLL, cores: set[int], spare: int) -> None:
    while True:
        if _is_busy(cores, spare):
            sleeper = threading.Thread(target=_sleep_while_busy, args=(gomp, cores, spare))
            sleeper.start()  # It is a daemon, as this thread is.
            sleeper.join()


@functools.cache
def yield_to_other_processes() -> None:
    """Watch the machine's load for the rest of this process, if torch has several threads."""
    gomp = ctypes.CDLL(torch._C.__file__)  # A symbol is also looked for in what it links to.
    is_linux = Path("/proc/stat").exists() and hasattr(gomp, "GOMP_parallel")
    is_left_to_us = os.environ.get("OMP_WAIT_POLICY") == "PASSIVE"  # See `__init__.py`.
    if is_linux and is_left_to_us and torch.get_num_threads() > 1:
        cores = os.sched_getaffinity(0)
        spare = max(0, len(cores) - torch.get_num_threads())
        threading.Thread(target=_watch, args=(gomp, cores, spare), daemon=True).start()
