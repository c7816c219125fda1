"""GPUs that torch cannot use. A small C library stands in for NVIDIA's driver."""

import re
import shutil
import subprocess
import sys

import pytest
import torch

from helpers import NUNATAK, ROOT, refused, run, train_command
from nunatak import dist
from nunatak.errors import UserError
from nunatak.runtime import gpus
from nunatak.runtime.gpus import Card
from nunatak.runtime.machine import describe_machine

# It reports one V100, of compute capability 7.0, under a driver for CUDA 12.2.
DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int index) { *device = 7; return index == 0 ? 0 : 101; }
int cuDriverGetVersion(int *version) { *version = 12020; return 0; }
int cuDeviceGetAttribute(int *value, int name, int device) {
  *value = device != 7 ? -1 : name == 75 ? 7 : name == 76 ? 0 : -1;
  return 0;
}
"""
CU126 = "-m pip install torch==2.13.0+cu126 --index-url https://download.pytorch.org/whl/cu126"
CU130 = CU126.replace("126", "130")
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update it."


@pytest.fixture
def v100(need, tmp_path):
    """Return the variables under which a process finds the stand-in driver."""
    need(shutil.which("cc"), "there is no C compiler")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return {"LD_LIBRARY_PATH": tmp_path}


@pytest.fixture
def machine(monkeypatch):
    """machine(cuda, card) makes torch answer as that build of it does on that card."""

    def install(cuda, card):
        def capability(_):
            if card.driver_cuda < float(cuda) // 1:
                raise RuntimeError(OLD_DRIVER)
            return divmod(card.capability, 10)

        codes = torch.cuda.PYTORCH_RELEASES_CODE_CC[cuda]["x86_64"]
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: [f"sm_{code}" for code in codes])
        monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
        monkeypatch.setattr(gpus, "ask_driver", lambda _: card)

    return install


@pytest.mark.slow
def test_training_and_doctor_go_on_and_give_the_pip_line(v100, work):
    output = run(*train_command(work, "--max-steps", 2), env=v100)
    assert output.count(f"{sys.executable} {CU126}") == 1 and "Training finished" in output
    assert "runs on the CPU instead" in output
    report = run(*NUNATAK, "doctor", env=v100)
    assert re.search(rf"^GPU.* cannot use GPU 0: .*{re.escape(CU126)}$", report, re.M)


@pytest.mark.slow
def test_several_ranks_do_not_fall_back(v100):
    output = refused(*NUNATAK, "doctor", "--world-size", 2, env=v100)
    assert output.count(CU126) == 1 and "--device cpu" in output


@pytest.mark.parametrize(
    ("cuda", "capability", "driver_cuda", "cause", "advice"),
    [
        ("13.0", 80, 12, "too old (found version 12020)", CU126),
        ("13.0", 70, 13, "compute capability 7.0", CU126),
        ("13.0", 61, 12, "too old", CU126),
        ("12.6", 120, 13, "compute capability 12.0", CU130),
        ("13.0", 120, 12, "too old", "driver to version 580 or newer."),
        ("13.0", 80, 11, "too old", "driver to version 580 or newer."),
        ("13.0", 70, 11, "too old", f"525 or newer, and run: {sys.executable} {CU126}"),
        ("13.0", 37, 11, "too old", "has kernels for this card."),
    ],
)
def test_the_advice_fits_the_card_and_its_driver(
    machine, cuda, capability, driver_cuda, cause, advice
):
    machine(cuda, Card(capability=capability, driver_cuda=driver_cuda))
    problem = gpus.gpu_problem(0)
    assert cause in problem and problem.endswith(advice)
    assert dict(describe_machine())["GPU 0"] == problem
    assert dist.pick_device(dist.Placement()).type == "cpu"
    with pytest.raises(UserError, match=re.escape(problem)):
        dist.pick_device(dist.Placement(), "cuda")


@pytest.mark.parametrize("build", gpus.BUILDS)
def test_the_table_of_builds_agrees_with_torchs_own(machine, build):
    assert f"\ntorch=={gpus.TORCH_VERSION}\n" in (ROOT / "requirements.txt").read_text()
    codes = torch.cuda.PYTORCH_RELEASES_CODE_CC[build.cuda]["x86_64"]
    for capability in (35, 37, 50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121):
        machine(build.cuda, Card(capability=capability, driver_cuda=13))
        runs = any(capability in torch.cuda.DEVICE_REQUIREMENT[code] for code in codes)
        assert (capability in build.capabilities) == (gpus.gpu_problem(0) is None) == runs
