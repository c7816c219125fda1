"""Aborts a stuck or broken run on every rank, and names the rank at fault.

Each rank writes a heartbeat to the store. A rank that times out, or whose collective fails, reads
the others' heartbeats and posts a verdict, which all then report. It needs no collective, so it
works on both gloo and NCCL. Store I/O has a thread of its own, since a call to a frozen store never
returns.
"""

import itertools
import json
import logging
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import torch.distributed as distributed

from nunatak.dist import Placement
from nunatak.errors import describe, user_message
from nunatak.logs import FILE_ONLY
from nunatak.runtime.ranks.process import exit_now
from nunatak.runtime.ranks.roll_call import LINGER_SECONDS, name_all

logger = logging.getLogger(__name__)

BEAT_SECONDS = 0.4
SILENCE_SECONDS = 3.0  # A rank with no beat for this long is dead, frozen or cut off.
RESUME_ADVICE = "Run the same command to resume."


class Beat(NamedTuple):
    """One heartbeat of a rank."""

    number: int
    collectives: int  # number of collectives that the rank has entered
    activity: str


class Watchdog:
    """Watches one rank from two threads, and ends its process when the run cannot go on."""

    def __init__(self, store: distributed.Store, placement: Placement, timeout: float) -> None:
        self._store = store
        self._placement = placement
        self._timeout = timeout
        self._collectives = 0
        self._activity = "working"
        self._waiting_since: float | None = None
        self._error: BaseException | None = None
        self._proposal: str | None = None
        self._verdict: str | None = None
        self._prints_for_node = True
        self._wants_beats = False
        self._beats: list[Beat] = []
        self._last_contact = time.monotonic()
        self._store_is_gone = False
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=f, daemon=True)
            for f in (self._heartbeat_loop, self._monitor_loop)
        ]
        for thread in self._threads:
            thread.start()

    @contextmanager
    def watch(self, activity: str, *, meets_peers: bool) -> Iterator[None]:
        """Wrap work that must finish within the timeout."""
        if meets_peers:
            self._collectives += 1
        self._activity, self._waiting_since = activity, time.monotonic()
        try:
            yield
        finally:
            self._activity, self._waiting_since = "working", None

    def fail(self, error: BaseException) -> NoReturn:
        """Hand over an error of the main thread, which may be the echo of another rank's."""
        self._error = error
        self._threads[1].join()
        exit_now(describe(error))

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(SILENCE_SECONDS)

    def _heartbeat_loop(self) -> None:
        """Write this rank's beats to the store, and exchange verdicts through it."""
        store, rank = self._store, self._placement.rank
        keys = [f"beat/{r}" for r in range(self._placement.world_size)]
        try:
            for number in itertools.count():
                beat = Beat(number=number, collectives=self._collectives, activity=self._activity)
                store.set(keys[rank], json.dumps(beat))
                if self._proposal:
                    store.compare_set("verdict", "", self._proposal)
                if self._verdict is None and store.check(["verdict"]):
                    node = rank - self._placement.local_rank
                    self._prints_for_node = store.add(f"speakers/{node}", 1) == 1
                    self._verdict = store.get("verdict").decode()
                if self._wants_beats:
                    self._beats = [self._read_beat(key) for key in keys]
                self._last_contact = time.monotonic()
                if self._closed.wait(BEAT_SECONDS):
                    return
        except RuntimeError:
            self._store_is_gone = True

    def _read_beat(self, key: str) -> Beat:
        if not self._store.check([key]):
            return Beat(number=-1, collectives=0, activity="starting")
        return Beat(*json.loads(self._store.get(key)))

    def _monitor_loop(self) -> None:
        """End the process on any rank's verdict, and propose one if this rank is in trouble."""
        awake = time.monotonic()
        patience_from = awake
        while not self._closed.wait(0.1):
            now = time.monotonic()
            if now - awake > SILENCE_SECONDS:  # This process was suspended, as by Ctrl-Z.
                patience_from = now
            awake = now
            if self._verdict:
                self._finish(self._verdict)
            since = min(self._waiting_since or now, self._last_contact)
            is_late = now - max(since, patience_from) > self._timeout
            if self._error or self._store_is_gone or is_late:
                self._proposal = self._diagnose()
                deadline = time.monotonic() + SILENCE_SECONDS
                while not (self._verdict or self._store_is_gone) and time.monotonic() < deadline:
                    time.sleep(0.05)
                self._finish(self._verdict or self._proposal)

    def _diagnose(self) -> str:
        rank = self._placement.rank
        if self._error and (message := user_message(self._error)):
            return message if rank == 0 else f"rank {rank}: {message}"
        first, second = self._fresh_beats(0), self._fresh_beats(SILENCE_SECONDS)
        if self._verdict:
            return self._verdict
        if not first or not second:
            return (
                f"rank {rank} lost contact with rank 0 or its launcher at "
                f"{self._placement.address}:{self._placement.port}: it died or froze, or the link "
                f"is cut. {RESUME_ADVICE}"
            )
        silent = [r for r, beat in enumerate(second) if beat.number == first[r].number]
        if silent:
            return (
                f"{name_all('rank', silent)} stopped answering: the process died or froze, or its "
                f"link is cut. {RESUME_ADVICE}"
            )
        if self._error:
            logger.error("%s", "".join(traceback.format_exception(self._error)).rstrip())
            return f"rank {rank} failed: {describe(self._error)}. Its log has the traceback."
        fewest = min(beat.collectives for beat in second)
        behind = [r for r, beat in enumerate(second) if beat.collectives == fewest]
        return (
            f"{name_all('rank', behind)} made no progress for {self._timeout:g} s while "
            f"{second[behind[0]].activity}. Check its disk and network, or raise --dist-timeout. "
            f"{RESUME_ADVICE}"
        )

    def _fresh_beats(self, delay: float) -> list[Beat]:
        """Return every rank's beat after `delay` seconds, or none if the store does not answer."""
        start = time.monotonic()
        self._wants_beats = True
        while not (self._verdict or self._store_is_gone):
            waited = time.monotonic() - start - delay
            if waited < 0:
                self._beats = []
            elif self._beats or waited > SILENCE_SECONDS:
                return self._beats
            time.sleep(0.05)
        return []

    def _finish(self, verdict: str) -> NoReturn:
        logger.error("%s", verdict, extra=FILE_ONLY)
        if self._placement.world_size > 1:
            time.sleep(LINGER_SECONDS)
        exit_now(verdict if self._prints_for_node else None)
