"""Hosts of the tests' own: network namespaces that reach nothing but each other."""

import os
import shutil
import subprocess

from helpers import run, start, wait_until


def can_make_hosts(*programs):
    tools = all(shutil.which(name) for name in ("unshare", "nsenter", "ip", *programs))
    return tools and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0


class Host:
    """It lasts as long as the process that holds it, which ends with the test."""

    def __init__(self):
        self.pid = start("unshare", "-n", "sleep", "900").pid
        ours = os.readlink("/proc/self/ns/net")
        wait_until(lambda: os.readlink(f"/proc/{self.pid}/ns/net") != ours)
        self.ip("link set lo up")

    def start(self, *command, **options):
        return start("nsenter", "-t", self.pid, "-n", *command, **options)

    def run(self, *command, **options):
        return run("nsenter", "-t", self.pid, "-n", *command, **options)

    def ip(self, *commands):
        for command in commands:
            self.run("ip", *command.split())


def network(size):
    """Hosts 10.77.0.1 and up, on one bridge."""
    switch, hosts = Host(), [Host() for _ in range(size)]
    switch.ip("link add bridge0 type bridge", "link set bridge0 up")
    for number, host in enumerate(hosts):
        switch.ip(
            f"link add port{number} type veth peer name eth0 netns {host.pid}",
            f"link set port{number} master bridge0 up",
        )
        host.ip(f"addr add 10.77.0.{number + 1}/24 dev eth0", "link set eth0 up")
    return hosts
