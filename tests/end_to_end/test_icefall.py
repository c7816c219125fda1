"""A checkpoint and a data/ folder that icefall itself wrote."""

import os
import shutil

import numpy as np
import pytest
import torch

from helpers import MICRO, ROOT, last_checkpoint, run_main
from nunatak.cli import import_icefall
from nunatak.data.corpus import AsrDataModule
from nunatak.data.cuts import cut_text, load_features, read_manifest
from nunatak.errors import UserError
from nunatak.files import read_records
from nunatak.inference.export.folder import export_model
from nunatak.models.pretrained.icefall.checkpoint import read_checkpoint
from nunatak.prepare.records import write_manifest
from nunatak.recipe.scripts import decode_main, train_main
from nunatak.runtime.checkpoints.file import load_checkpoint
from support.small_models import load_asr_task

CUTS = "data/fbank/aishell_cuts_test.jsonl.gz"


def call(main, *flags):
    assert run_main(main, flags, ROOT / "egs/aishell/ASR") == 0


def convert(checkpoint, lang_dir, output, *flags):
    words = [checkpoint, "--lang-dir", lang_dir, "--output", output, *flags]
    import_icefall.main([str(word) for word in words])
    return load_asr_task(load_checkpoint(output), output)


@pytest.fixture
def icefall(real_data, tmp_path):
    return shutil.copytree(real_data / "icefall", tmp_path / "icefall")


@pytest.fixture
def task(icefall):
    return convert(icefall / "exp/epoch-10.pt", icefall / "data/lang_char", icefall / "ours.pt")


def recogs(path):
    return sorted(line.split() for line in path.read_text("utf-8").splitlines())


@torch.no_grad()
def test_log_probabilities_are_icefalls_in_a_padded_batch(icefall, task):
    cuts, wanted = list(read_manifest(icefall / CUTS)), np.load(icefall / "logprobs.npz")
    rows = [torch.from_numpy(load_features(cut, icefall / "data/fbank")) for cut in cuts]
    lengths = torch.tensor([len(row) for row in rows])
    encoded = task.model(torch.nn.utils.rnn.pad_sequence(rows, True, 9.0), lengths)
    for cut, found, mask in zip(cuts, encoded.log_probs, encoded.mask, strict=True):
        np.testing.assert_allclose(found[mask], wanted[cut["id"]], atol=1e-3)
    assert task.model(rows[0][None, :2], torch.tensor([2])).log_probs.isfinite().all()

    ids = [torch.tensor([*task.tokenizer.encode(cut_text(cut)), 0]) for cut in cuts]
    tokens = torch.nn.utils.rnn.pad_sequence(ids, True)
    counts = torch.tensor([len(row) - 1 for row in ids])
    head = task.model.heads["attention"]
    right = -head.score(encoded.hidden, encoded.mask, tokens, counts)
    wrong = -head.score(encoded.hidden, encoded.mask, tokens.roll(1, 0), counts.roll(1))
    assert (right < wrong).all() and right.sum() / (counts + 1).sum() < 0.5


def test_its_folder_decodes_to_its_transcripts_with_no_run(icefall, task, tmp_path):
    data = ["--manifest-dir", icefall / "data/fbank", "--lang-dir", icefall / "data/lang_char"]
    flags = ["--work-dir", tmp_path, *data, "--checkpoint", icefall / "ours.pt", "--num-workers", 0]
    call(decode_main, *flags)
    call(decode_main, *flags, "--method", "attention-decoder", "--on-the-fly-feats", "true")
    greedy, rescored = read_records(tmp_path / "exp/results.jsonl")
    theirs = icefall / "exp/recogs-test-ctc-decoding.txt"
    assert recogs(tmp_path / "exp" / greedy["recogs"]) == recogs(theirs)
    assert rescored["errors"] <= 1


def test_it_exports(icefall, task, tmp_path):
    assert tmp_path / "model.onnx" in export_model(icefall / "ours.pt", tmp_path, ["onnx"])


def test_fine_tuning_on_its_manifests_does_not_perturb_twice(icefall, task):
    cuts = list(read_manifest(icefall / CUTS))[:4]
    copies = [cut | {"id": cut["id"] + end} for end in ("", "_sp0.9", "_sp1.1") for cut in cuts]
    for part in ("train", "train-all-shuf"):
        write_manifest(icefall / CUTS.replace("test", part), copies)
    (icefall / CUTS).unlink()  # As a test part, it would keep this audio out of training.
    flags = ["--config", MICRO, "--num-epochs", 1, "--init-from", icefall / "ours.pt"]
    call(train_main, "--work-dir", icefall, "--exp-dir", icefall / "new", *flags)
    steps = read_records(icefall / "new/cuts-rank-0.jsonl")
    assert sorted(i for step in steps for i in step["ids"]) == sorted(c["id"] for c in copies)
    state = last_checkpoint(icefall / "new")
    assert state["data"]["trained"][0][0]["speeds"] == (1.0,)
    before = task.model.state_dict()
    assert not torch.equal(state["model"]["decoder.output.weight"], before["decoder.output.weight"])
    assert torch.equal(
        state["model"]["encoder.feature_norm.running_var"],
        before["encoder.feature_norm.running_var"],
    )
    assert AsrDataModule().train_parts(["dev", "train-all-shuf"]) == ["train-all-shuf"]


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_refusals(icefall, tmp_path):
    lang_dir, output = icefall / "data/lang_char", tmp_path / "out.pt"
    weights = read_checkpoint(icefall / "exp/epoch-10.pt")["model"]

    def refused(state, message):
        torch.save(state, tmp_path / "in.pt")
        with pytest.raises(UserError, match=message):
            convert(tmp_path / "in.pt", lang_dir, output)

    def without(part):
        return {"model": {name: tensor for name, tensor in weights.items() if part not in name}}

    refused({"model": weights, "note": RunsCode(tmp_path / "ran")}, "could run code")
    refused(without("pos_bias"), "not of icefall's conformer_ctc")
    refused(without("layers.1.norm_final"), r"layers\.1\.norm\.weight is missing")
    refused(without("feat_batchnorm"), "--feature-scale")
    (lang_dir / "tokens.txt").write_text("<blk> 0\n<sos/eos> 1\n<unk> 2\na 3\n")
    refused({"model": weights}, "has 13 tokens")
    assert not (tmp_path / "ran").exists() and not output.exists()
