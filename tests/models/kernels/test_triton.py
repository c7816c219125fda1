"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for A100 and H100."""

import importlib
import json
import pkgutil
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from helpers import ROOT, run
from nunatak.models import kernels
from nunatak.models.kernels import ctc, depthwise, transducer
from support.kernel_cases import CHECKS, ctc_problem, depthwise_problem

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def triton(need):
    need(importlib.util.find_spec("triton"), "Triton is not installed")
    return importlib.import_module("triton")


@pytest.fixture(scope="module")
def interpreted(triton, build_once):
    def interpret(folder):
        folder.mkdir()
        search_path = f"{ROOT / 'shared'}:{ROOT / 'tests'}"
        script = Path(__file__).with_name("interpret.py")
        settings = {"PYTHONPATH": search_path, "TRITON_INTERPRET": 1}
        run(sys.executable, script, folder / "failures.json", env=settings)

    return json.loads((build_once("interpreted", interpret) / "failures.json").read_text())


@pytest.mark.parametrize("name", CHECKS)
def test_interpreted_kernels_match_float64(interpreted, name):
    assert interpreted[name] is None, interpreted[name]


@pytest.fixture
def compile_for(triton, monkeypatch, tmp_path_factory):
    """After compile_for(80), a launch compiles its kernel for sm_80 and does not run it.

    It returns a dict that fills with each launched kernel's distinct compilations.
    """
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    compiled, launch = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        result = launch(kernel, *arguments, warmup=True, **options)
        compiled.setdefault(kernel.__name__, {})[result.hash] = result

    def choose(capability):
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        return compiled

    return choose


def launch_all(dtype, rows=2, frames=16, width=32, left=15):
    """Call what the operators call on a GPU, with the sizes of the AISHELL model."""
    problem = ctc_problem(frames, width, 4300, [frames] * rows, [width] * rows, dtype)
    results = ctc.forward_with_triton(*problem)
    ctc.backward_with_triton(torch.ones(rows), *problem[:3], *results)
    transducer.sum_paths_with_triton(*(torch.zeros(rows, frames, width) for _ in range(2)))
    x, weight, bias, y_gradient = depthwise_problem(rows, frames, 512, 31, dtype)
    depthwise.forward_with_triton(x, weight[:, 0, 0], bias, left)
    depthwise.gradients_with_triton(x, y_gradient, 31, left)


def all_kernels(triton):
    """Every @triton.jit function of the package, apart from those that another one calls."""
    functions = {}
    for module in pkgutil.iter_modules(kernels.__path__, "nunatak.models.kernels."):
        members = vars(importlib.import_module(module.name))
        functions |= {name: f for name, f in members.items() if isinstance(f, triton.JITFunction)}
    sources = "".join(function.src for function in functions.values())
    return {name for name in functions if not re.search(rf"(?<!def )\b{name}\(", sources)}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_kernel_compiles_and_has_no_atomics(triton, compile_for, capability, dtype):
    compiled = compile_for(capability)
    launch_all(dtype)
    assert compiled.keys() == all_kernels(triton)
    for (kernel,) in (versions.values() for versions in compiled.values()):
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"])


def test_only_a_much_longer_transcript_compiles_again(compile_for):
    compiled = compile_for(90)
    for rows, frames, width, left in [(1, 1, 1, 1), (2, 16, 32, 16), (3, 67, 128, 30)]:
        launch_all(torch.bfloat16, rows, frames, width, left)
    assert {len(versions) for versions in compiled.values()} == {1}
    for width in (513, 1024):
        launch_all(torch.bfloat16, width=width)
    again = {name: len(versions) for name, versions in compiled.items() if len(versions) > 1}
    assert again == {"sum_alignments": 2, "find_occupancy": 2, "walk_diagonals": 2}
