"""The same train.py under every launcher of one machine."""

import os
import re
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest

from forked import Ranks, assert_no_process_left
from helpers import (
    NUNATAK,
    RECIPE,
    ROOT,
    TORCHRUN,
    cuts_by_epoch,
    finish,
    free_port,
    last_checkpoint,
    refused,
    run,
    same_weights,
    start,
    train_command,
    train_flags,
    wait_until,
)
from nunatak.files import read_records
from support import faults

LAUNCH_NODE = ROOT / "tools/launch_node.sh"
FLAGS = ["--num-epochs", 12, "--save-every-n", 5, "--keep-last-k", 2]


@pytest.fixture(scope="session")
def reference(build_once, prepared):
    def build(folder):
        Ranks(shutil.copytree(prepared, folder), *FLAGS).succeed()

    return build_once("two-ranks", build) / "exp"


def rank_process(work, rank):
    log = (work / f"exp/log/log-train-rank-{rank}.txt").read_text()
    return int(re.findall(r"is process (\d+)", log)[-1])


def has_passed(work, step):
    return lambda: len(read_records(work / "exp/cuts-rank-1.jsonl")) > step


def test_ranks_share_each_epoch_in_a_new_order(reference):
    epochs = cuts_by_epoch(reference)
    assert all(len(ids) == len(set(ids)) == 41 for ids in epochs.values())
    assert len({tuple(ids) for ids in epochs.values()}) == 12
    first, second = (read_records(reference / f"cuts-rank-{rank}.jsonl") for rank in (0, 1))
    assert [line["step"] for line in first] == [line["step"] for line in second]


@pytest.mark.slow
def test_spawn_survives_ctrl_c_and_a_busy_port(work, reference):
    command = train_command(work, *FLAGS, "--world-size", 2, "--num-workers", 1)
    process = start(*command, start_new_session=True)
    wait_until(has_passed(work, 6), process)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does: to launcher, ranks and workers
    assert "Traceback" not in finish(process, status=75)
    assert_no_process_left(process.pid)
    steps = [read_records(work / f"exp/cuts-rank-{rank}.jsonl")[-1]["step"] for rank in (0, 1)]
    assert steps == [last_checkpoint(work / "exp")["step"]] * 2

    with socket.create_server(("", 0)) as taken:
        output = run(*command, "--master-port", taken.getsockname()[1])
    assert "Warning" not in output  # none of torch's
    assert "is in use, so the rendezvous is on" in output and "world size 2 (spawn)" in output
    assert same_weights(work / "exp", reference)


@pytest.mark.slow
def test_killed_launcher_takes_its_ranks_along(work):
    flags = ["--num-epochs", 1000, "--world-size", 2, "--num-workers", 1]
    process = start(*train_command(work, *flags), start_new_session=True)
    wait_until(has_passed(work, 1), process)
    process.kill()
    finish(process, status=-9)
    assert_no_process_left(process.pid)


@pytest.mark.slow
def test_spawn_ends_a_frozen_rank(work):
    flags = ["--num-epochs", 1000, "--world-size", 2, "--dist-timeout", 12]
    process = start(*train_command(work, *flags), start_new_session=True)
    wait_until(has_passed(work, 1), process)
    os.kill(rank_process(work, 0), signal.SIGSTOP)
    output = finish(process, status=1, timeout=12 + 30)
    assert output.count("error: ") == 1 and "rank 0 stopped answering" in output
    assert_no_process_left(process.pid)


@pytest.mark.slow
def test_torchrun_trusts_its_environment_and_stops_on_sigterm(work, reference):
    launcher = [*TORCHRUN, "--nproc-per-node", 2, "--master-port", free_port(), RECIPE / "train.py"]
    process = start(*launcher, *train_flags(work, *FLAGS, "--use-multi-node", "true"))
    wait_until(has_passed(work, 6), process)
    process.terminate()
    assert "Stopped at step" in finish(process, status=None)
    output = run(*launcher, *train_flags(work, *FLAGS, "--world-size", 4, "--local-rank=0"))
    assert "world size 2 (torchrun)" in output
    assert same_weights(work / "exp", reference)
    assert cuts_by_epoch(work / "exp") == cuts_by_epoch(reference)


@pytest.mark.slow
def test_elastic_torchrun_resumes_by_itself(work, reference):
    launcher = [*TORCHRUN, "--nproc-per-node", 2, "--max-restarts", 1, "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"]
    process = start(*launcher, RECIPE / "train.py", *train_flags(work, *FLAGS))
    wait_until(has_passed(work, 7), process)
    os.kill(rank_process(work, 1), signal.SIGKILL)
    assert "Resuming from" in finish(process)
    assert same_weights(work / "exp", reference)


