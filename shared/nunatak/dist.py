"""Detects the launcher, and initialises the process group.

`setup_dist`, `cleanup_dist`, `get_rank`, `get_local_rank` and `get_world_size` take the
arguments that icefall's do.
"""

import fcntl
import logging
import os
import re
import shutil
import socket
import struct
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as distributed

from nunatak.errors import UserError
from nunatak.runtime.busy_cpu import yield_to_other_processes
from nunatak.runtime.gpus import gpu_problem

__all__ = ["cleanup_dist", "get_local_rank", "get_rank", "get_world_size", "setup_dist"]

logger = logging.getLogger(__name__)

DEFAULT_PORT = 12354
LOOPBACK = "127.0.0.1"
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # Batch and interactive shells have step ids from here on.
_SIOCGIFADDR = 0x8915  # Linux ioctl for the address of a network interface


@dataclass(frozen=True)
class Placement:
    """This process's ranks and rendezvous address."""

    launcher: str = "one process"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    address: str = LOOPBACK
    port: int = DEFAULT_PORT
    launcher_has_store: bool = False  # If this is false, rank 0 listens on the port.
    on_one_machine: bool = False  # The ranks then listen on the loopback interface only.


def environment_number(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise UserError(f"the environment has {name}={text}. Set it to a whole number.")
    return int(text)


def _slurm_tasks() -> int:
    """Count the tasks that srun started with this one. In a job's own shell there are none."""
    in_batch_shell = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    step = os.environ.get("SLURM_STEP_ID", "0")
    is_task = step.isdecimal() and int(step) < _FIRST_SPECIAL_SLURM_STEP and not in_batch_shell
    if "SLURM_PROCID" not in os.environ or not is_task:
        return 0
    return environment_number("SLURM_STEP_NUM_TASKS", environment_number("SLURM_NTASKS", 1))


def _slurm_first_node() -> str:
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    if not nodes:
        return LOOPBACK
    name = re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]  # n[03-08,11],m1 gives n03.
    if shutil.which("scontrol"):  # A node's name in Slurm need not be a host name.
        answer = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True)
        for field in answer.stdout.split():
            if field.startswith("NodeAddr="):
                return field.removeprefix("NodeAddr=")
    return name


def find_placement(port: int | None = None, local_rank: int | None = None) -> Placement | None:
    """Return where torchrun or srun put this process, or None if neither started it."""
    address = os.environ.get("MASTER_ADDR")
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
        placement = Placement(
            launcher="torchrun" if "TORCHELASTIC_RUN_ID" in os.environ else "environment",
            rank=environment_number("RANK", 0),
            world_size=environment_number("WORLD_SIZE", 1),
            local_rank=environment_number("LOCAL_RANK", local_rank or 0),
            address=address or LOOPBACK,
            port=environment_number("MASTER_PORT", port or DEFAULT_PORT),
            launcher_has_store=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            on_one_machine=not address or (is_one_node and address == LOOPBACK),
        )
    elif _slurm_tasks() > 1:
        # Jobs that share a node need different ports, below the range that the kernel hands out.
        job, step = environment_number("SLURM_JOB_ID", 0), environment_number("SLURM_STEP_ID", 0)
        job_port = 15000 + (16 * job + step) % 15000
        on_one_machine = not address and os.environ.get("SLURM_STEP_NUM_NODES") == "1"
        placement = Placement(
            launcher="Slurm",
            rank=environment_number("SLURM_PROCID", 0),
            world_size=_slurm_tasks(),
            local_rank=environment_number("SLURM_LOCALID", 0),
            address=LOOPBACK if on_one_machine else address or _slurm_first_node(),
            port=environment_number("MASTER_PORT", port or job_port),
            on_one_machine=on_one_machine,
        )
    else:
        return None
    if placement.rank >= placement.world_size:
        raise UserError(
            f"this process has rank {placement.rank} in a world of {placement.world_size}. "
            "Ranks count from 0: check RANK and WORLD_SIZE."
        )
    return placement


def pick_device(placement: Placement, wanted: str = "auto") -> torch.device:
    """Return this rank's GPU, which becomes the current one, or else the CPU."""
    yield_to_other_processes()
    if wanted == "cpu":
        return torch.device("cpu")
    gpus, index = torch.cuda.device_count(), placement.local_rank
    if gpus and placement.launcher == "Slurm":
        # Slurm can bind a task to some of the node's GPUs, which it then numbers from 0.
        index %= gpus
    elif gpus:
        check_gpu_count(index + 1, wanted)
    if problem := gpu_problem(index):
        # Several ranks do not fall back, since those on other nodes may be waiting in NCCL.
        if wanted == "cuda" or placement.world_size > 1:
            raise UserError(f"{problem}\nTo do without the GPU, give --device cpu.")
        logger.warning("%s\nThis runs on the CPU instead.", problem)
        return torch.device("cpu")
    if gpus == 0:
        if wanted == "cuda":
            raise UserError("--device cuda was given, but torch sees no GPU. Run `nunatak doctor`.")
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def check_gpu_count(ranks_on_node: int, wanted: str) -> None:
    """Refuse to start more ranks than there are GPUs, unless they would all run on the CPU."""
    gpus = torch.cuda.device_count()
    if wanted != "cpu" and 0 < gpus < ranks_on_node:
        raise UserError(
            f"{ranks_on_node} ranks on this node need {ranks_on_node} GPUs, and torch sees {gpus}. "
            "Start fewer ranks (--world-size), check CUDA_VISIBLE_DEVICES, or use --device cpu."
        )


