"""docs/reference/new-search.md, carried out as it is written."""

import re
import shlex
import shutil
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import nunatak
from helpers import RECIPE, ROOT, WORDS, run, run_main
from nunatak.audio.io import read_audio
from nunatak.cli import transcribe
from nunatak.decoding.choice import recipe_methods
from nunatak.files import read_records
from nunatak.reporting import page
from nunatak.runtime.checkpoints.file import load_checkpoint, save_checkpoint
from support.altered_models import save_misspelling_model
from support.doc_pages import apply_diff

PAGE = (ROOT / "docs/reference/new-search.md").read_text()
CHECKPOINT = "exp/best-valid-error.pt"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


HELP, BIASED, RESCORED, TRANSCRIBE = map(shlex.split, "".join(blocks("sh")).splitlines())


@pytest.fixture
def recipe(trained, tmp_path, monkeypatch):
    """The changed recipe, as the current folder, with a model that is biased to the blank."""
    folder = shutil.copytree(
        RECIPE, tmp_path / "ASR", ignore=shutil.ignore_patterns("data", "exp*")
    )
    shutil.copytree(trained / "data", folder / "data")
    for name, code in zip(("biased_greedy.py", "word_list.py"), blocks("python"), strict=True):
        (folder / name).write_text(code)
    apply_diff(folder / "decode.py", blocks("diff")[0])
    state = load_checkpoint(trained / CHECKPOINT)
    state["model"]["output.bias"][0] += 8
    (folder / "exp").mkdir()
    save_checkpoint(folder / CHECKPOINT, {k: v for k, v in state.items() if "average" not in k})
    monkeypatch.chdir(folder)
    monkeypatch.setattr(page, "_CHARTS", {})  # Drawing takes longer than these decodes.
    return folder


def decode(recipe, *flags):
    """The result of decode.py on the test set, run in this process."""
    flags = [*flags, "--test-sets", "test-clean", "--num-workers", 0]
    assert run_main(nunatak.decode_main, flags, recipe, methods=recipe_methods(recipe)) == 0
    return read_records(recipe / "exp/results.jsonl")[-1]


@pytest.mark.slow
def test_a_search_is_tuned_and_recorded_alike_on_one_rank_and_on_two(recipe):
    assert "blank-offset" in run(sys.executable, *BIASED, "--num-workers", 0)
    on_two = read_records(recipe / "exp/results.jsonl")[-1]
    offset = on_two["blank_offset"]
    assert offset > 0 and on_two["tuned_on"] == ["dev-clean-2"]
    assert f"blank-offset {offset:g}, tuned on" in (recipe / "exp/report.html").read_text()

    alone = decode(recipe, *BIASED[1:-2])
    assert (alone["blank_offset"], alone["errors"]) == (offset, on_two["errors"])
    assert alone["errors"] < decode(recipe)["errors"]
    strict = decode(recipe, *BIASED[1:4], 1, "--blank-offset", offset)
    assert strict["errors"] > alone["errors"] and "tuned_on" not in strict
    assert strict["recogs"] != alone["recogs"]


def test_help_shows_its_defaults_without_torch(recipe):
    output = run(sys.executable, "-X", "importtime", *HELP)
    assert re.search(r"--min-confidence X\s+Drop tokens.*\s+\(default: 0.05\)", output)
    assert not re.search(r"\| +torch$", output, re.MULTILINE)


def test_a_rescorer_reranks_the_beam(recipe, trained):
    (recipe / "words.txt").write_text("\n".join(WORDS))
    save_misspelling_model(trained, recipe / CHECKPOINT)
    flags = [*RESCORED[1:], "--length-bonus", 0, "--use-averaged-model", "false"]
    tuned, plain = decode(recipe, *flags), decode(recipe, *flags, "--oov-scale", 0)
    assert tuned["oov_scale"] > 0 and tuned["errors"] < plain["errors"]
    for row in read_records(recipe / "exp" / tuned["nbest"]):
        totals = [h["am_score"] + tuned["oov_scale"] * h["oov_score"] for h in row["hypotheses"]]
        assert [h["score"] for h in row["hypotheses"]] == pytest.approx(totals, abs=1e-3)
        assert totals == sorted(totals, reverse=True)


def test_it_transcribes_with_times_from_forced_alignment(recipe, trained, corpus, capfd):
    clips = sorted(corpus.rglob("*.flac"))[:3]
    shutil.copy(clips[0], "talk.flac")
    unbiased = nunatak.Recognizer(trained / CHECKPOINT, use_averaged_model=False, window=2)
    assert transcribe.main(TRANSCRIBE[2:]) == 0
    whole = nunatak.Recognizer(trained / CHECKPOINT, use_averaged_model=False).transcribe(clips[0])
    assert capfd.readouterr().out == f"talk.flac\t{whole.text}\n" and whole.text

    audio = np.concatenate([read_audio(clip, 16000) for clip in clips])
    expected = unbiased.transcribe(audio, 16000).text.split()
    for named in (
        {"method": "biased-greedy", "recipe": "."},
        {"method": recipe_methods(recipe)[0]},
    ):
        recognizer = nunatak.Recognizer(CHECKPOINT, blank_offset=8, window=2, **named)
        found = recognizer.transcribe(audio, 16000)
        assert [word.text for word in found.words] == found.text.split()
        assert len(set(expected) & set(found.text.split())) > len(set(expected)) / 2


def test_a_rescorers_scale_in_the_first_stage_is_refused(recipe):
    code = recipe / "word_list.py"
    code.write_text(code.read_text().replace("nunatak.Rescorer.STAGE", "0"))
    with pytest.raises(nunatak.UserError, match="Declare oov_scale"):
        nunatak.Recognizer(CHECKPOINT, recipe=".", method=RESCORED[2], word_list=code)


@pytest.mark.parametrize("attributes", [{"name": "1best", "head": "ctc"}, {"name": "headless"}])
def test_an_incomplete_record_is_refused(attributes):
    record = dataclass(frozen=True)(type("Mine", (nunatak.Method,), attributes))
    with pytest.raises(nunatak.UserError, match="Mine must be a frozen dataclass"):
        nunatak.Recognizer("absent.pt", method=record)