@pytest.mark.slow
def test_two_nodes_of_one_rank_equal_one_node_of_two(work, reference):
    script = [RECIPE / "train.py", *train_flags(work, *FLAGS, "--world-size", 1)]
    meeting = {"MASTER_PORT": free_port()}
    nodes = [
        start(LAUNCH_NODE, node, 2, "cpu:1", *script, env=meeting, warm=True) for node in (1, 0)
    ]
    outputs = [finish(node) for node in nodes]
    assert "Training finished" in outputs[1] and "Training" not in outputs[0]
    assert same_weights(work / "exp", reference)


SLOW_SAVE = """
import os, sys, time
from pathlib import Path
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.runtime.ranks.launch import launch

def work(group):
    Path(f"ready-{group.rank}").touch()
    while not group.sum([group.stop_requested])[0]:
        time.sleep(0.05)
    time.sleep(3)
    Path(f"saved-{group.rank}").touch()
    return 75

sys.exit(launch(work, LaunchConfig(), stops_cleanly=True))
"""
# This is the node's launcher, with torchrun's default of 30 s cut to 1 s for the test's sake.
HASTY_NODE = """
import os, runpy
get = os.environ.get
os.environ.get = lambda name, default=None: get(name, "1" if "ELASTIC_SHUT" in name else default)
from torch.distributed.launcher import LaunchConfig
assert LaunchConfig(min_nodes=1, max_nodes=1, nproc_per_node=1).shutdown_timeout == 1
runpy.run_module("nunatak.runtime.ranks.node", run_name="__main__")
"""


@pytest.mark.slow
def test_a_node_passes_sigusr1_on_and_waits_for_a_slow_save(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_SAVE)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    node = start(sys.executable, "-c", HASTY_NODE, 0, 1, 2, "slow.py", env=meeting, cwd=tmp_path)
    wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2, node)
    node.send_signal(signal.SIGUSR1)
    assert "Traceback" not in finish(node, status=75)
    assert len(list(tmp_path.glob("saved-*"))) == 2


@pytest.mark.slow
def test_the_gloo_side_group_waits_as_long_as_dist_timeout(work):
    """Rank 0 waits for rank 1's data in that group, for longer than torch's default allows."""
    plan = {0: faults.short_default_timeout(), 1: faults.slow_reader(4)}
    assert "Training finished" in Ranks(work, "--max-steps", 1, faults=plan).succeed()


@pytest.mark.slow
def test_node_that_never_joins_is_named(work):
    script = [RECIPE / "train.py", *train_flags(work, "--dist-timeout", 2)]
    output = refused(LAUNCH_NODE, 0, 2, "cpu:1", *script, env={"MASTER_PORT": free_port()})
    assert "node 1 did not join" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([2, 2, "cpu:1", "x.py"], "count from 0"),
        ([0, 1, "gpu", "x.py"], "cpu:N"),
        ([0, 1, "cpu:1", "x.py"], "no such script"),
        ([0], "usage"),
    ],
)
def test_launch_node_refuses_bad_arguments(arguments, cause):
    assert cause in refused(LAUNCH_NODE, *arguments)


def test_doctor_alone_and_under_a_launcher():
    alone = run(*NUNATAK, "doctor")
    assert all(
        re.search(rf"^{row} ", alone, re.M) for row in ("GPU", "gloo", "nccl", "k2", "lhotse")
    )
    output = run(LAUNCH_NODE, 0, 1, "cpu:2", "nunatak", "doctor", env={"MASTER_PORT": free_port()})
    assert re.search(r"all-reduce +correct; bandwidth [\d.]+ GB/s", output) and "rank 1" in output


def test_icefalls_helpers_work_as_icefalls_do(tmp_path):
    script = tmp_path / "icefall_style.py"
    script.write_text(
        "import sys, torch\n"
        "from nunatak.dist import *\n"
        "rank = int(sys.argv[1])\n"
        "assert (get_rank(), get_local_rank(), get_world_size()) == (0, 0, 1)\n"
        "setup_dist(rank, 2, int(sys.argv[2]))\n"
        "total = torch.tensor(get_rank() + 1)\n"
        "torch.distributed.all_reduce(total)\n"
        "print('seen', get_rank(), get_local_rank(), get_world_size(), total.item())\n"
        "cleanup_dist()\n"
    )
    port = free_port()
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    ranks = [start(sys.executable, script, n, port, env=no_gpu, warm=True) for n in (0, 1)]
    assert [f"seen {n} {n} 2 3" in finish(rank) for n, rank in enumerate(ranks)] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["--world-size", "launch_node.sh"])
def test_the_store_of_one_machine_listens_on_loopback_only(work, launcher):
    port = free_port()
    if launcher == "--world-size":
        process = start(*train_command(work, "--world-size", 2, "--master-port", port))
    else:
        command = [LAUNCH_NODE, 0, 1, "cpu:2", RECIPE / "train.py", *train_flags(work)]
        process = start(*command, env={"MASTER_PORT": str(port)})

    def listeners():
        rows = [
            line.split()
            for path in Path("/proc/net").glob("tcp*")
            for line in path.read_text().splitlines()
        ]
        return {row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")}

    wait_until((work / "exp/config.yaml").exists, process)
    assert listeners() == {f"0100007F:{port:04X}"}
