import sys

import pytest

from helpers import run

PROGRAM = """
import os, subprocess, sys, time
del os.environ["OMP_NUM_THREADS"]
for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
    os.environ.pop(name, None)
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import nunatak, torch
from nunatak.runtime.busy_cpu import yield_to_other_processes

def threads():
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(2)
values = torch.randn(1_000_000)
total, before = values.sum(), threads()
hog = subprocess.Popen([sys.executable, "-c", "while True: pass"])
try:
    yield_to_other_processes()
    deadline = time.monotonic() + 60
    while threads() < before + 3 and time.monotonic() < deadline:
        time.sleep(0.1)
    print(threads() - before >= 3, torch.get_num_threads(), torch.equal(values.sum(), total))
finally:
    hog.kill()
"""


@pytest.mark.slow
def test_a_busy_machine_gets_the_sleeping_team_and_sums_round_as_before():
    assert run(sys.executable, "-c", PROGRAM).split() == ["True", "2", "True"]
