"""Real ranks that start in milliseconds, forked from a server that has imported torch.

They find their place in RANK and WORLD_SIZE, as under torchrun. A fault is a function of
`support/faults.py`, which runs in the rank before train.py does.
"""

import multiprocessing
import os
import signal
import time
from contextlib import suppress

import warm_start
from helpers import RECIPE, STARTED, free_port, train_flags

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "lhotse", "scipy.signal", "nunatak.recipe.train", "nunatak.recipe.scripts"]
)


def _rank(argv, environment, log, fault, recipe):
    from nunatak.recipe.find import load_build, load_datamodule
    from nunatak.recipe.scripts import train_main

    os.setsid()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1), os.dup2(descriptor, 2)
    if fault:
        fault()
    train_main(load_datamodule(recipe), None, argv, build=load_build(recipe))


class Ranks:
    """`faults` and `extra` map a rank to its fault and to flags of its own.

    With `warm_children`, the Python processes that a rank spawns come from `warm_start`.
    """

    def __init__(
        self,
        work,
        *flags,
        world=2,
        faults=None,
        extra=None,
        absent=(),
        port=None,
        recipe=RECIPE,
        warm_children=False,
    ):
        shared = {"WORLD_SIZE": str(world), "MASTER_PORT": str(port or free_port())}
        if warm_children:
            shared = warm_start.environment({**os.environ, **shared})
        self.logs, self.processes = {}, {}
        for rank in set(range(world)) - set(absent):
            argv = train_flags(work, *flags, *(extra or {}).get(rank, ()))
            place = {**shared, "RANK": str(rank), "LOCAL_RANK": "0"}  # a node each
            self.logs[rank] = work / f"rank-{rank}-{time.monotonic_ns()}.txt"
            arguments = (argv, place, self.logs[rank], (faults or {}).get(rank), recipe)
            self.processes[rank] = _CONTEXT.Process(target=_rank, args=arguments)
            self.processes[rank].start()
            STARTED.append(self.processes[rank])

    def output(self, rank):
        return self.logs[rank].read_text()

    def signal(self, rank, number):
        os.kill(self.processes[rank].pid, number)

    def wait(self, ranks=None, timeout=150):
        """The exit statuses. Checks that these ranks leave no process, and ends the others."""
        ranks = sorted(self.processes) if ranks is None else ranks
        deadline = time.monotonic() + timeout
        try:
            for rank in ranks:
                self.processes[rank].join(max(0, deadline - time.monotonic()))
                assert self.processes[rank].exitcode is not None, f"a hang:\n{self.output(rank)}"
            for rank in ranks:
                assert_no_process_left(self.processes[rank].pid)
            return [self.processes[rank].exitcode for rank in ranks]
        finally:
            for process in self.processes.values():
                process.kill()
                process.join()

    def succeed(self):
        statuses = self.wait()
        assert set(statuses) == {0}, "\n".join(map(self.output, self.logs))
        return self.output(0)

    def fail(self, ranks=None):
        """The outputs of ranks that must all fail with a message."""
        ranks = sorted(self.processes) if ranks is None else ranks
        statuses, outputs = self.wait(ranks), [self.output(rank) for rank in ranks]
        assert set(statuses) == {1}, outputs
        assert all("error: " in text and "Traceback" not in text for text in outputs), outputs
        return [text[text.rindex("error: ") :] for text in outputs]


def living_processes(session):
    """Zombies do not count: a container may have nothing that reaps them."""
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{name}/stat") as file:
            state, _, _, its_session = file.read().rpartition(")")[2].split()[:4]
            found += [int(name)] * (int(its_session) == session and state != "Z")
    return found


def assert_no_process_left(session):
    deadline = time.monotonic() + 10
    while (left := living_processes(session)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        os.kill(process, signal.SIGKILL)
    assert not left
