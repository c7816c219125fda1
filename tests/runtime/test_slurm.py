"""A real Slurm of two nodes, inside a network namespace."""

import re
import socket
import sys

import pytest

from forked import Ranks
from helpers import (
    NUNATAK,
    RECIPE,
    ROOT,
    cuts_by_epoch,
    last_checkpoint,
    run,
    same_weights,
    train_flags,
    wait_until,
)
from nunatak.files import read_records
from support.namespaces import Host, can_make_hosts

pytestmark = pytest.mark.slow

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={folder}/munge.sock
ProctrackType=proctrack/linuxproc
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/ctld.log
SlurmdLogFile={folder}/%n.log
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.1 Port=17001 CPUs=2 Gres=gpu:2
NodeName=n2 NodeAddr=127.0.0.1 Port=17002
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@pytest.fixture
def slurm(need, tmp_path_factory):
    """Runs a command on the cluster's login host."""
    need(
        can_make_hosts("slurmctld", "slurmd", "srun", "munged"), "Slurm needs root and its packages"
    )
    folder, host = tmp_path_factory.mktemp("slurm"), Host()
    # Slurm's address look-ups fail on a host that has only loopback.
    host.ip("link add v0 type veth peer name v1", "addr add 10.77.0.1/32 dev v0")
    host.ip("link set v0 up", "link set v1 up")
    for name in ("state", "n1", "n2"):
        (folder / name).mkdir()
    name = socket.gethostname().split(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=name, folder=folder))
    # Slurm hands out any device files as GPUs, and names them in CUDA_VISIBLE_DEVICES.
    devices = [f"NodeName=n1 Name=gpu File=/dev/{file}\n" for file in ("zero", "full")]
    (folder / "gres.conf").write_text("".join(devices))
    options = {"env": {"SLURM_CONF": folder / "slurm.conf"}, "cwd": folder}
    run("mungekey", "-c", "-k", folder / "key")
    files = {
        "key-file": "key",
        "socket": "munge.sock",
        "pid-file": "munge.pid",
        "seed-file": "seed",
    }
    daemons = [host.start("munged", "-F", "-f", *(f"--{k}={folder / v}" for k, v in files.items()))]
    wait_until((folder / "munge.sock").exists, *daemons)
    for command in ("slurmctld -D", "slurmd -D -N n1", "slurmd -D -N n2"):
        daemons.append(host.start("sh", "-c", f"exec {command} >/dev/null 2>&1", **options))

    def call(*command):
        return host.run(*command, warm=False, **options).strip()

    wait_until(
        lambda: call("sinfo", "-h", "-p", "usual", "-t", "idle", "-o", "%D") == "2", *daemons
    )
    yield call
    call("scancel", "--partition", "usual")
    wait_until(lambda: not call("squeue", "-h"), timeout=60)
    for daemon in reversed(daemons):
        daemon.terminate()
        daemon.wait()


# A task's torch sees the cards that Slurm shows it. The script prints the one that it takes.
PICK_GPU = """
import datetime, os, types, torch
from nunatak import dist
from nunatak.errors import UserError
from nunatak.runtime.ranks.roll_call import roll_call
cards = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
torch.cuda.device_count = lambda: len(cards)
torch.cuda.set_device = dist.gpu_problem = lambda index: None
torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid=cards[device.index])
init = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend, **options: init("gloo", **options)
placement = dist.find_placement()
store, device = roll_call(placement, 100), dist.pick_device(placement)
store.set_timeout(datetime.timedelta(seconds=5))  # No watchdog is here to end a wait for a peer.
try:
    dist.init_group(placement, device, store, 5)
    print(f"took card {cards[device.index]} of {len(cards)}")
except (UserError, RuntimeError) as error:
    print(error)
"""


def test_each_task_gets_a_gpu_of_its_own_however_slurm_binds_them(slurm, tmp_path):
    (script := tmp_path / "pick_gpu.py").write_text(PICK_GPU)
    srun = ["srun", "-N1", "-n2"]
    output = slurm(*srun, "--gpus=2", "--gpu-bind=single:1", sys.executable, script)
    assert sorted(re.findall(r"card (\d of \d)", output)) == ["0 of 1", "1 of 1"]
    assert output.count("hides some of this node's GPUs") == 1

    assert "were given the same GPU" in slurm(*srun, "--gpus=1", sys.executable, script)

    log = tmp_path / "job.txt"
    flags = ["-N1", "-n2", "--gpus-per-task=1", "-o", log]
    slurm("sbatch", *flags, ROOT / "tools/slurm.sbatch", script)
    wait_until(lambda: not slurm("squeue", "-h"))
    assert sorted(re.findall(r"card (\d of \d)", log.read_text())) == ["0 of 2", "1 of 2"]


def test_job_saves_and_requeues_on_preemption_and_at_its_time_limit(slurm, work):
    assert "started by Slurm" in slurm("srun", "-N2", "-n2", *NUNATAK, "doctor")

    flags, log = ["--num-epochs", 40], work / "job.txt"
    script = [ROOT / "tools/slurm.sbatch", RECIPE / "train.py", *train_flags(work, *flags)]
    job = slurm("sbatch", "--parsable", "-N2", "--ntasks-per-node=1", "-o", log, *script)

    def state():
        return re.search(r"JobState=(\w+)", slurm("scontrol", "show", "job", job))[1]

    def steps():
        return len(read_records(work / "exp/cuts-rank-1.jsonl"))

    saved = 0
    for interruption in (
        ["srun", "-N2", "--partition", "urgent", "true"],
        ["scancel", "--batch", "--signal", "USR1", job],  # what --signal sends before the limit
    ):
        wait_until(lambda: steps() > saved + 1 or state() == "FAILED")  # noqa: B023
        slurm(*interruption)
        wait_until(lambda: state() not in ("RUNNING", "COMPLETING"))
        assert state() == "PENDING", log.read_text()
        assert last_checkpoint(work / "exp")["step"] == steps() > saved
        saved = steps()
        slurm("sh", "-c", f"sleep 2; scontrol update JobId={job} StartTime=now")  # not in 2 minutes
    wait_until(lambda: state() not in ("PENDING", "RUNNING", "COMPLETING"))
    assert state() == "COMPLETED", log.read_text()

    Ranks(work, *flags, "--exp-dir", work / "unbroken").succeed()
    assert same_weights(work / "exp", work / "unbroken")
    assert cuts_by_epoch(work / "exp") == cuts_by_epoch(work / "unbroken")
