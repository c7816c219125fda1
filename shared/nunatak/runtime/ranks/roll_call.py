"""Rendezvous of all ranks, or all nodes, that names those that never join.

torch's own rendezvous reports only how many joined. A restarted run may also find the store of its
last attempt, so each attempt uses a fresh key prefix, which rank 0 hands out.
"""

import os
import socket
import threading
import time
from collections.abc import Sequence

import torch.distributed as distributed

from nunatak.dist import Placement, open_store
from nunatak.errors import UserError, first_few
from nunatak.runtime.ranks.process import exit_now

POLL_SECONDS = 0.05
GRACE_SECONDS = 5  # Other ranks wait this much longer, so that rank 0 reports first.
LINGER_SECONDS = 1.2  # The store stays up this long, so that other ranks can read the error.


def name_all(noun: str, numbers: Sequence[int]) -> str:
    """Return a phrase such as `rank 3`, or `rank 1, rank 2 and 9 more`."""
    return first_few([f"{noun} {number}" for number in numbers], 8)


def roll_call(placement: Placement, timeout: float, noun: str = "rank") -> distributed.Store:
    """Return this attempt's store once all of `placement.world_size` are there."""
    deadline = time.monotonic() + timeout
    no_answer = (
        f"{noun} 0 did not answer at {placement.address}:{placement.port} within {timeout:g} s. "
        "Start it, check MASTER_ADDR, MASTER_PORT and the firewall, or raise --dist-timeout."
    )
    # A call to a frozen store, or to another program's port, can block for ever.
    last_resort = threading.Timer(timeout + 2 * GRACE_SECONDS, exit_now, [no_answer])
    last_resort.daemon = True
    last_resort.start()
    try:
        while placement.rank and not _is_listening(placement):
            if time.monotonic() > deadline:
                raise UserError(no_answer)
            time.sleep(5 * POLL_SECONDS)
        store = distributed.PrefixStore(f"nunatak/{noun}", open_store(placement, timeout))
        if placement.rank == 0:
            return _call(store, placement.world_size, deadline, noun, timeout)
        attempt = _answer(store, placement, deadline + GRACE_SECONDS, noun, timeout)
        if attempt is None:
            raise UserError(no_answer)
        return attempt
    except distributed.DistError:
        raise UserError(no_answer) from None
    finally:
        last_resort.cancel()


def _is_listening(placement: Placement) -> bool:
    try:
        socket.create_connection((placement.address, placement.port), timeout=2).close()
    except OSError:
        return False
    return True


def _absent(attempt: distributed.Store, numbers: Sequence[int]) -> list[int]:
    return [number for number in numbers if not attempt.check([f"joined/{number}"])]


def _never_joined(noun: str, absent: Sequence[int], timeout: float) -> str:
    return (
        f"{name_all(noun, absent)} did not join within {timeout:g} s. Start every {noun} with "
        "the same MASTER_ADDR and MASTER_PORT, or raise --dist-timeout."
    )


def _call(
    store: distributed.Store, size: int, deadline: float, noun: str, timeout: float
) -> distributed.Store:
    """Rank 0's side: give each newcomer this attempt's prefix, and post the outcome."""
    prefix = os.urandom(8).hex()
    attempt = distributed.PrefixStore(prefix, store)
    attempt.set("size", str(size))
    absent = list(range(1, size))
    while absent := _absent(attempt, absent):
        if time.monotonic() > deadline:
            attempt.set("outcome", _never_joined(noun, absent, timeout))
            time.sleep(LINGER_SECONDS)
            raise UserError(_never_joined(noun, absent, timeout))
        for number in absent:
            if store.check([f"hello/{number}"]):
                store.set(f"welcome/{store.get(f'hello/{number}').decode()}", prefix)
        time.sleep(POLL_SECONDS)
    attempt.set("outcome", "complete")
    return attempt


def _answer(
    store: distributed.Store, placement: Placement, deadline: float, noun: str, timeout: float
) -> distributed.Store | None:
    """The other ranks' side. Return None if rank 0 never hands out the prefix."""
    token = os.urandom(8).hex()
    store.set(f"hello/{placement.rank}", token)
    prefix = _wait_for(store, f"welcome/{token}", deadline)
    if prefix is None:
        return None
    attempt = distributed.PrefixStore(prefix, store)
    size = int(attempt.get("size"))
    if size != placement.world_size:
        raise UserError(
            f"{noun} {placement.rank} expects {placement.world_size} {noun}s, and {noun} 0 "
            f"expects {size}. Give all the same number."
        )
    attempt.set(f"joined/{placement.rank}", "")
    outcome = _wait_for(attempt, "outcome", deadline)
    if outcome is None:
        absent = _absent(attempt, range(1, size))
        outcome = _never_joined(noun, absent or [0], timeout)
    if outcome != "complete":
        raise UserError(outcome)
    return attempt


def _wait_for(store: distributed.Store, key: str, deadline: float) -> str | None:
    while not store.check([key]):
        if time.monotonic() > deadline:
            return None
        time.sleep(POLL_SECONDS)
    return store.get(key).decode()
