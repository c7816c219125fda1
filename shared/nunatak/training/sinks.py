"""Where figures go: JSON lines, TensorBoard, Weights & Biases. A full disk loses only figures."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nunatak.errors import UserError, describe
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


def _tagged(record: Mapping[str, Any]) -> dict[str, float]:
    return {
        name.replace("valid_", "valid/") if name.startswith("valid_") else f"train/{name}": value
        for name, value in record.items()
        if name != "step" and value is not None
    }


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
            for tag, value in _tagged(record).items():
                self._writer.add_scalar(tag, value, record["step"])
            for name, text in samples.items():  # indented, so that Markdown leaves it alone
                self._writer.add_text(f"valid/{name}", f"    {text}", record["step"])

    def close(self) -> None:
        if not self._has_failed:
            with self._writing():
                self._writer.close()


class WeightsAndBiases:
    """One run for each `exp/`, which a resume continues."""

    def __init__(self, exp_dir: Path, settings: dict[str, Any]) -> None:
        try:
            import wandb
        except ImportError:
            raise UserError("--wandb true needs the wandb package: pip install wandb") from None
        id_file = exp_dir / "wandb" / "run-id.txt"
        if not id_file.is_file():
            write_text(id_file, os.environ.get("WANDB_RUN_ID") or os.urandom(6).hex())
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "nunatak"),
                id=id_file.read_text().strip(),
                resume="allow",
                dir=exp_dir,
                config=settings,
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise UserError(
                f"Weights & Biases did not start ({describe(error)}). Run `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from None
        # Its own step counter cannot go back to a checkpoint, so charts follow ours.
        self._run.define_metric("*", step_metric="step")
        self._table = wandb.Table

    def write(self, record: Mapping[str, Any], samples: Mapping[str, str]) -> None:
        entry: dict[str, Any] = {"step": record["step"], **_tagged(record)}
        if samples:
            entry["valid/samples"] = self._table(["cut", "text"], [*map(list, samples.items())])
        self._run.log(entry)

    def close(self) -> None:
        self._run.finish()
