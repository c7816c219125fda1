"""Running k2's searches, in this process or in k2's own environment, and passing them graphs."""

import contextlib
import functools
import importlib
import logging
import os
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nunatak.decoding.graph.fst import Fst
from nunatak.errors import UserError, describe
from nunatak.k2ops import worker

logger = logging.getLogger(__name__)

INSTALL_K2 = (
    "Install k2 beside this torch, or run `tools/install_k2.sh DIR` "
    "and pass --k2-python DIR/bin/python."
)


class K2InProcess:
    """Calls a `K2Decoder` directly, where k2 is installed beside nunatak."""

    name = "k2"

    def __init__(self) -> None:
        self._decoder = importlib.import_module("nunatak.k2ops.search").K2Decoder()

    def call(self, method: str, **arguments: Any) -> Any:
        return getattr(self._decoder, method)(**arguments)

    def close(self) -> None:
        self._decoder = None


class K2Subprocess:
    """Calls a `K2Decoder` over pipes, in a worker that runs under another Python that has k2."""

    name = "k2 subprocess"

    def __init__(self, python: Path) -> None:
        found = shutil.which(python.expanduser())
        if found is None:
            raise UserError(f"--k2-python {python}: there is no such program. {INSTALL_K2}")
        self._python = python
        # A file, since a pipe that nobody reads would fill up and stall the worker.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [found, "-E", "-s", worker.__file__],  # Our PYTHONPATH is for another Python.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=k2_environment(Path(found)),
            )
        except OSError as error:
            self._log.close()
            raise UserError(
                f"--k2-python {python}: cannot be run ({describe(error)}). {INSTALL_K2}"
            ) from None
        self._stop = weakref.finalize(self, _stop, self._process, self._log, os.getpid())
        try:
            worker.receive(self._process.stdout)
        except (EOFError, ValueError, TypeError):
            raise UserError(
                f"--k2-python {python}: not a Python that has k2 ({self._cause()}). {INSTALL_K2}"
            ) from None

    def call(self, method: str, **arguments: Any) -> Any:
        try:
            worker.send(self._process.stdin, {"method": method, **arguments})
            return worker.receive(self._process.stdout)["result"]
        except (EOFError, BrokenPipeError):
            raise UserError(
                f"k2 stopped under {self._python} ({self._cause()}). If memory ran out, "
                "lower --max-duration or use a smaller language model."
            ) from None

    def close(self) -> None:
        self._stop()

    def _cause(self) -> str:
        """Stop the worker, and say in one line why it failed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        self.close()
        status = self._process.returncode
        ending = f"signal {-status}" if status < 0 else f"exit status {status}"
        # A failed check in k2 is followed by a stack trace and a request for a bug report.
        causes = [line for line in lines if "[F]" in line or "Error" in line][:1] or lines[-1:]
        return ": ".join([ending, *(cause.strip()[-300:] for cause in causes)])


K2 = K2InProcess | K2Subprocess


def _stop(process: Any, log: Any, owner: int) -> None:
    if os.getpid() != owner:  # A forked loader worker is ending.
        return
    process.kill()
    process.wait()
    for file in (process.stdin, process.stdout, log):
        with contextlib.suppress(BrokenPipeError):
            file.close()


def k2_environment(python: Path) -> dict[str, str]:
    """Return the worker's variables, which let k2 find the libpython of its own environment."""
    folders = [str(python.resolve().parent.parent / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def k2_imports() -> bool:
    try:
        importlib.import_module("nunatak.k2ops.search")
    except (ImportError, OSError):  # A k2 that was built for another torch also fails so.
        return False
    return True


def find_k2(python: Path | None) -> K2 | None:
    """Start k2 under `python` if that is given, or else in this process if it can be imported."""
    if python is not None:
        return K2Subprocess(python)
    return K2InProcess() if k2_imports() else None


def k2_device(k2: K2, wanted: torch.device) -> str:
    """Name the device for k2's search: the model's, or the CPU if k2 cannot run there."""
    if wanted.type == "cpu" or k2.call("runs_on", device=str(wanted)):
        return str(wanted)
    _warn_of_cpu_search()
    return "cpu"


@functools.cache  # The warning is given once, and not for each batch.
def _warn_of_cpu_search() -> None:
    logger.warning(
        "This k2 was not built for this GPU, so its search runs on the CPU. For more speed, "
        "install a k2 that was: see docs/decoding.md."
    )


def k2_arcs(fst: Fst, label_shift: int) -> tuple[Tensor, Tensor]:
    """Return the arcs as `K2Decoder` takes them, and their output labels.

    k2 allows one final state, which must be the last, and the arcs into it have the label -1.
    """
    ending = np.flatnonzero(np.isfinite(fst.finals))
    places = np.cumsum(fst.degrees)[ending]
    arcs = np.empty((len(fst.arcs) + len(ending), 4), np.int32)
    arcs[:, 0] = np.insert(fst.sources, places, ending)
    arcs[:, 1] = np.insert(fst.arcs["target"], places, len(fst.finals))
    arcs[:, 2] = np.insert(fst.arcs["input"] + label_shift, places, -1)
    arcs[:, 3] = (-np.insert(fst.arcs["cost"], places, fst.finals[ending])).view(np.int32)
    return torch.from_numpy(arcs), torch.from_numpy(np.insert(fst.arcs["output"], places, -1))
