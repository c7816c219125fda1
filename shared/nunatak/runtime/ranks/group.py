"""The process group as one rank sees it, with collectives on host objects."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as distributed
from torch.utils._pytree import tree_map_only

from nunatak.config import flag
from nunatak.dist import Placement
from nunatak.errors import UserError
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.runtime.ranks.roll_call import name_all
from nunatak.runtime.ranks.watchdog import Watchdog

Value = TypeVar("Value")
_CHUNK_BYTES = 1 << 26  # Each piece of a large broadcast gets the whole timeout.
_POLL_SECONDS = 0.3


class Group:
    """The ranks of a run.

    These collectives use a gloo group of their own, beside the one that reduces gradients, so they
    never stall a GPU. Each fails after `timeout` seconds.
    """

    def __init__(
        self,
        placement: Placement,
        device: torch.device,
        watchdog: Watchdog | None = None,
        timeout: float = LaunchConfig.dist_timeout,
    ) -> None:
        self.rank = placement.rank
        self.world_size = placement.world_size
        self.launcher = placement.launcher
        self.device = device
        self.stop_requested = False  # set by a stop signal, on the rank that receives it
        self._watchdog = watchdog
        self._watched = threading.RLock()  # The watchdog times one activity at once.
        self._host_group: Any = None
        if self.world_size > 1:  # A new group does not inherit the default group's timeout.
            limit = timedelta(seconds=timeout)
            self._host_group = distributed.new_group(backend="gloo", timeout=limit)
        self._local_ranks = self.gather(placement.local_rank)

    @property
    def is_leader(self) -> bool:
        """True on rank 0, which alone writes the shared files."""
        return self.rank == 0

    def ranks_per_shard(self) -> int:
        """How many ranks share one sharded model: those of a node, if all have as many, or all.

        A node's single rank would have nothing to share with, so those also shard across nodes.
        """
        size = max(self._local_ranks) + 1
        is_even = self._local_ranks == [*range(size)] * (self.world_size // size)
        return size if is_even and size > 1 else self.world_size

    @contextmanager
    def watch(self, activity: str, *, meets_peers: bool = False) -> Iterator[None]:
        """Wrap work that must finish within --dist-timeout."""
        watchdog = self._watchdog
        with (
            self._watched,
            watchdog.watch(activity, meets_peers=meets_peers) if watchdog else nullcontext(),
        ):
            yield

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Wrap work without collectives, which may take any time on any rank.

        A thread keeps all-reducing a flag until every rank has finished, so the watchdog tolerates
        a slow rank and still notices a dead one.
        """
        if self.world_size == 1:
            yield
            return
        finished = threading.Event()
        outcome: Future[None] = Future()

        def poll_ranks() -> None:
            try:
                while self.sum([not finished.wait(_POLL_SECONDS)])[0]:
                    pass
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=poll_ranks, daemon=True).start()
        yield  # After an error the thread runs on, until the watchdog has stopped every rank.
        finished.set()
        outcome.result()

    def _collective(self) -> AbstractContextManager[None]:
        return self.watch("waiting for the other ranks", meets_peers=True)

    def sum(self, values: Sequence[float]) -> list[float]:
        """Return the sum of each value over all ranks."""
        if self.world_size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64)
        with self._collective():
            distributed.all_reduce(total, group=self._host_group)
        return total.tolist()

    def barrier(self) -> None:
        self.sum([0.0])

    def gather(self, value: Value) -> list[Value]:
        """Return the values of all ranks, in the order of the ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with self._collective():
                distributed.all_gather_object(values, value, group=self._host_group)
        return values

    def broadcast(self, value: Value) -> Value:
        """Return rank 0's value."""
        box = [value]
        if self.world_size > 1:
            with self._collective():
                distributed.broadcast_object_list(box, src=0, group=self._host_group)
        return box[0]

    def from_leader(self, work: Callable[[], Value]) -> Value:
        """Return what `work` gives on rank 0, which alone runs it and may take any time."""
        with self.apart():
            results = [work()] if self.is_leader else []
        return self.broadcast(results)[0]

    def broadcast_bytes(self, data: bytes) -> bytes:
        """Return rank 0's bytes, which may be gigabytes."""
        starts = range(0, self.broadcast(len(data)), _CHUNK_BYTES)
        return b"".join(self.broadcast(data[start : start + _CHUNK_BYTES]) for start in starts)

    def broadcast_outline(self, state: Value) -> Value:
        """Return rank 0's nested dicts and lists, with each tensor's shape but not its values."""
        own = state if self.is_leader else None
        return self.broadcast(tree_map_only(torch.Tensor, lambda t: t.to("meta"), own))

    def fail_together(self, message: str) -> NoReturn:
        """Raise an error that all ranks found. Rank 0 reports it, so no single rank is blamed."""
        if not self.is_leader:
            self.barrier()  # never returns: rank 0's error ends this rank through the watchdog
        raise UserError(message)

    def check_agreement(self, facts: dict[str, Any]) -> None:
        """Raise unless all ranks have the same values, and name the rank that differs."""
        everyone = self.gather(facts)
        for name in everyone[0]:
            values = [rank_facts.get(name) for rank_facts in everyone]
            usual = max(values, key=values.count)
            odd = [rank for rank, value in enumerate(values) if value != usual]
            if odd:
                self.fail_together(
                    f"{name_all('rank', odd)} differs in {name if ' ' in name else flag(name)}: "
                    f"it has {values[odd[0]]}, and rank {values.index(usual)} has {usual}. "
                    "Give every node the same flags, config and data/ folder."
                )
