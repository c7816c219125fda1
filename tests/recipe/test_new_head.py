"""docs/reference/new-head.md, carried out as it is written."""

import re
import shlex
import shutil
import sys

import pytest
import torch

from helpers import MICRO, NUNATAK, RECIPE, ROOT, last_checkpoint, refused, run, same_weights
from nunatak.files import read_records
from support.doc_pages import apply_diff

PAGE = (ROOT / "docs/reference/new-head.md").read_text()
_, (CODE,), (DIFF,), (TRAIN, DECODE, EXPORT) = (
    block.splitlines() if language == "sh" else [block]
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL)
)


def command(folder, line):
    script, *flags = shlex.split(line)
    return [sys.executable, folder / script, *flags, "--config", MICRO]


@pytest.fixture(scope="module")
def recipe(build_once, prepared):
    def build(root):
        folder = shutil.copytree(
            RECIPE, root / "ASR", ignore=shutil.ignore_patterns("data", "exp*")
        )
        shutil.copytree(prepared / "data", folder / "data")
        (folder / "laso.py").write_text(CODE)
        apply_diff(folder / "train.py", DIFF)
        run(*command(folder, TRAIN), "--save-every-n", 3)

    return build_once("new-head", build) / "ASR"


def test_it_trains_without_ctc_and_decodes(recipe):
    state, exp = last_checkpoint(recipe / "exp"), recipe / "exp"
    assert {name.split(".")[0] for name in state["model"]} == {"encoder", "laso"}
    assert state["model"]["laso.output.weight"].size(1) == 64
    records = read_records(exp / "metrics.jsonl")
    losses = [record["loss"] for record in records if "loss" in record]
    assert losses[-1] < losses[0]
    run(*command(recipe, DECODE))
    result = read_records(exp / "results.jsonl")[-1]
    assert (result["method"], result["utterances"]) == ("head-greedy-search", 9)


def test_fine_tuning_keeps_it_and_can_add_ctc_and_change_the_tokens(recipe, tmp_path):
    start = ["--init-from", recipe / "exp/epoch-2.pt", "--tokenizer", 30, "--use-ctc", "true"]
    once = ["--exp-dir", tmp_path, "--max-steps", 1, "--lr", 1e-9, "--save-every-n", 1]
    run(*command(recipe, "./train.py --laso-dim 64"), *start, *once)
    old, new = (last_checkpoint(exp)["model"] for exp in (recipe / "exp", tmp_path))
    assert len(new["laso.output.bias"]) == len(new["output.bias"]) != len(old["laso.output.bias"])
    torch.testing.assert_close(new["laso.key.weight"], old["laso.key.weight"])
    assert {"laso_loss", "ctc_loss"} <= read_records(tmp_path / "metrics.jsonl")[-1].keys()


def test_it_resumes_exactly_and_only_with_the_same_sizes(recipe, tmp_path):
    shutil.copy(min(recipe.glob("exp/checkpoint-*.pt"), key=lambda p: p.stat().st_mtime), tmp_path)
    wider = command(recipe, TRAIN.replace("64", "32"))
    assert "--laso-dim" in refused(*wider, "--exp-dir", tmp_path)
    assert "Resuming" in run(*command(recipe, TRAIN), "--exp-dir", tmp_path)
    assert same_weights(recipe / "exp", tmp_path)


def test_it_exports_only_from_a_folder_that_the_user_names(recipe, tmp_path):
    export = [*NUNATAK, *shlex.split(EXPORT)[1:], "--output", tmp_path / "export"]
    assert "laso.onnx agrees with torch" in run(*export, cwd=recipe)
    assert "with --recipe" in refused(*NUNATAK, "export", "--output", tmp_path, cwd=recipe)
