"""These tests run on the GPU if there is one, and otherwise on the simulated GPU.

Two marks tie a test to one of them. The others are deselected, since CI allows no skip.
"""

import multiprocessing
import os
import traceback
from pathlib import Path

import pytest
import scipy.signal  # noqa: F401  Each forked test would otherwise import these two anew.
import torch
import torch._dynamo

import simulated_gpu
import warm_start
from helpers import STARTED

HAS_GPU = torch.cuda.device_count() > 0


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu: it needs Triton, inductor, streams or NCCL")
    config.addinivalue_line("markers", "simulated_gpu(**card): it needs this simulated card")


def pytest_collection_modifyitems(config, items):
    mark = "simulated_gpu" if HAS_GPU else "real_gpu"
    others = [item for item in items if item.get_closest_marker(mark)]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.fixture(autouse=True)
def own_verdicts(request, tmp_path):
    if not HAS_GPU:  # On a real GPU the tests share their compiled code.
        request.getfixturevalue("private_cache")


def _call_on_simulated_gpu(test, arguments, card, report):
    try:
        os.environ.update(warm_start.environment(os.environ))  # for the trial's child process
        simulated_gpu.install(**card)
        test(**arguments)
    except BaseException:
        report.write_text(traceback.format_exc())
    finally:
        for process in STARTED:
            process.kill()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """The simulation cannot be undone, so each test gets a process of its own."""
    if HAS_GPU:
        return None
    warm_start.start_server()  # before the fork, so that all tests share one
    mark = pyfuncitem.get_closest_marker("simulated_gpu")
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    report = Path(pyfuncitem.funcargs["tmp_path"], "failure.txt")
    child = multiprocessing.get_context("fork").Process(
        target=_call_on_simulated_gpu,
        args=(pyfuncitem.obj, arguments, mark.kwargs if mark else {}, report),
    )
    child.start()
    try:
        child.join()
    finally:
        child.kill()
    if report.exists() or child.exitcode:
        pytest.fail(report.read_text() if report.exists() else f"status {child.exitcode}", False)
    return True
