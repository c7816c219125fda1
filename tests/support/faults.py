"""Faults to inject into a rank. Each wraps a function of the running program."""

import errno
import functools
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch

import simulated_gpu
from nunatak.data.batching.dataset import SpeechDataset
from nunatak.tasks.asr.task import AsrTask
from nunatak.training import memory
from nunatak.training.speed import choice
from nunatak.training.stepper import Stepper


def fault(function):
    """`fault(f)(arguments)` is something that can be sent to a rank, and called there."""

    @functools.wraps(function)
    def plan(*arguments):
        return functools.partial(_run, function.__name__, *arguments)

    return plan


def _run(name, *arguments):
    globals()[name].__wrapped__(*arguments)


def _before(owner, name, hook):
    """Call hook(number of this call, *its arguments) before each call."""
    original, calls = getattr(owner, name), [0]

    @functools.wraps(original)
    def wrapped(*arguments, **options):
        calls[0] += 1
        hook(calls[0], *arguments)
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


@fault
def signal_at_step(step, number):
    """Steps count from this process's first."""
    _before(Stepper, "step", lambda n, *_: n == step and os.kill(os.getpid(), number))


@fault
def killed_while_saving(name, moment):
    """`writing`: the temporary file is half written. `renamed`: it has just got its name."""
    replace = Path.replace

    def dying_replace(path, target):
        if Path(target).name == name and moment == "writing":
            os.truncate(path, path.stat().st_size // 2)
        else:
            replace(path, target)
        if Path(target).name == name:
            os.kill(os.getpid(), signal.SIGKILL)

    Path.replace = dying_replace


@fault
def slow_reader(seconds, from_batch=1):
    _before(SpeechDataset, "__getitem__", lambda n, *_: n >= from_batch and time.sleep(seconds))


@fault
def variable(name, value):
    os.environ[name] = str(value)


@fault
def together(*faults):
    for each in faults:
        each()


@fault
def on_simulated_gpu(card=None):
    simulated_gpu.install(**card or {})


@fault
def no_trial(paths):
    """These paths are taken unchecked, and --max-duration auto may give a whole epoch a batch."""
    choice._try_paths, memory.FEWEST_STEPS = lambda *_: paths, 1


@fault
def slow_warm_up(seconds):
    _before(Stepper, "_capture", lambda *_: time.sleep(seconds))


@fault
def short_default_timeout():
    """A process group that is given no timeout then waits for 2 s, and not for 30 minutes."""
    torch.distributed.distributed_c10d.default_pg_timeout = timedelta(seconds=2)


@fault
def bad_loss(steps, kind="loss"):
    """`loss`: infinite, with finite gradients. `gradient`: NaN, with a finite loss."""
    now, forward = [0], AsrTask.forward
    _before(Stepper, "step", lambda n, *_: now.__setitem__(0, n))

    def spoiled(task, batch):
        losses = forward(task, batch)
        if now[0] in steps and kind == "loss":
            losses["ctc"] = losses["ctc"] + torch.inf
        elif now[0] in steps:
            losses["ctc"].register_hook(lambda gradient: gradient * torch.nan)
        return losses

    AsrTask.forward = spoiled


@fault
def small_memory(frames, from_step=0):
    now = [0]
    _before(Stepper, "step", lambda n, *_: now.__setitem__(0, n))

    def allocate(_, _task, batch):
        if now[0] >= from_step and batch.features.size(0) * batch.features.size(1) > frames:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    _before(AsrTask, "forward", allocate)


@fault
def no_memory_to_validate():
    def allocate(_, task, _batch):
        if task.step:  # The check at the start passes.
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    _before(AsrTask, "evaluate", allocate)


@fault
def signal_in_validation(number):
    _before(Stepper, "evaluate", lambda n, *_: n == 1 and os.kill(os.getpid(), number))


@fault
def bug_at_step(step):
    _before(Stepper, "step", lambda n, *_: n == step and 1 / 0)


@fault
def files_vanish(step, paths):
    _before(Stepper, "step", lambda n, *_: n == step and [p.write_bytes(b"junk") for p in paths])


@fault
def disk_fills(step):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _before(Stepper, "step", lambda n, *_: n == step and setattr(os, "fsync", full))


@fault
def save_first_gradient(path):
    def save(_, stepper, lr):
        if lr and not path.exists():
            torch.save({name: p.grad for name, p in stepper.task.named_parameters()}, path)

    _before(Stepper, "_update", save)


@fault
def log_audio_reads(path):
    def log(_, _dataset, request):
        with path.open("a") as file:
            file.write(f"{request.epoch} {len(request.items)}\n")

    _before(SpeechDataset, "__getitem__", log)


@fault
def no_memory_for_backward(frames):
    def allocate(_, _stepper, batch, _counts):
        if batch.features.size(0) * batch.features.size(1) > frames:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    _before(Stepper, "backward", allocate)
