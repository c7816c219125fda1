"""`nunatak doctor`: devices, back ends and packages. Under a launcher it tests the connection."""

import importlib.metadata
import platform
import resource
import socket
import statistics
import time
from collections.abc import Iterator, Sequence

import av
import torch
import torch.distributed as distributed

import nunatak
from nunatak.config import Parser
from nunatak.errors import UserError
from nunatak.ranks.group import Group
from nunatak.ranks.launch import LaunchConfig, launch
from nunatak.ranks.process import usable_cores

REQUIRED = ("torch", "lhotse", "lilcom", "sentencepiece", "kaldialign", "kaldi-decoder")
OPTIONAL = {
    "k2": "lattices and n-best rescoring; see docs/graphs.md",
    "tokenizers": "Hugging Face tokenizer.json files",
    "transformers": "Hugging Face models",
    "wandb": "Weights & Biases",
    **dict.fromkeys(("onnx", "onnxruntime", "safetensors"), "export"),
}
TEST_BYTES = 32 << 20
TEST_ROUNDS = 5


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _machine() -> Iterator[tuple[str, str]]:
    yield "nunatak", f"{nunatak.__version__}, Python {platform.python_version()}"
    yield "CPU", f"{usable_cores()} cores, {platform.machine()}"
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        precision = "bf16" if gpu.major >= 8 else "fp32"
        yield (
            f"GPU {number}",
            f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, trains in {precision}",
        )
    if not torch.cuda.device_count():
        cause = (
            f"CUDA {torch.version.cuda} finds none" if torch.version.cuda else "torch has no CUDA"
        )
        yield "GPU", f"none ({cause}); training runs on the CPU"
    for name, is_there in (
        ("gloo", distributed.is_gloo_available),
        ("nccl", distributed.is_nccl_available),
    ):
        yield name, "available" if is_there() else "not available"
    for package in REQUIRED:
        yield package, _version(package) or "MISSING: pip install -r requirements.txt"
    for package, use in OPTIONAL.items():
        yield package, _version(package) or f"not installed (optional: {use})"
    yield "audio", f"FFmpeg {av.ffmpeg_version_info} through PyAV {av.__version__}"
    yield "open files", str(resource.getrlimit(resource.RLIMIT_NOFILE)[0])


def _connection(group: Group) -> Iterator[tuple[str, str]]:
    size = group.world_size
    yield "ranks", f"world size {size}, started by {group.launcher}, on {distributed.get_backend()}"
    places = group.gather(f"{socket.gethostname()}, {group.device}, torch {torch.__version__}")
    for rank, place in enumerate(places):
        yield f"rank {rank}", place
    seconds = []
    for _ in range(1 + TEST_ROUNDS):  # the first round opens the connections
        values = torch.full((TEST_BYTES // 4,), group.rank + 1.0, device=group.device)
        group.barrier()
        started = time.perf_counter()
        with group.watch("testing all-reduce", meets_peers=True):
            distributed.all_reduce(values)
            values[0].item()  # waits for the device
        seconds.append(time.perf_counter() - started)
        if not values.eq(size * (size + 1) / 2).all():
            raise UserError("all-reduce gave a wrong sum. Check this node's network and drivers.")
    speed = TEST_BYTES / statistics.median(seconds[1:]) / 1e9
    yield "all-reduce", f"correct; bandwidth {speed:.2f} GB/s on {TEST_BYTES >> 20} MiB"


def _examine(group: Group) -> int:
    rows = [*_machine(), *(_connection(group) if group.world_size > 1 else [])]
    if group.is_leader:
        print("\n".join(f"{name:<15}{value}" for name, value in rows), flush=True)
    return 0 if all(map(_version, REQUIRED)) else 1


def main(argv: Sequence[str]) -> int:
    flags = Parser([LaunchConfig], __doc__, "nunatak doctor").read(argv)
    return launch(_examine, LaunchConfig(**flags))
