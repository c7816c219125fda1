"""Programs written for the release of format 2: copies of its recipes, and its Python names."""

import ast
import importlib
import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from helpers import ROOT, run
from released.measures import read_jsonl
from released.scripts import run_script

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stored_2")]


def clips():
    """The part, the number, the file and the text of each clip in the archive."""
    lines = [
        (path, line.split(" ", 1))
        for path in sorted(Path("LibriSpeech").glob("*/*/*/*.txt"))
        for line in path.read_text().splitlines()
    ]
    for number, (path, (name, text)) in enumerate(lines):
        yield path.parts[1].partition("-")[0], number, path.with_name(f"{name}.flac"), text


def add(audio, place, table=None, line=""):
    """Audio is recognised by its content, so a FLAC file may take any suffix."""
    for path in filter(None, (place, table)):
        Path("corpus", path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(audio, Path("corpus", place))
    if table:
        with Path("corpus", table).open("a") as file:
            file.write(line + "\n")


def write_corpus(recipe):
    for part, number, audio, text in clips():
        if recipe == "aishell":
            name, table = f"BAC009S{number:04}W0001", "transcript/aishell_transcript_v0.8.txt"
            place = f"data_aishell/wav/{part}/S{number:04}/{name}.wav"
            add(audio, place, f"data_aishell/{table}", f"{name} {text}")
        elif recipe == "fsdd":
            index = {"test": 0, "dev": 5, "train": 10}[part]
            add(audio, f"recordings/{number % 10}_speaker{number}_{index}.wav")
        elif recipe == "mls":
            name, folder = f"{number}_1_000000", f"mls_polish/{part}"
            place = f"{folder}/audio/{number}/1/{name}.flac"
            add(audio, place, f"{folder}/transcripts.txt", f"{name}\t{text}")
        else:
            add(audio, f"{part}/{number}.flac", f"{part}/{number}.txt", text)


ASR_FLAGS = {
    "aishell": "--corpus-dir corpus",
    "custom": "--corpus-dir corpus --text-case lower --vocab-size 30",
    "fsdd": "--corpus-dir corpus --units char",
    "librispeech": "--corpus-dir LibriSpeech --vocab-size 30 --official-lm none",
    "mls": "--corpus-dir corpus --language polish --vocab-size 30",
}


@pytest.mark.parametrize("name", ASR_FLAGS)
def test_a_copied_recipe_prepares_trains_and_decodes(name):
    recipe = Path("egs", name, "ASR").absolute()
    write_corpus(name)
    run(recipe / "prepare.sh", *ASR_FLAGS[name].split(), "--config", "asr.yaml")
    run_script(recipe / "train.py", "--max-steps", 2)  # prepare.sh has stored the config's name.
    run_script(recipe / "decode.py", "--num-workers", 0, "--method", "ctc-beam-search")
    results = read_jsonl(recipe / "exp/results.jsonl")
    assert [result["utterances"] for result in results] == [2, 2]
    if name == "custom":  # decode.py recalls the text rule that prepare.sh was given.
        assert "'red'" in "".join(path.read_text() for path in recipe.glob("exp/recogs-*"))


def test_a_copied_tts_recipe_runs_under_run_sh():
    flags = "--recipe egs/ljspeech --work-dir new --corpus-dir LJSpeech --valid-share 0.4"
    later = "--config tts.yaml --max-seconds 0.1 -- --max-steps 2"
    run(ROOT / "run.sh", *flags.split(), *later.split())
    assert len(list(Path("new/exp/synthesis/valid").glob("*.wav"))) == 2


@pytest.mark.parametrize("script", ["train.py", "decode.py", "ctc_decode.py"])
def test_a_copied_icefall_script_reads_its_flags(script):
    path = Path("egs/librispeech/ASR/zipformer", script).absolute()
    assert "usage:" in run(sys.executable, path, "--help")


def test_every_documented_name_imports(expected_2):
    for module, names in expected_2["names"].items():
        if module == "nunatak.k2ops.loss":  # Importing it needs k2.
            tree = ast.parse(Path(importlib.util.find_spec(module).origin).read_text())
            assert set(names) <= {getattr(node, "name", None) for node in tree.body}
        else:
            imported = importlib.import_module(module)
            assert [name for name in names if not hasattr(imported, name)] == []
    assert len(expected_2["names"]) == 14
