"""Python commands that start in 0.1 s, forked from a server that has imported torch.

With the variables of `environment`, a new Python process passes its arguments, environment and open
files to the server, and then only relays signals and the exit status. This reaches through shell
scripts and exec, to every stage of run.sh. The server holds third-party packages only, so each
command still imports nunatak for itself.

A process starts in the usual way if a fork could differ from it: see `startup/sitecustomize.py`.
"""

import atexit
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nunatak  # noqa: F401  It sets the OpenMP variables that torch reads.

HERE = Path(__file__).parent
_INITIAL_ENVIRONMENT = dict(os.environ)  # The server must not inherit what one test has set.


def _stop(server):
    print("stop", file=server.stdin, flush=True)
    server.wait()


@functools.cache
def start_server():
    """Return the path of its socket. The server ends when this process does."""
    address = Path(tempfile.mkdtemp(prefix="warm-start-"), "socket")
    server = subprocess.Popen(
        [sys.executable, "-P", HERE / "server.py", address],
        env={**_INITIAL_ENVIRONMENT, "PYTHONPATH": str(HERE / "startup")},
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    atexit.register(_stop, server)
    output = []
    for line in server.stdout:
        if line == "ready\n":
            return address
        output.append(line)
    raise RuntimeError("The fork server did not start:\n" + "".join(output))


def environment(base):
    """`base`, with the variables that send new Python processes to the server."""
    path = os.pathsep.join(filter(None, [str(HERE / "startup"), base.get("PYTHONPATH")]))
    return {**base, "PYTHONPATH": path, "WARM_START_SOCKET": str(start_server())}
