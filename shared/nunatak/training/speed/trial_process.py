"""The process in which the trial runs, so that no crash of a fast path can reach the run."""

import faulthandler
import logging
import multiprocessing
import os
import pickle
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from nunatak.dist import Placement
from nunatak.errors import describe
from nunatak.runtime.ranks.group import Group
from nunatak.runtime.ranks.process import die_with_parent, stop_signals_held
from nunatak.runtime.user_code import import_file
from nunatak.training.speed import compiled
from nunatak.training.speed.paths import PathFailed
from nunatak.training.speed.trial import Trial, Verdict

logger = logging.getLogger(__name__)

MOST_SECONDS = 900  # A trial that shows no progress for so long counts as hung.
NOTICE_SECONDS = 60  # The log says this often that the trial is still at work.
_GPU_IS_TAKEN = "busy or unavailable"  # CUDA says so to a second process in exclusive-process mode.


class StopRequested(Exception):
    """A signal has asked the run to stop, so it must not wait for the trial."""


class _SendProgress(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self._pipe.send(record.getMessage())


def _verdict_on(error: Exception) -> Verdict:
    fault = error.reason if isinstance(error, PathFailed) else describe(error)
    return Verdict(fault=fault, may_pass_later=True)


def _serve(
    pipe: Connection, parent_id: int, device: torch.device, files: Sequence[Path], log: Path
) -> None:
    """Build the trial, and judge each set of paths that arrives, until one of them raises."""
    die_with_parent(parent_id)
    with suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(output, 1)
        os.dup2(output, 2)
    faulthandler.enable()
    compiled.logger.setLevel(logging.INFO)
    compiled.logger.addHandler(_SendProgress(pipe))
    try:
        for file in files:
            import_file(file)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        trial: Trial = pipe.recv()(Group(Placement(), device))
        while True:
            pipe.send(trial.judge(pipe.recv()))
    except Exception as error:
        traceback.print_exc()
        pipe.send(_verdict_on(error))


class TrialProcess:
    """Judges paths in a child process, which is started when needed, and anew after any fault.

    A fault may have spoiled the child's CUDA context, and only a new process gets a new one.
    The child imports the user's `files`, calls `make_trial`, and writes its output to `log`.
    """

    def __init__(
        self,
        make_trial: Callable[[Group], Trial],
        group: Group,
        log: Path,
        files: Sequence[Path] = (),
    ) -> None:
        self._make_trial, self._group, self._log, self._files = make_trial, group, log, files
        self._child: multiprocessing.process.BaseProcess | None = None
        self._here: Trial | None = None  # This serves if the GPU admits no second process.

    def judge(self, paths: tuple[str, ...]) -> Verdict:
        """Judge the last of `paths`, with the others on. With no path, time the plain step."""
        if self._child is None and self._here is None:
            plain = self._start()
            if _GPU_IS_TAKEN in plain.fault:
                logger.info("The GPU is in exclusive-process mode, so the trial runs in this one.")
                return self._judge_here(paths)
            if plain.fault:
                return Verdict(fault=plain.fault, may_pass_later=True)
            if not paths:
                return plain
        return self._judge_here(paths) if self._here else self._ask(paths)

    def _judge_here(self, paths: tuple[str, ...]) -> Verdict:
        try:
            self._here = self._here or self._make_trial(Group(Placement(), self._group.device))
            return self._here.judge(paths)
        except Exception as error:
            return _verdict_on(error)

    def _start(self) -> Verdict:
        try:
            recipe = pickle.dumps(self._make_trial)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            return Verdict(fault=f"the recipe cannot be sent to a new process ({describe(error)})")
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        arguments = (other_end, os.getpid(), self._group.device, self._files, self._log)
        resource_tracker.ensure_running()  # Starting it would unblock the signals held below.
        with stop_signals_held():  # A stop is for the run to answer, so the child ignores it.
            self._child = context.Process(target=_serve, args=arguments)
            self._child.start()
        other_end.close()
        with suppress(OSError):  # If the child has died already, `_ask` finds that out.
            self._pipe.send_bytes(recipe)
        return self._ask(())

    def _ask(self, paths: tuple[str, ...]) -> Verdict:
        assert self._child is not None
        try:
            with suppress(OSError):  # A child that has failed may have left its verdict.
                self._pipe.send(paths)
            verdict = self._wait()
        except (EOFError, OSError):
            self._child.join()
            status = self._child.exitcode or 0
            end = signal.Signals(-status).name if status < 0 else f"status {status}"
            fault = f"it crashed the trial with {end} (see {self._log})"
            verdict = Verdict(fault=fault, may_pass_later=True)
        if verdict.fault:
            self.close()
        return verdict

    def _wait(self) -> Verdict:
        started = noticed = progressed = time.monotonic()
        while True:
            if self._pipe.poll(0.2):
                if isinstance(answer := self._pipe.recv(), Verdict):
                    return answer
                logger.info("%s", answer)
                noticed = progressed = time.monotonic()
            if self._group.stop_requested:
                raise StopRequested
            if self._child and not self._child.is_alive() and not self._pipe.poll():
                raise EOFError  # A process that the child started may keep the pipe open.
            if (now := time.monotonic()) > progressed + MOST_SECONDS:
                return Verdict(fault=f"it hung for {MOST_SECONDS} s", may_pass_later=True)
            if now > noticed + NOTICE_SECONDS:
                logger.info("The trial is still at work, after %.0f s.", now - started)
                noticed = now

    def close(self) -> None:
        """End the child, which frees its memory on the GPU."""
        self._here = None
        if self._child is not None:
            self._child.kill()
            self._child.join()
            self._pipe.close()
            self._child = None
