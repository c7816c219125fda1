"""Errors that a user can fix, and how a command reports them."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

EXIT_UNFINISHED = 75  # EX_TEMPFAIL: the run stopped on request, and can be resumed.


class UserError(Exception):
    """Bad input or a bad set-up. The message names the file, the cause and the fix."""


def describe(error: BaseException) -> str:
    """The cause of an error in one line, for use inside a message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def size_text(count: float) -> str:
    """A number of bytes, for a message."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def first_few(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """A list shortened for a message, such as `a, b, c and 9 more`."""
    shown = separator.join(map(str, items[:limit]))
    return f"{shown} and {len(items) - limit} more" if len(items) > limit else shown


def user_message(error: BaseException) -> str | None:
    """The message for the user, or None for a bug, which keeps its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and (error.errno or error.filename):
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{describe(error)}. Check the path, its permissions and the free space."
    return None


@contextmanager
def report_errors() -> Iterator[None]:
    """Wrap a command, so that bad input ends it with one message and a non-zero status."""
    try:
        yield
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to go on.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        sys.exit(141)
    except Exception as error:
        if isinstance(error, OSError) and not error.filename and _is_stdout_stuck():
            error.filename = "standard output"
        message = user_message(error)
        if message is None:
            raise
        sys.exit(f"error: {message}")


def _is_stdout_stuck() -> bool:
    """True if printed text cannot be written, as when it is redirected to a full disk."""
    try:
        sys.stdout.flush()
    except OSError:
        return True
    return False
