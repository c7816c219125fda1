"""Nodes with networks and disks of their own."""

import re
import shutil
import time

import pytest

from helpers import RECIPE, ROOT, finish, last_checkpoint, train_flags, wait_until
from nunatak.files import read_records
from support.namespaces import can_make_hosts, network

pytestmark = pytest.mark.slow


@pytest.fixture
def launch(need, prepared, tmp_path):
    need(can_make_hosts("nft"), "network namespaces need root, iproute2 and nftables")

    def start_nodes(hosts, ranks, *flags):
        nodes = []
        for number, host in enumerate(hosts):
            disk = tmp_path / f"host-{number}"
            if not disk.exists():
                shutil.copytree(prepared, disk)
            place = [number, len(hosts), f"cpu:{ranks}"]
            command = [ROOT / "tools/launch_node.sh", *place, RECIPE / "train.py"]
            meeting = {"MASTER_ADDR": "10.77.0.1"}
            nodes.append(host.start(*command, *train_flags(disk, *flags), env=meeting, warm=True))
        return nodes

    return start_nodes


def test_eight_ranks_on_four_hosts_finish_an_epoch(launch, tmp_path):
    nodes = launch(network(4), 2, "--num-epochs", 1, "--max-duration", 5)
    assert "world size 8" in [finish(node) for node in nodes][0]  # noqa: RUF015
    logs = sorted(tmp_path.glob("host-*/exp/cuts-rank-*.jsonl"))
    ids = [name for log in logs for line in read_records(log) for name in line["ids"]]
    assert len(logs) == 8 and len(ids) == len(set(ids)) == 41
    assert read_records(tmp_path / "host-0/exp/metrics.jsonl")[-1]["valid_utterances"] == 7
    assert not list(tmp_path.glob("host-[123]/exp/*.pt"))


def test_a_name_that_is_loopback_on_its_own_host(need, tmp_path):
    """Debian's installer writes such a hosts file."""
    need(can_make_hosts(), "network namespaces need root and iproute2")
    nodes = []
    for number, host in enumerate(network(2)):
        hosts_file = tmp_path / f"hosts-{number}"
        other = f"10.77.0.{2 - number} node{1 - number}"
        hosts_file.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{number}\n{other}\n")
        become_node = f'hostname node{number} && mount --bind "$0" /etc/hosts && exec "$@"'
        private = ["unshare", "--mount", "--uts", "sh", "-c", become_node, hosts_file]
        command = [ROOT / "tools/launch_node.sh", number, 2, "cpu:1", "nunatak", "doctor"]
        nodes.append(host.start(*private, *command, env={"MASTER_ADDR": "node0"}))
    outputs = [finish(node) for node in nodes]
    assert re.search(r"rank 1 +node1.*\nall-reduce +correct", outputs[0])


def test_cut_link_ends_both_sides_and_the_run_resumes(launch, tmp_path):
    hosts, exp = network(2), tmp_path / "host-0/exp"
    flags = ["--save-every-n", 2, "--dist-timeout", 20]
    nodes = launch(hosts, 1, *flags, "--max-steps", 10**6)
    wait_until(lambda: list(exp.glob("checkpoint-*.pt")), *nodes)
    rules = "add table ip cut; add chain ip cut in { type filter hook input priority 0; }"
    hosts[1].run("nft", f"{rules}; add rule ip cut in iifname eth0 drop")
    cut_at = time.monotonic()
    outputs = [finish(node, status=None) for node in nodes]
    assert time.monotonic() - cut_at < 20 + 30  # the promised bound
    assert "rank 1 stopped answering" in outputs[0]
    assert re.search("rank 1 lost contact with rank 0", outputs[1])

    hosts[1].run("nft", "delete table ip cut")
    step = last_checkpoint(exp)["step"]
    for node in launch(hosts, 1, "--max-steps", step + 1):
        finish(node)
    theirs = read_records(tmp_path / "host-1/exp/cuts-rank-1.jsonl")
    assert [line["step"] for line in theirs] == list(range(1, step + 2))
