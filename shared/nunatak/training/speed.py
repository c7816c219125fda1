"""Options that change how fast a step runs, and the wait while ranks prepare for it."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from nunatak.ranks.group import Group

_MEETING_SECONDS = 0.2


@contextmanager
def without_timeout(group: Group) -> Iterator[None]:
    """Around work with no collective, in which a rank may lag by more than --dist-timeout.

    A thread meets the other ranks until all are done, so one that dies is still noticed.
    """
    is_done = threading.Event()
    outcome: Future[None] = Future()

    def keep_meeting() -> None:
        try:
            while group.sum([is_done.is_set()])[0] < group.world_size:
                time.sleep(_MEETING_SECONDS)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    if group.world_size == 1:
        yield
        return
    threading.Thread(target=keep_meeting, daemon=True).start()
    yield
    is_done.set()
    outcome.result()
