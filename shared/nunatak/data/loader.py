"""Loads requested batches in order, ahead of time, in workers that last the whole run."""

import functools
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch.utils.data import DataLoader, Dataset

from nunatak.data.batch import Batch
from nunatak.data.plan import BatchRequest
from nunatak.ranks.process import STOP_SIGNALS, die_with_parent, stop_signals_held


def _start_worker(parent_id: int, _worker: int) -> None:
    die_with_parent(parent_id)
    if sys.platform == "linux":
        threading.Thread(target=_obey_only_parent, args=[parent_id], daemon=True).start()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _obey_only_parent(parent_id: int) -> None:
    """Ctrl-C and Slurm signal every process, but a rank needs its workers until it has saved."""
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent_id:  # blocked since the fork
        pass
    os._exit(0)


def _unchanged(batch: Batch) -> Batch:
    return batch


class BatchLoader:
    def __init__(self, dataset: Dataset[Batch], num_workers: int, device: torch.device) -> None:
        self._requests: list[BatchRequest] = []
        has_workers = num_workers > 0
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            self._loader = DataLoader(
                dataset,
                batch_size=None,  # a request is a whole batch
                sampler=self._requests,
                collate_fn=_unchanged,  # type: ignore[arg-type]
                num_workers=num_workers,
                persistent_workers=has_workers,
                pin_memory=device.type == "cuda",
                worker_init_fn=functools.partial(_start_worker, os.getpid()),
                multiprocessing_context="fork" if has_workers and sys.platform == "linux" else None,
                generator=torch.Generator(),  # leaves the global one to the model
            )

    def load(self, requests: Sequence[BatchRequest]) -> Iterator[Batch]:
        self._requests[:] = requests
        with stop_signals_held(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            return iter(self._loader)
