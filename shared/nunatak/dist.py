"""Find out how this process was started, and join its process group.

`setup_dist`, `cleanup_dist`, `get_rank`, `get_local_rank` and `get_world_size` take the
arguments that icefall's do.
"""

import fcntl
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

__all__ = ["cleanup_dist", "get_local_rank", "get_rank", "get_world_size", "setup_dist"]

DEFAULT_PORT = 12354
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # batch and interactive shells have step ids from here on
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Placement:
    """This process's place in a run."""

    launcher: str = "one process"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    address: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    launcher_has_store: bool = False  # otherwise rank 0 listens on the port


def environment_number(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise UserError(f"the environment has {name}={text}. Set it to a whole number.")
    return int(text)


def _slurm_tasks() -> int:
    """The tasks that srun started, this one among them. A job's own shell is no such task."""
    in_batch_shell = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    step = os.environ.get("SLURM_STEP_ID", "0")
    is_task = step.isdecimal() and int(step) < _FIRST_SPECIAL_SLURM_STEP and not in_batch_shell
    if "SLURM_PROCID" not in os.environ or not is_task:
        return 0
    return environment_number("SLURM_STEP_NUM_TASKS", environment_number("SLURM_NTASKS", 1))


def _slurm_first_node() -> str:
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    if not nodes:
        return "127.0.0.1"
    name = re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]  # n[03-08,11],m1 -> n03
    if shutil.which("scontrol"):  # a node's name in Slurm need not be a host name
        answer = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True)
        for field in answer.stdout.split():
            if field.startswith("NodeAddr="):
                return field.removeprefix("NodeAddr=")
    return name


def find_placement(port: int | None = None, local_rank: int | None = None) -> Placement | None:
    """Where torchrun or srun put this process, or None if neither started it."""
    address = os.environ.get("MASTER_ADDR")
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        placement = Placement(
            "torchrun" if "TORCHELASTIC_RUN_ID" in os.environ else "environment",
            environment_number("RANK", 0),
            environment_number("WORLD_SIZE", 1),
            environment_number("LOCAL_RANK", local_rank or 0),
            address or "127.0.0.1",
            environment_number("MASTER_PORT", port or DEFAULT_PORT),
            os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )
    elif _slurm_tasks() > 1:
        # Jobs that share a node need different ports, below the range that the kernel hands out.
        job_port = (
            15000
            + (environment_number("SLURM_JOB_ID", 0) * 16 + environment_number("SLURM_STEP_ID", 0))
            % 15000
        )
        placement = Placement(
            "Slurm",
            environment_number("SLURM_PROCID", 0),
            _slurm_tasks(),
            environment_number("SLURM_LOCALID", 0),
            address or _slurm_first_node(),
            environment_number("MASTER_PORT", port or job_port),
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
    """This rank's GPU, made current, or the CPU."""
    gpus = 0 if wanted == "cpu" else torch.cuda.device_count()
    if gpus == 0:
        if wanted == "cuda":
            raise UserError("--device cuda was given, but torch sees no GPU. Run `nunatak doctor`.")
        return torch.device("cpu")
    # With --gpus-per-task, Slurm shows each task its own GPU alone, as number 0.
    is_bound = placement.launcher == "Slurm" and gpus == 1 and "SLURM_GPUS_PER_TASK" in os.environ
    index = 0 if is_bound else placement.local_rank
    check_gpu_count(index + 1, wanted)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def check_gpu_count(ranks_on_node: int, wanted: str) -> None:
    gpus = torch.cuda.device_count()
    if wanted != "cpu" and ranks_on_node > gpus and (gpus or wanted == "cuda"):
        raise UserError(
            f"{ranks_on_node} ranks on this node need {ranks_on_node} GPUs, and torch sees {gpus}. "
            "Start fewer ranks (--world-size), check CUDA_VISIBLE_DEVICES, or use --device cpu."
        )


def _interface_towards(address: str) -> str | None:
    """The network interface that reaches `address`. Connecting a UDP socket sends nothing."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, DEFAULT_PORT))
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                request = struct.pack("256s", name.encode())
                if fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24] == own:
                    return name
    return None


def init_group(
    placement: Placement, device: torch.device, store: distributed.Store, timeout: float
) -> None:
    """Start the default process group: NCCL on GPUs, gloo on CPUs."""
    # Left alone, gloo listens where the host's name points, which is often a loopback address.
    interface = _interface_towards(placement.address)
    if interface and (interface != "lo" or placement.launcher == "spawn"):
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

    With `use_ddp_launch`, or with no `rank`, the place comes from torchrun or srun.
    """
    if master_addr is not None:
        os.environ.setdefault("MASTER_ADDR", str(master_addr))
    placement = find_placement(master_port) if use_ddp_launch or rank is None else None
    if placement is None:
        if use_ddp_launch:
            raise UserError("use_ddp_launch needs torchrun or srun, and neither started this.")
        placement = Placement(
            "spawn" if "MASTER_ADDR" not in os.environ else "environment",
            rank or 0,
            world_size or 1,
            environment_number("LOCAL_RANK", rank or 0),
            os.environ.get("MASTER_ADDR", "127.0.0.1"),
            environment_number("MASTER_PORT", master_port or DEFAULT_PORT),
            os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )
    timeout = distributed.default_pg_timeout
    init_group(
        placement,
        pick_device(placement),
        open_store(placement, timeout.total_seconds(), wait_for_all=True),
        timeout.total_seconds(),
    )
    global _joined_local_rank
    _joined_local_rank = placement.local_rank


def open_store(
    placement: Placement, timeout: float, *, wait_for_all: bool = False
) -> distributed.TCPStore:
    """Connect to the run's key-value store. Rank 0 serves it, unless the launcher does."""
    serves = placement.rank == 0 and not placement.launcher_has_store
    try:
        return distributed.TCPStore(
            placement.address,
            placement.port,
            placement.world_size if wait_for_all else None,
            is_master=serves,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=wait_for_all,
            multi_tenant=True,
        )
    except distributed.DistNetworkError as error:
        if serves and "in use" in str(error):
            raise UserError(
                f"port {placement.port} is in use on this node. Set MASTER_PORT to a free port, "
                "the same on every node."
            ) from None
        raise


_joined_local_rank: int | None = None


def cleanup_dist() -> None:
    global _joined_local_rank
    _joined_local_rank = None
    if distributed.is_initialized():
        distributed.destroy_process_group()


def get_rank() -> int:
    if distributed.is_initialized():
        return distributed.get_rank()
    return environment_number(
        "RANK", environment_number("SLURM_PROCID", 0) if _slurm_tasks() else 0
    )


def get_local_rank() -> int:
    if _joined_local_rank is not None:
        return _joined_local_rank
    return environment_number(
        "LOCAL_RANK", environment_number("SLURM_LOCALID", 0) if _slurm_tasks() else 0
    )


def get_world_size() -> int:
    if distributed.is_initialized():
        return distributed.get_world_size()
    return environment_number("WORLD_SIZE", _slurm_tasks() or 1)
