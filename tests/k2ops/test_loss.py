"""k2's CTC loss against torch's. The comparison runs in k2's own environment."""

import json
import subprocess
from pathlib import Path

import pytest

import nunatak.k2ops
from nunatak.decoding.graph.k2_backend import k2_environment

COMPARE = """
import json, torch
from k2ops.loss import ctc_loss

def torch_loss(log_probs, lengths, targets, sizes):
    # With no frames this torch reads out of bounds. Nothing then has probability 1, so loss 0.
    return (lengths > 0) * torch.nn.functional.ctc_loss(
        log_probs.transpose(0, 1), targets, lengths.clamp(min=1), sizes, reduction="none")

def run(loss, sharpness, lengths, targets):
    torch.manual_seed(0)
    logits = (sharpness * torch.randn(len(lengths), max(lengths) + 2, 7)).requires_grad_()
    sizes = torch.tensor([len(row) for row in targets])
    padded = torch.tensor([row + [5] * (9 - len(row)) for row in targets])
    losses = loss(logits.log_softmax(-1), torch.tensor(lengths), padded, sizes)
    (losses * torch.arange(1, len(lengths) + 1)).sum().backward()
    return {"losses": losses.tolist(), "gradient": logits.grad.flatten().tolist()}

cases = json.loads(input())
print(json.dumps({name: [run(loss, *case) for loss in (ctc_loss, torch_loss)]
                  for name, case in cases.items()}))
"""
MIXED = [[5, 40, 1, 17, 40], [[3, 3, 3], [1, 2, 3, 4, 4, 6, 1], [2], [], [6, 5]]]
CASES = {  # sharpness of the logits, frames, targets
    "unsorted": [1, *MIXED],
    "confident and wrong": [12, *MIXED],
    "only empty targets": [1, [3, 8], [[], []]],
    "no frames": [1, [0, 8], [[], [4]]],
    "too few frames": [1, [4, 9], [[3, 3, 3], [1, 2]]],
}


@pytest.fixture(scope="module")
def results(k2_python):
    # Only k2ops can be imported there, which also shows that it needs nothing from nunatak.
    library = str(Path(nunatak.k2ops.__file__).parent.parent)
    program = f"import sys; sys.path.append({library!r})\n{COMPARE}"
    output = subprocess.check_output(
        [k2_python, "-I", "-B", "-c", program],
        input=json.dumps(CASES).encode(),
        env=k2_environment(k2_python),
    )
    return json.loads(output)


@pytest.mark.parametrize("name", [name for name in CASES if name != "too few frames"])
def test_loss_and_gradient_equal_torchs(results, name):
    ours, torchs = results[name]
    assert ours["losses"] == pytest.approx(torchs["losses"], rel=1e-5)
    assert ours["gradient"] == pytest.approx(torchs["gradient"], abs=2e-3)


def test_an_impossible_target_harms_no_other(results):
    ours, torchs = results["too few frames"]
    assert ours["losses"] == pytest.approx([float("inf"), torchs["losses"][1]], rel=1e-5)
    half = len(ours["gradient"]) // 2
    assert ours["gradient"] == pytest.approx([0] * half + torchs["gradient"][half:], abs=1e-4)
