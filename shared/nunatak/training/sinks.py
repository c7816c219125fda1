"""Where figures go: JSON lines and TensorBoard. A full disk loses figures, never the run."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nunatak.errors import describe
from nunatak.files import json_line, read_records, write_text

logger = logging.getLogger(__name__)


class _Tolerant:
    def __init__(self, path: Path) -> None:
        self._path, self._has_failed = path, False

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                logger.warning("%s cannot be written (%s).", self._path, describe(error))
            self._has_failed = True


class StepLog(_Tolerant):
    """A JSON line per step."""

    def rewind(self, step: int) -> None:
        """Drop what a crashed run wrote after its last checkpoint, so each step stands once."""
        if self._path.exists():
            kept = [record for record in read_records(self._path) if record["step"] <= step]
            text = "".join(map(json_line, kept))
            if len(text.encode()) != self._path.stat().st_size:
                with self._writing():
                    write_text(self._path, text)

    def write(self, record: dict[str, Any]) -> None:
        with self._writing(), self._path.open("a", encoding="utf-8") as file:
            file.write("\n" * self._has_failed + json_line(record))  # ends a torn line
            file.flush()
            self._has_failed = False


class TensorBoard(_Tolerant):
    def __init__(self, folder: Path, start_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        super().__init__(folder)
        # Its thread would print a traceback for an error that the next call raises here anyway.
        report = threading.excepthook
        threading.excepthook = lambda e: None if isinstance(e.exc_value, OSError) else report(e)
        with self._writing():
            self._writer = SummaryWriter(str(folder), purge_step=start_step + 1, flush_secs=10)

    def write(self, record: Mapping[str, Any], samples: Mapping[str, str]) -> None:
        if self._has_failed:
            return
        with self._writing():
            for name, value in record.items():
                if name != "step" and value is not None:
                    tag = name.replace("valid_", "valid/") if "valid_" in name else f"train/{name}"
                    self._writer.add_scalar(tag, value, record["step"])
            for name, text in samples.items():  # indented, so that Markdown leaves it alone
                self._writer.add_text(f"valid/{name}", f"    {text}", record["step"])

    def close(self) -> None:
        if not self._has_failed:
            with self._writing():
                self._writer.close()
