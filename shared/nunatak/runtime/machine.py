"""What `nunatak doctor` says about this machine's devices, back ends and packages."""

import importlib.metadata
import platform
import resource
from collections.abc import Iterator

import av
import torch
import torch.distributed as distributed

import nunatak
from nunatak.runtime.gpus import gpu_problem
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.process import usable_cores
from nunatak.runtime.toolchain import missing_build_tools

REQUIRED: tuple[str, ...] = (
    "torch",
    "lhotse",
    "lilcom",
    "sentencepiece",
    "kaldialign",
    "kaldi-decoder",
)
REQUIRED += ("huggingface-hub", "safetensors")
OPTIONAL = {
    "k2": "lattices and n-best rescoring; see docs/decoding.md",
    "tokenizers": "Hugging Face tokenizer.json files",
    "transformers": "wav2vec 2.0 and similar encoders, and LMs such as GPT-2",
    "wandb": "Weights & Biases",
    **dict.fromkeys(("onnx", "onnxruntime"), "export"),
}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def has_required_packages() -> bool:
    return all(map(_version, REQUIRED))


def _describe_gpus() -> Iterator[tuple[str, str]]:
    if not torch.cuda.device_count():
        cuda = torch.version.cuda
        cause = f"CUDA {cuda} finds none" if cuda else "torch has no CUDA"
        yield "GPU", gpu_problem(0) or f"none ({cause}); training runs on the CPU"
    for number in range(torch.cuda.device_count()):
        if problem := gpu_problem(number):
            yield f"GPU {number}", problem
            continue
        gpu = torch.cuda.get_device_properties(number)
        device = torch.device("cuda", number)
        precision = PrecisionConfig().for_training(device).format_on(device)
        gibibytes = gpu.total_memory / 2**30
        yield f"GPU {number}", f"{gpu.name}, {gibibytes:.0f} GiB, trains in {precision}"
    if torch.cuda.device_count():
        missing = missing_build_tools()
        yield "C compiler", f"MISSING, so training is slower. {missing}" if missing else "available"


def describe_machine() -> Iterator[tuple[str, str]]:
    """Yield the report's rows, each as a name and a text."""
    yield "nunatak", f"{nunatak.__version__}, Python {platform.python_version()}"
    yield "CPU", f"{usable_cores()} cores, {platform.machine()}"
    yield from _describe_gpus()
    yield "gloo", "available" if distributed.is_gloo_available() else "not available"
    yield "nccl", "available" if distributed.is_nccl_available() else "not available"
    for package in REQUIRED:
        yield package, _version(package) or "MISSING: pip install -r requirements.txt"
    for package, use in OPTIONAL.items():
        yield package, _version(package) or f"not installed (optional: {use})"
    yield "audio", f"FFmpeg {av.ffmpeg_version_info} through PyAV {av.__version__}"
    yield "open files", str(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
