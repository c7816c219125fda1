"""Loads requested batches in order, ahead of time, in workers that last the whole run."""

import functools
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, get_worker_info

from nunatak.data.batching.batch import Batch
from nunatak.data.batching.dataset import SpeechDataset
from nunatak.data.batching.plan import BatchRequest
from nunatak.data.batching.raw_batch import RawBatch
from nunatak.errors import UserError
from nunatak.runtime.ranks.process import STOP_SIGNALS, die_with_parent, stop_signals_held
from nunatak.runtime.ranks.shared_memory import needs_shared_memory

AnyBatch = TypeVar("AnyBatch", Batch, RawBatch)
_NO_WORKERS = "--num-workers 0"
_QUEUE_BYTES = 1 << 16  # The semaphores of a worker's queue and events need less than this.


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


def _tensors(batch: AnyBatch) -> list[torch.Tensor]:
    fields = [vars(batch), vars(batch.batch)] if isinstance(batch, RawBatch) else vars(batch)
    return [value for value in tree_leaves(fields) if isinstance(value, torch.Tensor)]


def _share(batch: AnyBatch) -> AnyBatch | UserError:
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


def copy_aside(batch: AnyBatch, stream: torch.cuda.Stream) -> AnyBatch:
    """Copy a batch to the GPU on `stream`, and make later work on that GPU wait for the copy.

    The host is ahead of the GPU, which still works on the last backward pass during the copy.
    """
    computing = torch.cuda.current_stream(stream.device)
    with torch.cuda.stream(stream):
        moved = batch.to(stream.device)
    computing.wait_stream(stream)
    for tensor in _tensors(moved):  # Otherwise the next copy could take their memory too soon.
        if tensor.is_cuda:
            tensor.record_stream(computing)
    return moved


class BatchLoader:
    """Loads requested batches in worker processes, and hands them out in order."""

    def __init__(self, dataset: SpeechDataset, num_workers: int, device: torch.device) -> None:
        self._device, self._transforms = device, dataset.transforms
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
                generator=torch.Generator(),  # leaves the global one to the model
            )

    def load(self, requests: Sequence[BatchRequest]) -> Iterator[Batch]:
        self._requests.current = requests
        with needs_shared_memory(_NO_WORKERS), stop_signals_held(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            if workers := self._loader.num_workers:
                # A loader that cannot make its queues prints a traceback when it is deleted.
                torch.UntypedStorage(_QUEUE_BYTES * (workers + 1)).share_memory_()
            return map(self._deliver, self._loader)

    def overlap_copies(self) -> None:
        self._copy_stream = torch.cuda.Stream(self._device)

    def _deliver(self, batch: AnyBatch | UserError) -> Batch:
        if isinstance(batch, UserError):
            raise batch
        if self._copy_stream is not None:
            batch = copy_aside(batch, self._copy_stream)
        if isinstance(batch, RawBatch):
            return batch.to(self._device).finish(self._transforms)
        return batch
