"""Finds out whether the installed torch can use a GPU, and which build of it could if not.

`torch.cuda.device_count()` is not enough: it counts cards whose driver is too old for this
build, and cards for which the build has no kernels.
"""

import ctypes
import shlex
import sys
import warnings
from typing import NamedTuple

import torch

from nunatak.errors import describe

TORCH_VERSION = "2.13.0"  # as in requirements.txt; `BUILDS` lists its builds
_MAJOR_ATTRIBUTE, _MINOR_ATTRIBUTE = 75, 76  # CUdevice_attribute values for the compute capability


class Build(NamedTuple):
    """A published build of torch, and what it runs on."""

    cuda: str
    capabilities: range  # A compute capability of 7.5 is written as 75.
    oldest_driver: int


BUILDS = (
    Build(cuda="13.0", capabilities=range(75, 130), oldest_driver=580),
    Build(cuda="12.6", capabilities=range(50, 100), oldest_driver=525),
)


class Card(NamedTuple):
    """A GPU as its driver describes it."""

    capability: int
    driver_cuda: int  # the newest major CUDA version that the driver supports


def gpu_problem(index: int) -> str | None:
    """Why torch cannot use this GPU, with the fix. None if it can, or if there is no GPU."""
    if torch.version.hip:  # AMD's cards have other drivers and other builds.
        return None
    cause = _cause(index)
    if cause is None:
        return None
    return f"torch {torch.__version__} cannot use GPU {index}: {cause}. {_advice(index)}"


def _cause(index: int) -> str | None:
    if not torch.cuda.device_count():
        if ask_driver(index) is None:
            return None
        return "its CUDA does not start" if torch.version.cuda else "it was built without CUDA"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch would report the same problem at length.
        try:
            torch.cuda.is_available()  # consumes a warning that the backward pass would print
            major, minor = torch.cuda.get_device_capability(index)
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            return describe(error).partition(". ")[0]
    if any(_runs_on(code, 10 * major + minor) for code in torch.cuda.get_arch_list()):
        return None
    return f"it has no kernels for compute capability {major}.{minor}"


def _runs_on(code: str, capability: int) -> bool:
    """Machine code such as `sm_80` runs within its major version, and `compute_80` beyond it."""
    kind, _, version = code.partition("_")
    oldest = int(version.rstrip("af"))
    return oldest <= capability and (kind == "compute" or oldest // 10 == capability // 10)


def ask_driver(index: int) -> Card | None:
    """Ask NVIDIA's driver about a GPU, which works even where torch cannot start CUDA."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) != 0 or driver.cuDeviceGet(ctypes.byref(device), index) != 0:
        return None
    driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR_ATTRIBUTE, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR_ATTRIBUTE, device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    return Card(capability=10 * major.value + minor.value, driver_cuda=version.value // 1000)


def _advice(index: int) -> str:
    card = ask_driver(index)
    if card is None:
        return (
            "Check that nvidia-smi works. For a driver older than 580, or a card older than "
            f"Turing, run: {_install_command(BUILDS[-1])}"
        )
    builds = [build for build in BUILDS if card.capability in build.capabilities]
    if not builds:
        return f"No published build of torch {TORCH_VERSION} has kernels for this card."
    for build in builds:
        # A version of CUDA runs on any driver that knows its major version.
        if int(build.cuda.partition(".")[0]) <= card.driver_cuda:
            if _is_installed(build):
                return "This is the right build for it, so check the driver with nvidia-smi."
            return f"To use it, run: {_install_command(build)}"
    build = builds[0]
    update = f"Update the NVIDIA driver to version {build.oldest_driver} or newer"
    return f"{update}." if _is_installed(build) else f"{update}, and run: {_install_command(build)}"


def _is_installed(build: Build) -> bool:
    return build.cuda == torch.version.cuda


def _install_command(build: Build) -> str:
    tag = "cu" + build.cuda.replace(".", "")
    # Without the tag in the version, pip would find the installed torch good enough.
    return (
        f"{shlex.quote(sys.executable)} -m pip install torch=={TORCH_VERSION}+{tag} "
        f"--index-url https://download.pytorch.org/whl/{tag}"
    )
