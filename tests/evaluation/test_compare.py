"""`nunatak compare`, and what runs and results record for it."""

import json
import re
import shutil
import subprocess

import pytest
import torch

from helpers import RECIPE, decode_here, train_flags, train_here
from nunatak.cli import compare, score
from nunatak.errors import UserError
from nunatak.files import read_records
from nunatak.recipe.find import load_datamodule
from nunatak.recipe.scripts import decode_main, train_main
from nunatak.runtime.user_code import import_file

PARTS = """
from dataclasses import dataclass
import torch, nunatak

@dataclass(frozen=True)
class Width:
    width: int = nunatak.option(8, "The width.")

class Frames(nunatak.Encoder):
    Config = Width

    def __init__(self, config, num_features):
        super().__init__(config, dim=config.width)
        self.layers = torch.nn.Sequential(torch.nn.Linear(num_features, self.dim), torch.nn.ReLU())

    def output_lengths(self, lengths):
        return lengths

    def forward(self, features, lengths):
        return self.layers(features), lengths
"""


def compared(capsys, *folders):
    capsys.readouterr()
    page = folders[-1].parent / "c.html"
    assert compare.main([*map(str, folders), "--output", str(page)]) == 0
    return capsys.readouterr().out, page.read_text()


def scored(capsys, *words):
    assert score.main([*map(str, words), "--format", "jsonl"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.slow
def test_runs_are_compared_and_scored_again(trained_copy, capsys, tmp_path):
    good, poor = trained_copy / "exp", trained_copy / "<i>poor"
    start = ["--init-from", good / "best-valid-error.pt", "--tokenizer", "char"]
    assert train_here(trained_copy, "--exp-dir", poor, "--max-steps", 2, *start) == 0
    assert (
        decode_here(trained_copy, "--exp-dir", poor, "--iter", 2, "--test-sets", "test-clean") == 0
    )
    shutil.rmtree(trained_copy / "data")  # A run has its own copy of the speakers.
    output, page = compared(capsys, trained_copy, poor)
    assert re.search(r"max-steps +none +2\n", output) and "\n  seed" not in output
    assert re.search(r"init-from +none +\S*best-valid-error.pt\n", output)
    assert "dev-clean-2 (B decoded no set" in output
    assert page.count("<img") == 4 and "&lt;i&gt;poor" in page and "<i>" not in page

    results = [read_records(exp / "results.jsonl")[-1] for exp in (good, poor)]
    speakers = len(set(read_records(poor / results[1]["utt2spk"])[0].values()))
    assert results[1]["speakers"] == speakers > 1
    assert re.search(
        rf"  B .* against A: \+.* over {speakers} speakers.*significantly worse", output
    )
    files = [exp / result["recogs"] for exp, result in zip((good, poor), results, strict=True)]
    again = scored(capsys, files[0], *files)
    for key in ("metric", "error_rate", "ci95", "errors", "ref_length", "speakers", "references"):
        assert [result[key] for result in again] == [result[key] for result in results]

    (poor / results[1]["utt2spk"]).unlink()
    assert "untested: " in compared(capsys, good, poor)[0]
    with pytest.raises(UserError, match="has no metrics"):
        compare.main([str(good), str(tmp_path / "nowhere")])


def call(main, recipe, words, **keywords):
    with pytest.raises(SystemExit) as end:
        main(load_datamodule(recipe), None, [*map(str, words)], **keywords)
    assert end.value.code == 0


@pytest.mark.slow
def test_code_and_changes_are_recorded_and_compared(work, tmp_path, capsys):
    recipe, exp = shutil.copytree(RECIPE, tmp_path / "recipe"), work / "exp"
    (recipe / "parts.py").write_text(PARTS)
    script = (recipe / "train.py").read_text().replace("import nunatak", "import nunatak, parts")
    own = "parts.Frames(run[parts.Width], corpus.features.num_mel_bins)"
    (recipe / "train.py").write_text(re.sub(r"nunatak.make_encoder\(.*", own, script))
    git = ["git", "-C", recipe, "-c", "user.name=A", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Begin"], check=True)
    train = import_file(recipe / "train.py")
    for flags in (["--max-steps", 2], ["--max-steps", 3, "--lr", 0.001]):
        words = train_flags(work, *flags)
        call(train_main, recipe, words, build=train.build, options=[train.parts.Width])
    first, second = read_records(exp / "history.jsonl")
    assert first["commit"] == subprocess.getoutput(f"git -C {recipe} rev-parse HEAD")
    assert {"nunatak", "parts.py", "train.py", "asr_datamodule.py"} <= first["code"].keys()
    assert first["versions"]["torch"] == torch.__version__
    assert (second["step"], second["changes"]["lr"]) == (2, [0.003, 0.001])
    assert re.search(
        r"# .*after step 2: .*--lr 0.001 \(was 0.003\)", (exp / "config.yaml").read_text()
    )

    def decode(activation):
        (recipe / "parts.py").write_text(PARTS.replace("ReLU", activation))
        call(decode_main, recipe, ["--work-dir", work, "--test-sets", "test-clean"])
        return capsys.readouterr().err, {p: p.read_text() for p in exp.glob("recogs-*")}

    log, original = decode("ReLU")
    assert "code differs" not in log
    log, both = decode("Sigmoid")
    assert re.search("warning: The code differs .* parts.py", log)
    assert len(both) == 2 and original.items() < both.items()
    assert decode("Sigmoid")[1] == decode("ReLU")[1] == both
    assert len((exp / "wer-summary-test-clean.txt").read_text().splitlines()) == 3

    assert train_here(work, "--exp-dir", work / "plain", "--max-steps", 1) == 0
    output = compared(capsys, work / "plain", exp)[0]
    assert re.search(r"encoder class +conformer +parts.py:Frames\n", output)
    assert re.search(r"\n  width +- +8\n", output)
    assert re.search(r"\n  B +2 +--lr 0.001 \(was 0.003\)\n", output)
    assert (
        output.count("ctc-decoding") == 2 and "changed since training: code of parts.py" in output
    )

    for folder in (work / "plain", exp):  # Runs of format 2 have no history.
        (folder / "history.jsonl").unlink()
    output = compared(capsys, work / "plain", exp)[0]
    assert "parts.py:Frames" in output and re.search(r"\n  width +- +8\n", output)
