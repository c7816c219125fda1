"""Prefetches the requested batches, in order, in persistent workers."""

import functools
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, get_worker_info

from nunatak.data.batching.plan import BatchRequest
from nunatak.data.batching.train_data import BaseBatch
from nunatak.errors import UserError
from nunatak.runtime.ranks.process import STOP_SIGNALS, die_with_parent, stop_signals_held
from nunatak.runtime.ranks.shared_memory import needs_shared_memory

_NO_WORKERS = "--num-workers 0"
_QUEUE_BYTES = 1 << 16  # The semaphores of a worker's queue and events need less than this.


class Items(torch.utils.data.Dataset[Any]):
    """A dataset that loads a whole batch at a time. Subclass it for a new kind of data."""

    lengths: np.ndarray  # of each item, in frames or tokens
    fingerprint: str  # a hash of the content; a run resumes only on the same one

    def __getitem__(self, request: BatchRequest) -> Any:
        """Load `request.items`, padded to `request.shape` with fillers. There may be no items.

        For an exact resume, the batch must depend on the request alone.
        """
        raise NotImplementedError

    def finish(self, batch: Any, device: torch.device) -> Any:
        """Complete a loaded batch in the training process, which can use the GPU."""
        return batch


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


def _tensors(batch: Any) -> Iterator[torch.Tensor]:
    for value in tree_leaves(vars(batch)):
        if isinstance(value, BaseBatch):  # An unfinished batch may wrap one.
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _share(batch: Any) -> Any:
    """Move a worker's batch to shared memory, or return the error if there is no room.

    The queue would move it too, but in a thread whose failure leaves the reader waiting for ever.
    """
    try:
        with needs_shared_memory(_NO_WORKERS):
            for tensor in _tensors(batch) if get_worker_info() else ():
                tensor.share_memory_()
    except UserError as error:
        return error
    return batch


class _Requests:
    """A DataLoader keeps one sampler for life, so this one's content is swapped."""

    current: Sequence[BatchRequest] = ()

    def __iter__(self) -> Iterator[BatchRequest]:
        return iter(self.current)


def copy_aside(batch: Any, stream: torch.cuda.Stream) -> Any:
    """Copy a batch to the GPU on `stream`, and make later work on that GPU wait for the copy.

    The host runs ahead of the GPU, so the copy overlaps the previous backward pass.
    """
    computing = torch.cuda.current_stream(stream.device)
    with torch.cuda.stream(stream):
        moved = batch.to(stream.device)
    computing.wait_stream(stream)
    for tensor in _tensors(moved):  # Otherwise the next copy could reuse their memory too soon.
        if tensor.is_cuda:
            tensor.record_stream(computing)
    return moved


class BatchLoader:
    """Loads requested batches in worker processes, and yields them in order."""

    def __init__(self, dataset: Items, num_workers: int, device: torch.device) -> None:
        self._device, self._dataset = device, dataset
        self._copy_stream: torch.cuda.Stream | None = None
        self._requests = _Requests()
        has_workers = num_workers > 0
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            self._loader = DataLoader(
                dataset,
                batch_size=None,  # a request is a whole batch
                sampler=self._requests,
                collate_fn=_share,
                num_workers=num_workers,
                persistent_workers=has_workers,
                pin_memory=device.type == "cuda",
                worker_init_fn=functools.partial(_start_worker, os.getpid()),
                multiprocessing_context="fork" if has_workers and sys.platform == "linux" else None,
                generator=torch.Generator(),  # leaves the global RNG to the model
            )

    def load(self, requests: Sequence[BatchRequest]) -> Iterator[Any]:
        self._requests.current = requests
        with needs_shared_memory(_NO_WORKERS), stop_signals_held(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            if workers := self._loader.num_workers:
                # A loader that cannot make its queues prints a traceback when it is deleted.
                torch.UntypedStorage(_QUEUE_BYTES * (workers + 1)).share_memory_()
            return map(self._deliver, self._loader)

    def overlap_copies(self) -> None:
        self._copy_stream = torch.cuda.Stream(self._device)

    def _deliver(self, batch: Any) -> Any:
        if isinstance(batch, UserError):
            raise batch
        if self._copy_stream is not None:
            batch = copy_aside(batch, self._copy_stream)
        return self._dataset.finish(batch, self._device)
