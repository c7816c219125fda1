"""decode.py with the best path: weights, batches and bad checkpoints."""

import gzip
import json
import os
import shutil

import pytest
import torch

from helpers import decode_here
from nunatak.evaluation.results import read_recogs
from nunatak.files import read_records
from nunatak.reporting import page as report
from nunatak.runtime.checkpoints.file import load_checkpoint, save_checkpoint


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing them takes longer than these decodes."""
    monkeypatch.setattr(report, "_chart", lambda *_: None)


def decode(work, *flags, exp="exp"):
    assert decode_here(work, "--test-sets", "test-clean", "--exp-dir", work / exp, *flags) == 0
    result = read_records(work / exp / "results.jsonl")[-1]
    return result, read_recogs(work / exp / result["recogs"])


def test_the_model_learned_and_test_follows_dev(trained):
    dev, test = read_records(trained / "exp/results.jsonl")
    assert (dev["set"], test["set"], test["utterances"]) == ("dev-clean-2", "test-clean", 20)
    assert test["ci95"][0] <= test["error_rate"] <= test["ci95"][1]
    assert test["error_rate"] < 20


def test_text_depends_on_neither_batches_nor_workers(trained_copy, no_charts):
    early = ["--epoch", 3]  # an unsure model shows a difference sooner
    _, expected = decode(trained_copy, *early)
    assert any(row.hypothesis for row in expected)
    for size, workers in [(1, 0), (2, 1), (5, 3), (10, 0)]:
        flags = ["--batch-size", size, "--num-workers", workers]
        assert decode(trained_copy, *early, *flags)[1] == expected


def test_epochs_are_averaged(trained_copy, no_charts):
    exp = trained_copy / "exp"
    result, _ = decode(trained_copy, "--epoch", 9, "--avg", 3)
    assert result["checkpoint"] == "epoch-9-avg-3.pt"
    epochs = [load_checkpoint(exp / f"epoch-{n}.pt")["model"] for n in (7, 8, 9)]
    for name, tensor in load_checkpoint(exp / result["checkpoint"])["model"].items():
        torch.testing.assert_close(tensor, sum(epoch[name] for epoch in epochs) / 3)
    assert "epoch-0.pt, which is missing" in decode_here(trained_copy, "--epoch", 2, "--avg", 3)


def test_a_tiny_clip_is_scored(trained_copy, no_charts):
    manifest = trained_copy / "data/fbank/librispeech_cuts_test-clean.jsonl.gz"
    cuts = [json.loads(line) for line in gzip.decompress(manifest.read_bytes()).splitlines()]
    cuts[0]["duration"] = cuts[0]["supervisions"][0]["duration"] = 0.01
    manifest.write_bytes(gzip.compress("\n".join(map(json.dumps, cuts)).encode()))
    for method in ("ctc-decoding", "attention-decoder", "1best"):
        result, rows = decode(trained_copy, "--method", method)
        [tiny] = [row for row in rows if row.id == cuts[0]["id"]]
        assert result["utterances"] == 20 and tiny.errors >= len(tiny.reference) - 1 > 0


def test_foreign_checkpoints_of_one_name_need_no_run(trained_copy, tmp_path, no_charts):
    for folder, epoch in (("a", 1), ("b", 10)):
        (tmp_path / folder).mkdir()
        shutil.copy(trained_copy / f"exp/epoch-{epoch}.pt", tmp_path / folder / "model.pt")
    for folder in ("exp", "data/lang_bpe_100", "data/lm"):
        shutil.rmtree(trained_copy / folder)
    first, second = (
        decode(trained_copy, "--checkpoint", tmp_path / name / "model.pt")[0] for name in "ab"
    )
    kept = read_recogs(trained_copy / "exp" / first["recogs"])
    assert sum(row.errors for row in kept) == first["errors"] > second["errors"]
    assert "holds no checkpoint" in decode_here(trained_copy)


def test_bad_checkpoints_are_refused(trained, tmp_path):
    source, bad = trained / "exp/best-valid-loss.pt", tmp_path / "bad.pt"
    data, state = source.read_bytes(), load_checkpoint(source)

    def refusal():
        message = decode_here(trained, "--checkpoint", bad, "--exp-dir", tmp_path / "exp")
        assert str(bad) in message
        return message

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    bad.write_bytes(data[: len(data) // 2])
    assert "damaged" in refusal()
    place = data.index(state["model"]["output.weight"].numpy().tobytes())
    bad.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
    assert "damaged" in refusal()
    torch.save({**state, "extra": MakesFolder()}, bad)
    assert "could run code" in refusal() and not (tmp_path / "ran").exists()
    del state["model"]["output.bias"], state["average"]["weights"]["output.bias"]
    save_checkpoint(bad, state)
    assert "output.bias is missing" in refusal()
