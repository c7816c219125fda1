"""The cache of the trial's verdicts, keyed by device, torch build, model and batch size."""

import importlib.metadata
import inspect
import platform
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch

from nunatak.config import from_values
from nunatak.files import cache_folder, content_hash, digest, json_line, read_records, write_text
from nunatak.models import kernels
from nunatak.tasks.base import Task
from nunatak.training.speed.paths import COMPILE
from nunatak.training.speed.trial import Verdict
from nunatak.training.speed.trial_process import TrialProcess


def describe_setup(device: torch.device) -> str:
    """The device and the torch, CUDA, cuDNN and Triton versions, in one line."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    parts = [f"{device.type} ({name})", f"torch {torch.__version__}"]
    if device.type == "cuda":
        parts += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
        with suppress(importlib.metadata.PackageNotFoundError):
            parts.append(f"Triton {importlib.metadata.version('triton')}")
    return ", ".join(parts)


def _code_hashes(task: Task) -> list[str]:
    """Hashes of the model's and the fast paths' source files, so an edit invalidates the cache."""
    files = {*Path(kernels.__file__).parent.glob("*.py"), *Path(__file__).parent.glob("*.py")}
    for kind in {base for module in task.modules() for base in type(module).__mro__}:
        with suppress(TypeError, OSError):  # Built-in classes and those of a notebook have no file.
            files.add(Path(inspect.getfile(kind)))
    return sorted(content_hash(file) for file in files if file.is_file())


class Verdicts:
    """Returns the cached verdict for a set of paths, and runs the trial on a miss."""

    def __init__(self, trial: TrialProcess, task: Task, setup: str, code_folder: Path) -> None:
        """`setup` is the rest of the cache key."""
        parameters = [(name, p.shape, p.requires_grad) for name, p in task.named_parameters()]
        model = (str(task), parameters, list(task.loss_weights), _code_hashes(task))
        self._trial, self._key, self._code_folder = trial, digest(setup, model), code_folder

    def judge(self, paths: tuple[str, ...], *, retries_fault: bool = False) -> Verdict:
        # If the compiled code is deleted, its verdict goes too, and one trial compiles it again.
        folder = self._code_folder if COMPILE in paths else cache_folder("verdicts")
        # Each verdict has a file of its own, so nodes that share the folder need no lock.
        file = folder / f"{self._key}-{'-'.join(paths) or 'plain'}.json"
        for record in read_records(file):
            verdict = from_values(Verdict, record)
            if verdict.speed or (verdict.fault and not retries_fault):
                return verdict
        verdict = self._trial.judge(paths)
        if not verdict.is_transient:
            with suppress(OSError):  # Without a cache, the trial merely runs again next time.
                write_text(file, json_line(asdict(verdict)))
        return verdict
