"""Names /dev/shm in the errors of worker processes, whose queues and tensors lie there."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from nunatak.errors import UserError


@contextmanager
def needs_shared_memory(flag: str) -> Iterator[None]:
    """Explain a full /dev/shm. `flag` is the one that does without workers."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch raises RuntimeError. A semaphore's OSError names no file, unlike that of a write.
        if os.strerror(errno.ENOSPC) not in str(error) or getattr(error, "filename", None):
            raise
        raise UserError(
            "/dev/shm is full, and worker processes need it. Free or enlarge it (in Docker, with "
            f"--shm-size), or give {flag}."
        ) from None
