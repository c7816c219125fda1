"""Lets ranks work apart for as long as they need, while a dead one is still noticed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nunatak.ranks.group import Group

_MEETING_SECONDS = 0.3


class Lockstep:
    """The watchdog ends a run in which a rank is waited for too long. A search or a graph may
    take any time, so during one a thread keeps meeting the other ranks until all have finished.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self._watched = threading.Lock()  # the watchdog times one activity at once

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Around work with no collective in it. It ends when every rank's has."""
        if self.group.world_size == 1:
            yield
            return
        finished = threading.Event()
        errors: list[Exception] = []

        def meet() -> None:
            try:
                working = 1.0
                while working:
                    is_finished = finished.wait(_MEETING_SECONDS)
                    with self._watched:
                        [working] = self.group.sum([not is_finished])
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=meet, daemon=True)
        thread.start()
        yield  # after an error the thread goes on, until the watchdog has told every rank
        finished.set()
        thread.join()
        if errors:
            raise errors[0]

    @contextmanager
    def watch(self, activity: str) -> Iterator[None]:
        """Inside `apart`, around work that must end within --dist-timeout."""
        with self._watched, self.group.watch(activity):
            yield
