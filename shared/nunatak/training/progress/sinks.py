"""Writes metrics and samples to files, TensorBoard and W&B. A full disk loses only these."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nunatak.errors import UserError, describe
from nunatak.files import append_text, json_line, read_records, write_text
from nunatak.files.ownership import is_own, remove_own
from nunatak.reporting.media import MEDIA_LOG, Picture, Sample, Sound

logger = logging.getLogger(__name__)


class _Tolerant:
    """A writer that warns once if it cannot write, and lets training go on."""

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
    """A file with one JSON line for each logged step."""

    def rewind(self, step: int) -> None:
        """Drop what a crashed run wrote after its last checkpoint, so no step is logged twice."""
        if is_own(self._path):
            kept = [record for record in read_records(self._path) if record["step"] <= step]
            text = "".join(map(json_line, kept))
            if len(text.encode()) != self._path.stat().st_size:
                with self._writing():
                    write_text(self._path, text)

    def write(self, record: dict[str, Any]) -> None:
        with self._writing():
            # A failed write may have left half a line.
            append_text(self._path, "\n" * self._has_failed + json_line(record))
            self._has_failed = False


def texts_of(samples: Mapping[str, Sample]) -> dict[str, str]:
    return {name: sample for name, sample in samples.items() if isinstance(sample, str)}


class MediaLog(_Tolerant):
    """Saves images and audio as files in `media/`, and shows them in `report.html`."""

    def __init__(self, exp_dir: Path, start_step: int) -> None:
        super().__init__(exp_dir / "media")
        self._exp_dir, self._listing = exp_dir, StepLog(exp_dir / MEDIA_LOG)
        with self._writing():
            for path in self._path.glob("step-*"):
                if (step := path.name.split("-")[1]).isdecimal() and int(step) > start_step:
                    remove_own(path)
        self._listing.rewind(start_step)

    def write(self, record: Mapping[str, Any], samples: Mapping[str, Sample]) -> None:
        media = {name: sample for name, sample in samples.items() if not isinstance(sample, str)}
        if not media:
            return
        from nunatak.reporting.page import write_page  # It is slow to import.

        items = []
        with self._writing():
            for name, sample in media.items():
                path = self._path / f"step-{record['step']}-{name}{sample.suffix}"
                sample.save(path)
                items.append({"file": f"media/{path.name}", "caption": sample.caption})
            self._listing.write({"step": record["step"], "epoch": record["epoch"], "items": items})
            write_page(self._exp_dir, f"Training: {self._exp_dir.name}")

    def close(self) -> None:
        """Nothing stays open."""


def _tagged(record: Mapping[str, Any]) -> dict[str, float]:
    """Name each metric as the dashboards group them, such as train/loss and valid/loss."""
    return {
        name.replace("valid_", "valid/") if name.startswith("valid_") else f"train/{name}": value
        for name, value in record.items()
        if name != "step" and value is not None
    }


class TensorBoard(_Tolerant):
    """Writes TensorBoard's event files, and hides any earlier events after `start_step`."""

    def __init__(self, folder: Path, start_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # It is slow to import.

        super().__init__(folder)
        # Its thread would print a traceback for an error that the next call raises here anyway.
        report = threading.excepthook
        threading.excepthook = lambda e: None if isinstance(e.exc_value, OSError) else report(e)
        with self._writing():
            self._writer = SummaryWriter(str(folder), purge_step=start_step + 1, flush_secs=10)

    def write(self, record: Mapping[str, Any], samples: Mapping[str, Sample]) -> None:
        if self._has_failed:
            return
        with self._writing():
            for tag, value in _tagged(record).items():
                self._writer.add_scalar(tag, value, record["step"])
            for name, sample in samples.items():
                self._add(f"valid/{name}", sample, record["step"])

    def _add(self, tag: str, sample: Sample, step: int) -> None:
        if isinstance(sample, Picture):
            self._writer.add_image(tag, sample.pixels, step, dataformats="HWC")
        elif isinstance(sample, Sound):
            self._writer.add_audio(tag, sample.samples, step, sample.sample_rate)
        else:  # The text is indented, so that Markdown leaves it alone.
            self._writer.add_text(tag, f"    {sample}", step)

    def close(self) -> None:
        if not self._has_failed:
            with self._writing():
                self._writer.close()


class WeightsAndBiases:
    """Logs to Weights & Biases. Each `exp/` folder is one run there, which a resume continues."""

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
        self._table, self._image, self._audio = wandb.Table, wandb.Image, wandb.Audio

    def write(self, record: Mapping[str, Any], samples: Mapping[str, Sample]) -> None:
        entry: dict[str, Any] = {"step": record["step"], **_tagged(record)}
        if texts := texts_of(samples):
            rows = [[name, text] for name, text in texts.items()]
            entry["valid/samples"] = self._table(["id", "text"], rows)
        for name, sample in samples.items():
            if isinstance(sample, Picture):
                entry[f"valid/{name}"] = self._image(sample.pixels, caption=sample.caption)
            elif isinstance(sample, Sound):
                entry[f"valid/{name}"] = self._audio(
                    sample.samples, sample.sample_rate, sample.caption
                )
        self._run.log(entry)

    def close(self) -> None:
        self._run.finish()
