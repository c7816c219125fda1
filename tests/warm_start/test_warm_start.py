"""A forked command behaves as a fresh process does, and is forked only where it can."""

import signal
import sys

import pytest

import warm_start
from helpers import finish, run, start
from support.namespaces import can_make_hosts

REPORT = """
import os, sys
print(sys.argv[1:], sys.path, sys.executable, os.getcwd(), os.environ["GIVEN"], __name__, __file__)
sys.exit("error: the end")
"""
WAIT = "import os, time; print(os.getpid(), flush=True); time.sleep(100)"


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(text)
        return [sys.executable, tmp_path / "script.py"]

    return write


def test_arguments_paths_and_exit_status_are_those_of_a_fresh_process(script, tmp_path):
    script(REPORT)
    options = {"cwd": tmp_path, "env": {"GIVEN": "é", "PYTHONPATH": warm_start.HERE / "startup"}}
    for command in (["script.py"], ["-P", "script.py"], ["-m", "script"]):
        fresh, forked = (
            finish(start(sys.executable, *command, "a b", warm=warm, **options), status=1)
            for warm in (False, True)
        )
        assert forked == fresh and "['a b']" in forked and "error: the end" in forked


def test_a_command_is_forked_unless_it_could_differ(script, tmp_path):
    command = script("import sys; print('torch' in sys.modules)")
    assert run(*command) == run("bash", "-c", '"$@"', "bash", *command) == "True\n"
    for name in ("OMP_NUM_THREADS", "CXX", "TRITON_INTERPRET"):
        assert run(*command, env={name: 3}) == "False\n"
    (tmp_path / "lhotse.py").touch()
    assert run(*command) == "False\n"


def test_unseeded_generators_differ_between_commands(script):
    command = script("import numpy, torch; print(torch.rand(1).item(), numpy.random.rand())")
    assert not set(run(*command).split()) & set(run(*command).split())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_forked_command(script, number):
    process = start(*script(WAIT), warm=True)
    assert int(process.stdout.readline()) != process.pid
    process.send_signal(number)
    finish(process, status=-number, timeout=60)  # It returns once the fork has closed the pipe.


def test_the_fork_joins_the_commands_network_namespace(need, script):
    need(can_make_hosts(), "network namespaces need root and iproute2")
    command = script("import socket, sys; print('torch' in sys.modules, socket.if_nameindex())")
    fresh, forked = (run("unshare", "-n", *command, warm=warm) for warm in (False, True))
    assert forked == fresh.replace("False", "True")
