"""Training and decoding replace only their own files in exp/."""

import pytest
import torch

from helpers import MICRO, decode_here, train_here
from nunatak.files import read_records


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_the_users_files_stay_through_a_run_and_a_restart(work):
    exp = work / "cf"
    exp.mkdir()
    (exp / "config.yaml").write_text(f"# My settings\nbase: {MICRO}\nmax-steps: 2\n")
    for name in ("mix.jsonl", ".draft.tmp", "left-out.tsv", "notes.txt"):
        (exp / name).write_text('{"my": "own"}\n')
    theirs = contents(exp)
    flags = ["--config", exp / "config.yaml", "--exp-dir", exp]
    assert train_here(work, *flags) == 0
    assert decode_here(work, *flags) == 0
    assert train_here(work, *flags, "--attention-dim", 8, "--if-changed", "restart") == 0
    assert theirs.items() <= contents(exp).items()
    moved = contents(work / "cf.old-1")
    assert {"checkpoint-2.pt", "results.jsonl", "history.jsonl"} <= moved.keys() - theirs.keys()
    assert not moved.keys() & theirs.keys() and not (exp / "results.jsonl").exists()
    assert read_records(exp / "history.jsonl")[0]["settings"]["attention_dim"] == 8


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((train_here, name) for name in ("config.yaml", "metrics.jsonl", "history.jsonl")),
        *((train_here, name) for name in ("inputs.json", "epoch-1.pt", "best-valid-loss.pt")),
        *((decode_here, name) for name in ("results.jsonl", "report.html")),
        (decode_here, "wer-summary-test-clean.txt"),
    ],
)
def test_a_file_in_the_way_is_named_before_anything_is_written(work, command, name):
    (exp := work / "exp").mkdir()
    if name.endswith(".pt"):
        torch.save({"model": {"weight": torch.ones(2)}}, exp / name)
    else:
        (exp / name).write_text("mine\n")
    before = contents(exp)
    assert f"{exp / name} would be replaced" in command(work)
    assert contents(exp) == before and len(list(exp.iterdir())) == 1
