"""Which script each flag of run.sh reaches, its help, and a recipe's own flags for prepare.sh."""

import ast
import re
import shutil
import sys

import pytest

from helpers import MICRO, NUNATAK, ROOT, refused, run
from nunatak.data.cuts import read_manifest
from nunatak.data.workdir import WorkDir
from nunatak.files import read_records
from nunatak.recipe.find import find_recipe
from nunatak.recipe.pipeline.run_flags import RecipeScripts, group_flags, words_of

RUN = ROOT / "run.sh"


@pytest.mark.parametrize(
    ("recipe", "first_stage", "line", "wanted"),
    [
        ("fsdd", 0, "--beam-size 4 --units char -- --lr 1", "--units char|--lr 1|--beam-size 4"),
        ("fsdd", 0, "-- --method=1best --max-duration 9", "|--max-duration 9|--method=1best"),
        ("fsdd", 0, "--lm a -- --lm b", "--lm a||--lm b"),
        ("fsdd", 4, "--lm a --test-sets dev test --", "||--lm a --test-sets dev test"),
        ("mls", 0, "--metric cer --subset 1h --", "--subset 1h|--metric cer|"),
        (
            "ljspeech",
            0,
            "--text hi -- --output a.wav --seed 1",
            "|--seed 1|--text hi --output a.wav",
        ),
    ],
)
def test_flags_go_to_prepare_train_and_decode(recipe, first_stage, line, wanted, tmp_path):
    before, after = (group_flags(part.split()) for part in re.split(r"(?<!\S)--(?!\S)", line))
    stages = range(first_stage, 5)
    found = RecipeScripts(find_recipe(recipe)).route(before, after, WorkDir(tmp_path), stages)
    assert "|".join(" ".join(words_of(flags)) for flags in (before, after, found)) == wanted


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "beam"], "ctc-beam-search"),
        (["--", "--beam-size", 4], "does not use --beam-size"),
        (["--method", "ctc-beam-search", "--hotwords", "absent.txt"], "no such file"),
        (["--avg", 2, "--", "--avg", 3], "given twice"),
        (["--avg", 2, "--stop-stage", 3], "--avg is for stage 4"),
        (["--max-duration", 9], "go after `--`"),
        (["--lm-order", "x"], "--lm-order is 'x'"),
    ],
)
def test_a_bad_decoding_flag_is_refused_before_any_stage(flags, message, tmp_path):
    output = refused(RUN, "--work-dir", tmp_path, *flags)
    assert message in output and "== Stage" not in output


@pytest.mark.slow
def test_decoding_flags_reach_stage_4_where_an_empty_reference_counts_insertions(corpus, tmp_path):
    clips = sorted(corpus.glob("train*/*/*/*.flac"))
    rows = [f"{clip},apple river,train" for clip in clips[:4]]
    rows += [f"{clips[4]},apple,dev", f"{clips[5]},,dev", f"{clips[6]},apple,test"]
    (table := tmp_path / "list.csv").write_text(
        "\n".join(["path,text,split", *rows, f"{clips[7]},,test"])
    )
    flags = ["--recipe", "custom", "--corpus-dir", table, "--config", MICRO, "--lm", "none"]
    later = ["--max-steps", 1, "--test-sets", "test", "--length-bonus", 50]
    run(RUN, *flags, "--work-dir", tmp_path, "--method", "ctc-beam-search", "--", *later)
    (result,) = read_records(tmp_path / "exp/results.jsonl")
    facts = [result[name] for name in ("set", "method", "utterances", "ref_length")]
    assert facts == ["test", "ctc-beam-search", 2, 1]
    recogs = (tmp_path / "exp" / result["recogs"]).read_text()
    heard = [ast.literal_eval(words) for words in re.findall(r"hyp=(.*)", recogs)]
    assert all(heard), "the bonus should make any model say something"
    assert result["errors"] == sum(map(len, heard)) - ("APPLE" in heard[0])


def test_help_opens_with_ten_flags_and_has_the_recipes_own_without_torch():
    output = run(sys.executable, "-X", "importtime", *NUNATAK[1:], "run", "--recipe", "mls", "-h")
    assert not re.search(r"\| +(torch|lhotse|scipy)$", output, re.MULTILINE)
    common = output.partition("Common flags:")[2].partition("\n\n")[0]
    assert len(re.findall(r"^  --", common, re.MULTILINE)) == 10 and "--corpus-dir" in common
    flags = re.findall(r"^  (--\S+)", output, re.MULTILINE)
    assert len([line for line in output.splitlines() if not line.startswith("import ")]) <= 80
    assert "--beam-size" not in flags and "--beam-size" in run(RUN, "--help-all")
    assert {"--language", "--vocab-size", "--metric"} < set(flags) and len(set(flags)) == len(flags)


OWN_OPTIONS = '''
    @dataclass(frozen=True)
    class PrepareOptions:
        """Mine."""

        digits: tuple[int, ...] = option((1,), "Keep these digits.")
        notes: Path | None = option(None, "Read this file.")

    def scan(self, corpus_dir, parts):
        for digit in self.prepare_options.digits:
            text = self.prepare_options.notes.read_text()
            yield Utterance("train", str(digit), next(corpus_dir.rglob("*.flac")), text, "")
'''


def test_a_field_of_prepare_options_is_a_flag_that_is_remembered(corpus, tmp_path):
    (recipe := tmp_path / "mine").mkdir()
    shutil.copy(ROOT / "egs/mls/ASR/prepare.sh", recipe)
    (recipe / "train.py").touch()
    (recipe / "asr_datamodule.py").write_text(
        "from dataclasses import dataclass\nfrom pathlib import Path\n"
        "from nunatak.config import option\n"
        "from nunatak.data.corpus import AsrDataModule, Utterance\n"
        f"class Mine(AsrDataModule):\n    corpus = 'mine'\n{OWN_OPTIONS}"
    )
    (tmp_path / "it's notes").write_text("SAID")
    prepare = [*NUNATAK, "prepare", "--features", "none", "--work-dir", tmp_path]
    assert "Keep these digits. (default: 1)" in run(*prepare, "--recipe", recipe, "--help")
    flags = ["--recipe", recipe, "--corpus-dir", corpus, "--notes", "it's notes"]
    run(*prepare, *flags, "--digits", 2, "--digits", 3, "--stop-stage", 0, cwd=tmp_path)
    run(*prepare, cwd=recipe)
    found = read_manifest(tmp_path / "data/manifests/mine_supervisions_train.jsonl.gz")
    assert [(s["id"], s["text"]) for s in found] == [("2", "SAID"), ("3", "SAID")]
    assert "--digits is 'x'" in refused(*prepare, "--digits", "x")
