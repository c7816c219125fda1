"""The fork server. For each client it forks a monitor, which forks the command and waits for it."""

import atexit
import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import shutil
import signal
import socket
import socketserver
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import sitecustomize as client

# None of these may start a thread, since a fork copies only one.
PRELOADED = ("torch", "torch._dynamo", "torch.utils.tensorboard", "lhotse", "av", "sentencepiece")
PRELOADED += ("jinja2", "matplotlib.figure", "scipy.signal", "numba")
STATE = client.inherited_state()


def search_path(request):
    """The sys.path that Python would give the command."""
    first = request["words"][0]
    script = Path(request["cwd"], first)
    folder = request["cwd"] if first.startswith("-") else str(script.resolve().parent)
    return request["path"] if request["safe_path"] else [folder, *request["path"]]


def hides_preloaded_module(folder):
    names = {name.removesuffix(".py") for name in os.listdir(folder)}
    return bool(names & sys.modules.keys() - {"sitecustomize"})


def join_network(namespace):
    if os.readlink(namespace) != os.readlink("/proc/self/ns/net"):
        with open(namespace) as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
                raise OSError(ctypes.get_errno(), "setns failed", namespace)


def become_client(request, files):
    """Take on the client's files, network namespace, environment and signal mask."""
    copies = [fcntl.fcntl(file, fcntl.F_DUPFD, 256) for file in files]  # out of dup2's way
    os.closerange(0, 256)
    for copy, number in zip(copies, request["files"], strict=True):
        os.dup2(copy, number)
        os.close(copy)
    sys.stdout.reconfigure(line_buffering=request["unbuffered"] or os.isatty(1))
    join_network(request["network"])
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    # A spawned rank checks that its launcher is its parent. The rank's own forks need the truth.
    own_id, getppid = os.getpid(), os.getppid
    os.getppid = lambda: request["parent"] if os.getpid() == own_id else getppid()
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    sys.executable, sys.path[:], tempfile.tempdir = (
        request["executable"],
        search_path(request),
        None,
    )
    importlib.invalidate_caches()
    # An unseeded generator must differ between runs here too, or a lost seed would go unnoticed.
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()
    client.run_next_sitecustomize()


def run(words):
    """Run the command as the interpreter would, and return its exit status."""
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        elif words[0] == "-c":
            sys.argv = ["-c", *words[2:]]
            exec(words[1], {"__name__": "__main__"})
        else:
            sys.argv = words
            runpy.run_path(os.path.abspath(words[0]), run_name="__main__")
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def exit_quickly(status):
    """Python's exit, without the 0.3 s that it takes to unload torch."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def relay_signals(connection, command):
    with suppress(OSError):
        while message := connection.recv(1):
            os.kill(command, message[0])
        os.kill(command, signal.SIGKILL)  # The client was killed.


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    socket_type = socket.SOCK_SEQPACKET
    request_queue_size = 64

    def finish_request(self, connection, _):
        message, files, _, _ = socket.recv_fds(connection, 1 << 18, client.MAX_FILES)
        request = marshal.loads(message)
        added = filter(os.path.isdir, set(search_path(request)) - set(sys.path))
        if request["state"] != STATE or any(map(hides_preloaded_module, added)):
            return
        connection.send(b"accepted")
        command = os.fork()
        if not command:
            become_client(request, files)
            exit_quickly(run(request["words"]))
        for file in files:
            os.close(file)
        threading.Thread(target=relay_signals, args=(connection, command), daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
        with suppress(OSError):
            connection.send(b"%d" % status)

    def service_actions(self):
        super().service_actions()
        if select.select([sys.stdin], [], [], 0)[0]:  # The tests have ended.
            shutil.rmtree(Path(self.server_address).parent)
            os._exit(0)


if __name__ == "__main__":
    gc.disable()
    for name in PRELOADED:
        with suppress(ModuleNotFoundError):  # The GPU checks run on machines with fewer packages.
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    server = Server(sys.argv[1], None)
    print("ready", flush=True)
    server.serve_forever(poll_interval=0.1)
