"""Which GPUs the installed k2 is sent to. It is the real k2, and only the card is made up."""

import json
import subprocess
from pathlib import Path

import torch

import nunatak.k2ops
from nunatak.decoding.graph.k2_backend import K2Subprocess, k2_device, k2_environment

ASK = """
import json, torch
from k2ops.search import K2Decoder
torch.cuda.is_available = lambda: True
runs = {}
cards = dict(V100=(7, 0), A100=(8, 0), L4=(8, 9), H100=(9, 0), B200=(10, 0))
for name, capability in cards.items():
    torch.cuda.get_device_capability = lambda device: capability
    runs[name] = K2Decoder().runs_on("cuda:0")
print(json.dumps(runs))
"""


def test_the_old_k2_runs_on_old_cards_only(k2_python):
    output = subprocess.check_output(
        [k2_python, "-E", "-s", "-c", ASK],
        cwd=Path(nunatak.k2ops.__file__).parents[1],
        env=k2_environment(k2_python),
    )
    assert [name for name, runs in json.loads(output).items() if runs] == ["V100", "A100", "L4"]


def test_a_gpu_that_k2_cannot_use_gives_the_cpu_and_one_warning(k2_python, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    k2 = K2Subprocess(k2_python)
    assert [k2_device(k2, torch.device("cuda", 0)) for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count("search runs on the CPU") == 1
    k2.close()