def check_slurm_binding(
    placement: Placement, device: torch.device, store: distributed.Store
) -> None:
    """Refuse a GPU that another task has taken. Only its UUID shows that, not its index."""
    card = torch.cuda.get_device_properties(device).uuid
    owner = int(store.compare_set(f"gpu/{card}", "", str(placement.rank)))
    if owner != placement.rank:
        raise UserError(
            f"rank {owner} and rank {placement.rank} were given the same GPU. Ask Slurm for one "
            "GPU for each task, as with --ntasks-per-node 8 --gpus-per-node 8."
        )
    if placement.local_rank == torch.cuda.device_count():  # This holds for one task of a node.
        logger.warning(
            "Slurm hides some of this node's GPUs from each task. If NCCL fails with "
            "'invalid device ordinal', ask for --gpus-per-node, and bind no GPU to a task."
        )


def _address_towards(host: str) -> str:
    """Return the IPv4 address from which this machine reaches `host`, or "" if it has none."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, DEFAULT_PORT))  # Connecting a UDP socket sends nothing.
        return probe.getsockname()[0]
    return ""


def _interface_with(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # An interface need not have an address.
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def _gloo_interface(placement: Placement, store: distributed.Store) -> str | None:
    """Choose the network interface on which the other ranks can reach this one.

    It is the one that leads to rank 0. Debian's hosts file gives a machine's own name a loopback
    address, though, so on rank 0's machine it is the one that leads to a rank elsewhere.
    """
    own = _address_towards(placement.address)
    store.set(f"address/{placement.rank}", own)
    if not own.startswith("127.") or placement.on_one_machine:
        return _interface_with(own)
    for rank in range(placement.world_size):
        other = store.get(f"address/{rank}").decode()
        if other and not other.startswith("127."):
            return _interface_with(_address_towards(other))
    return None


def init_group(
    placement: Placement, device: torch.device, store: distributed.Store, timeout: float
) -> None:
    """Start the default process group, with NCCL on GPUs and gloo on CPUs."""
    if placement.launcher == "Slurm" and device.type == "cuda":
        check_slurm_binding(placement, device, store)
    # Left alone, gloo listens where the host's name points, which is often a loopback address.
    if interface := _gloo_interface(placement, store):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=placement.rank,
        world_size=placement.world_size,
        timeout=timedelta(seconds=timeout),
    )


def setup_dist(
    rank: int | None = None,
    world_size: int | None = None,
    master_port: int | None = None,
    use_ddp_launch: bool = False,
    master_addr: str | None = None,
) -> None:
    """Join the process group. MASTER_ADDR and MASTER_PORT in the environment win.

    With `use_ddp_launch`, or with no `rank`, the rank comes from torchrun or srun.
    """
    if master_addr is not None:
        os.environ.setdefault("MASTER_ADDR", str(master_addr))
    placement = find_placement(master_port) if use_ddp_launch or rank is None else None
    if placement is None:
        if use_ddp_launch:
            raise UserError("use_ddp_launch needs torchrun or srun, and neither started this.")
        placement = Placement(
            launcher="spawn" if "MASTER_ADDR" not in os.environ else "environment",
            rank=rank or 0,
            world_size=world_size or 1,
            local_rank=environment_number("LOCAL_RANK", rank or 0),
            address=os.environ.get("MASTER_ADDR", LOOPBACK),
            port=environment_number("MASTER_PORT", master_port or DEFAULT_PORT),
            launcher_has_store=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            on_one_machine="MASTER_ADDR" not in os.environ,
        )
    timeout = distributed.default_pg_timeout.total_seconds()
    device = pick_device(placement)
    init_group(placement, device, open_store(placement, timeout, wait_for_all=True), timeout)
    global _joined_local_rank
    _joined_local_rank = placement.local_rank


def open_store(
    placement: Placement, timeout: float, *, wait_for_all: bool = False
) -> distributed.TCPStore:
    """Connect to the run's key-value store. Rank 0 serves it, unless the launcher does."""
    serves = placement.rank == 0 and not placement.launcher_has_store
    port, listener = placement.port, None
    try:
        if serves and placement.on_one_machine:
            # TCPStore has no authentication, and by itself it listens on every interface.
            server = socket.create_server((placement.address, port))
            port, listener = server.getsockname()[1], server.detach()
        return distributed.TCPStore(
            placement.address,
            port,
            placement.world_size if wait_for_all else None,
            is_master=serves,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=wait_for_all,
            multi_tenant=True,
            master_listen_fd=listener,
        )
    except (OSError, distributed.DistNetworkError) as error:
        if serves and "in use" in str(error):
            raise UserError(
                f"port {placement.port} is in use on this node. Set MASTER_PORT to a free port, "
                "the same on every node."
            ) from None
        raise


_joined_local_rank: int | None = None


def cleanup_dist() -> None:
    """Leave the process group, if this process is in one."""
    global _joined_local_rank
    _joined_local_rank = None
    if distributed.is_initialized():
        distributed.destroy_process_group()


def get_rank() -> int:
    """Return the global rank. It also works before `setup_dist`."""
    if distributed.is_initialized():
        return distributed.get_rank()
    return environment_number(
        "RANK", environment_number("SLURM_PROCID", 0) if _slurm_tasks() else 0
    )


def get_local_rank() -> int:
    """Return the rank within this node."""
    if _joined_local_rank is not None:
        return _joined_local_rank
    return environment_number(
        "LOCAL_RANK", environment_number("SLURM_LOCALID", 0) if _slurm_tasks() else 0
    )


def get_world_size() -> int:
    """Return the number of ranks on all nodes together."""
    if distributed.is_initialized():
        return distributed.get_world_size()
    return environment_number("WORLD_SIZE", _slurm_tasks() or 1)
