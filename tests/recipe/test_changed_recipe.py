"""docs/changing-a-recipe.md, carried out as it is written."""

import re
import shlex
import shutil
import sys

import pytest
import torch

from helpers import (
    MICRO,
    NUNATAK,
    RECIPE,
    ROOT,
    cuts_by_epoch,
    last_checkpoint,
    refused,
    run,
    same_weights,
)
from nunatak.data.cuts import read_manifest
from nunatak.files import read_records
from support.doc_pages import apply_diff

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/changing-a-recipe.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def command(folder, line):
    script, *flags = shlex.split(line)
    return [sys.executable, folder / script, *flags, "--config", MICRO]


@pytest.fixture(scope="module")
def recipe(build_once, prepared):
    """The changed recipe, after the page's two commands on a small corpus."""

    def build(root):
        folder = shutil.copytree(
            RECIPE, root / "ASR", ignore=shutil.ignore_patterns("data", "exp*")
        )
        shutil.copytree(prepared / "data", folder / "data")
        (folder / "parts.py").write_text(blocks("python")[0])
        for name, diff in zip(("train.py", "asr_datamodule.py"), blocks("diff"), strict=True):
            apply_diff(folder / name, diff)
        train, decode = blocks("sh")[1].splitlines()
        run(*command(folder, train), "--save-every-n", 3)
        run(*command(folder, decode))

    return build_once("changed-recipe", build) / "ASR"


def test_all_five_changes_take_effect(recipe):
    state, exp = last_checkpoint(recipe / "exp"), recipe / "exp"
    assert state["encoder"]["name"] == "parts.py:Tdnn"
    assert state["model"]["output.weight"].size(1) == 96
    assert read_records(exp / "metrics.jsonl")[-1]["confidence_loss"] < 0
    first, second = (group["lr"] for group in state["optimizer"]["param_groups"])
    assert "square_avg" in state["optimizer"]["state"][0] and first == pytest.approx(2 * second)
    cuts = list(read_manifest(recipe / "data/fbank/librispeech_cuts_train-clean-5.jsonl.gz"))
    long_enough = [cut["id"] for cut in cuts if cut["duration"] > 1.5]
    assert sorted(cuts_by_epoch(exp)[1]) == sorted(long_enough) and len(long_enough) < len(cuts)
    assert read_records(exp / "cuts-rank-1.jsonl")
    assert read_records(exp / "results.jsonl")[-1]["utterances"] == 9


def test_it_resumes_exactly_and_the_new_transform_is_in_the_result(recipe, tmp_path):
    train = blocks("sh")[1].splitlines()[0]
    other = shutil.copytree(recipe, tmp_path / "moved", ignore=shutil.ignore_patterns("exp"))
    for exp in ("exp", "no-gain"):
        (other / exp).mkdir()
        shutil.copy(
            min(recipe.glob("exp/checkpoint-*.pt"), key=lambda p: p.stat().st_mtime), other / exp
        )
    assert "Resuming" in run(*command(other, train))
    assert same_weights(recipe / "exp", other / "exp")
    (other / "parts.py").write_text(blocks("python")[0].replace("* 0.2303", "* 0"))
    run(*command(other, train), "--exp-dir", other / "no-gain")
    assert not same_weights(recipe / "exp", other / "no-gain")


def test_its_own_flag_is_listed_and_one_for_a_replaced_part_is_refused(recipe, tmp_path):
    assert "--tdnn-dim" in run(sys.executable, recipe / "train.py", "--help")
    flags = ["--exp-dir", tmp_path, "--lr", 0.1]
    assert "--lr has no effect" in refused(*command(recipe, "./train.py"), *flags)


def test_its_encoder_is_imported_only_from_a_folder_that_the_user_names(recipe, corpus):
    checkpoint, clip = recipe / "exp/best-valid-loss.pt", next(corpus.rglob("*.flac"))
    torch.load(checkpoint, weights_only=True)
    transcribe = [*NUNATAK, "transcribe", "--checkpoint", checkpoint, clip]
    assert "with --recipe" in refused(*transcribe, cwd=recipe)
    assert f"{clip}\t" in run(*transcribe, "--recipe", recipe)
