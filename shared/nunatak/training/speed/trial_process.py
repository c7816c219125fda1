"""Runs the trial in a subprocess, so that a crashing fast path cannot take training down."""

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
from multiprocessing.process import BaseProcess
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

TIMEOUT_SECONDS = 900  # without progress, after which the trial counts as hung
NOTICE_SECONDS = 60  # interval of the "still running" log line
_GPU_IS_TAKEN = "busy or unavailable"  # CUDA's error in exclusive-process mode


class StopRequested(BaseException):
    """A stop signal arrived during the trial. Like KeyboardInterrupt, it is no path's fault."""


class _SendProgress(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self._pipe.send(record.getMessage())


def _verdict_on(error: Exception) -> Verdict:
    fault = error.reason if isinstance(error, PathFailed) else describe(error)
    return Verdict(fault=fault, is_transient=True)


def _serve(
    pipe: Connection, parent_id: int, device: torch.device, files: Sequence[Path], log: Path
) -> None:
    """Child process: build the trial, then judge each request until one raises."""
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
    """Runs the trial in a child process, started on demand and restarted after any fault.

    A fault may corrupt the CUDA context, and only a new process gets a fresh one. The child
    imports the user's `files`, calls `make_trial`, and writes its output to `log`.
    """

    def __init__(
        self,
        make_trial: Callable[[Group], Trial],
        group: Group,
        log: Path,
        files: Sequence[Path] = (),
    ) -> None:
        self._make_trial, self._group, self._log, self._files = make_trial, group, log, files
        self._child: BaseProcess | None = None
        self._in_process: Trial | None = None  # for a GPU that admits no second process

    def judge(self, paths: tuple[str, ...]) -> Verdict:
        """`Trial.judge`, with any error, crash or hang turned into a verdict."""
        try:
            if self._in_process is None:
                verdict = self._ask(self._child or self._start(), paths)
                if verdict.fault:
                    self.close()
                if _GPU_IS_TAKEN not in verdict.fault:
                    return verdict
                logger.info("The GPU is in exclusive-process mode, so the trial runs in this one.")
                self._in_process = self._make_trial(Group(Placement(), self._group.device))
            return self._in_process.judge(paths)
        except Exception as error:
            return _verdict_on(error)

    def _start(self) -> BaseProcess:
        recipe = pickle.dumps(self._make_trial)  # The child unpickles it after importing `files`.
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        arguments = (other_end, os.getpid(), self._group.device, self._files, self._log)
        resource_tracker.ensure_running()  # Starting it would unblock the signals held below.
        with stop_signals_held():  # The parent handles stop signals, so the child blocks them.
            self._child = context.Process(target=_serve, args=arguments)
            self._child.start()
        other_end.close()
        with suppress(OSError):  # `_ask` notices a child that is already dead.
            self._pipe.send_bytes(recipe)
        return self._child

    def _ask(self, child: BaseProcess, paths: tuple[str, ...]) -> Verdict:
        with suppress(OSError):  # A child that has failed may have left its verdict in the pipe.
            self._pipe.send(paths)
        started = noticed = progressed = time.monotonic()
        with suppress(EOFError, OSError):
            # A crash gives no EOF while a process that the child started holds the pipe open.
            while child.is_alive() or self._pipe.poll():
                if self._pipe.poll(0.2):
                    if isinstance(answer := self._pipe.recv(), Verdict):
                        return answer
                    logger.info("%s", answer)
                    noticed = progressed = time.monotonic()
                if self._group.stop_requested:
                    raise StopRequested
                if (now := time.monotonic()) > progressed + TIMEOUT_SECONDS:
                    return Verdict(fault=f"it hung for {TIMEOUT_SECONDS} s", is_transient=True)
                if now > noticed + NOTICE_SECONDS:
                    logger.info("The trial is still running, after %.0f s.", now - started)
                    noticed = now
        child.join()
        status = child.exitcode or 0
        end = signal.Signals(-status).name if status < 0 else f"status {status}"
        return Verdict(
            fault=f"it crashed the trial with {end} (see {self._log})", is_transient=True
        )

    def close(self) -> None:
        """Kill the child, which frees its GPU memory."""
        self._in_process = None
        if self._child is not None:
            self._child.kill()
            self._child.join()
            self._pipe.close()
            self._child = None
