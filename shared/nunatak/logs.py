"""Logging to the terminal and to rotating files."""

import logging
import sys
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from tqdm import tqdm

LOG_FILE_BYTES = 10_000_000
LOG_FILES_KEPT = 5
FILE_ONLY = {"file_only": True}  # as `extra`, keeps a record off the terminal

_logger = logging.getLogger("nunatak")


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "file_only", False):
            label = "warning: " if record.levelno == logging.WARNING else ""
            with suppress(OSError):  # a closed terminal or a full disk must not end a run
                tqdm.write(label + record.getMessage(), file=sys.stderr)


class _File(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # a full disk must not end a run
            super().handleError(record)


def log_to_terminal(level: int = logging.INFO) -> None:
    handler = _Terminal(level)
    _logger.handlers = [handler]
    _logger.setLevel(logging.INFO)
    _logger.propagate = False


def log_to_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _File(path, maxBytes=LOG_FILE_BYTES, backupCount=LOG_FILES_KEPT, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    _logger.addHandler(handler)


def progress_bar(
    label: str, total: float | None, unit: str, *, shown: bool = True, delay: float = 0
) -> tqdm:
    """A bar that appears after `delay` seconds. In a log file it redraws only twice a minute."""
    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        dynamic_ncols=True,
        mininterval=0.2 if is_terminal else 30,
        maxinterval=60,
        disable=not shown,
        delay=delay,
    )
