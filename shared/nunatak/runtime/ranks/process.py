"""Signals and lifetimes of this process and its children."""

import ctypes
import os
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
WANTED_OPEN_FILES = 65536  # Every tensor from a loader worker travels as a file descriptor.
_PR_SET_PDEATHSIG, _M_MMAP_THRESHOLD = 1, -3


def die_with_parent(parent_id: int) -> None:
    """Have Linux kill this process when its parent ends, even by `kill -9`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent_id:
            os._exit(1)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Delay stop signals. A child started meanwhile keeps them blocked until it unblocks them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, WANTED_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def return_freed_memory(least_bytes: int) -> None:
    """Have glibc give blocks of this size back at once. By default it keeps those under 32 MB."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, least_bytes)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def exit_now(message: str | None) -> NoReturn:
    """Fail from any thread, without the clean-up that would wait for a lost peer."""
    if message:
        with suppress(OSError):
            start = "\n" if os.isatty(2) else ""  # A terminal may be showing a progress bar.
            os.write(2, f"{start}error: {message}\n".encode(errors="replace"))
    os._exit(1)
