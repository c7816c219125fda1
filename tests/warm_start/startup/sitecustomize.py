"""The fork server's client. Python imports this at start-up, before it runs the command."""

import importlib.machinery
import marshal
import os
import resource
import signal
import socket
import sys

# Prefixes of the variables that Python, the loader or a preloaded package reads at start-up.
READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "OMP_", "GOMP_", "MKL_", "LHOTSE_", "NUMBA_")
READ_AT_START += ("TORCH", "PYTORCH_", "TRITON_", "INDUCTOR_", "CXX", "MPL")
# The fork applies these itself, or they are read when they are used.
HARMLESS = ("PYTHONPATH", "PYTHONUNBUFFERED", "TORCHINDUCTOR_CACHE_DIR")
HARMLESS += ("TORCHELASTIC_", "TORCH_NCCL_")
RELAYED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1)
MAX_FILES = 64


def inherited_state():
    """What a fork takes from the server. The server refuses a client that differs in any of it."""
    names = [name for name in os.environ if name.startswith(READ_AT_START)]
    return (
        sys.prefix,
        {name: os.environ[name] for name in names if not name.startswith(HARMLESS)},
        [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "pid", "user", "uts")],
        [resource.getrlimit(kind) for kind in (resource.RLIMIT_FSIZE, resource.RLIMIT_AS)],
        (os.getuid(), os.sched_getaffinity(0)),
    )


def command_words():
    """The command after the interpreter's options, if it is one that a fork can run.

    Tests of what a command imports use -c or -X importtime, so both get a fresh interpreter.
    """
    words = sys.orig_argv[1:]
    while words and words[0] in ("-P", "-u"):
        words.pop(0)
    is_spawned = words[-1:] == ["--multiprocessing-fork"] and words[0] == "-c"
    if words and (words[0] == "-m" or words[0].endswith(".py") or is_spawned):
        return words
    return None


def hand_over(address, words):
    """Return only if the server refuses."""
    # The listing includes its own descriptor, which is closed by the time it is checked.
    files = [int(n) for n in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{n}")]
    relayed = [int(number) for number in RELAYED if signal.getsignal(number) != signal.SIG_IGN]
    request = {
        "state": inherited_state(),
        "words": words,
        "executable": sys.executable,
        "path": sys.path,
        "safe_path": sys.flags.safe_path,
        "unbuffered": sys.stdout.write_through,
        "environment": dict(os.environ),
        "cwd": os.getcwd(),
        "parent": os.getppid(),
        "network": f"/proc/{os.getpid()}/ns/net",
        "files": files,
        "blocked": [int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, ())],
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [marshal.dumps(request)], files)
        if server.recv(16) != b"accepted":
            return
        for number in relayed:
            signal.signal(number, lambda number, _: server.send(bytes([number])))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED)
        status = int(server.recv(16) or 1)
    if status < 0:  # The command died of a signal, so this process does too.
        if -status in RELAYED:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def run_next_sitecustomize():
    """This file hides any other of its name, such as the simulated GPU's."""
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
        exec(spec.loader.get_code("sitecustomize"), {})


# k2's environment has a Python that is too old for sys.orig_argv.
if "WARM_START_SOCKET" in os.environ and hasattr(sys, "orig_argv") and command_words():
    hand_over(os.environ["WARM_START_SOCKET"], command_words())
run_next_sitecustomize()
