"""Recipe folders that users copied from the release, and the release's flags and Python names.

The imports are text in the archive, so that renaming a module cannot rewrite them by accident.
"""

import ast
import json
import shutil
from pathlib import Path

import pytest
import yaml

from helpers import ROOT, run
from released.measures import read_jsonl, step_figures
from released.scripts import RECIPES, help_commands, help_text, listed_flags, run_script

pytestmark = pytest.mark.usefixtures("stored")

ASR_FLAGS = ["--config", "asr.yaml", "--work-dir", "new"]
# The release had these off. No config names them, and they change a run's speed but not its model.
FAST_PATHS = dict.fromkeys(("compile", "cuda-graphs", "overlap-copies"), "auto")


def clips():
    """The part, path and text of each clip of the stored corpus."""
    for transcripts in sorted(Path("LibriSpeech").resolve().rglob("*.trans.txt")):
        part = transcripts.parts[-4].partition("-")[0]
        for line in transcripts.read_text().splitlines():
            name, text = line.split(" ", 1)
            yield part, transcripts.with_name(f"{name}.flac"), text


def prepare(recipe, *flags):
    run(Path("egs", recipe, "prepare.sh").resolve(), "--work-dir", "new", "--num-jobs", 1, *flags)


def prepared_parts():
    manifests = Path("new/data/fbank").glob("*_cuts_*.jsonl.gz")
    return sorted(path.name.partition("_cuts_")[2].partition(".")[0] for path in manifests)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_import_of_a_copy_resolves(recipe):
    statements = [
        ast.unparse(node)
        for path in Path("egs", recipe).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert any("nunatak" in statement for statement in statements)
    script = Path("egs", recipe, "imports.py")
    script.write_text("\n".join(statements))
    run_script(script)


def test_every_name_in_the_docs_resolves(expected):
    Path("imports.py").write_text("\n".join(expected["imports"]))
    run_script(Path("imports.py"))


def test_a_script_that_calls_the_searches_finds_the_same_texts(expected):
    run_script(Path("search.py"))
    assert json.loads(Path("found.json").read_text()) == expected["searches"]


@pytest.mark.parametrize("command", help_commands())
def test_help_lists_every_released_flag(command, expected, stored):
    """A script is asked both in today's recipe and in the copy of the release's."""
    for root in (ROOT, stored):
        listed = listed_flags(help_text(root, command))
        assert set(expected["flags"][command]) - set(listed) == set(), root


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_configs_of_a_copy_have_the_released_values(recipe, expected):
    configs = sorted(Path("egs", recipe).glob("conf/*.yaml"))
    assert configs
    for config in configs:
        flags = ["--config", config.stem, "--print-config"]
        printed = yaml.safe_load(run_script(Path("egs", recipe, "train.py"), *flags))
        wanted = expected["configs"][str(config)] | FAST_PATHS
        assert {key: printed.get(key, "missing") for key in wanted} == wanted, config


def test_the_custom_copy_prepares_trains_and_decodes():
    rows = [f"{audio},{text},{part}\n" for part, audio, text in clips()]
    Path("corpus.csv").write_text("audio,text,split\n" + "".join(rows))
    prepare("custom/ASR", "--corpus-dir", "corpus.csv", "--text-case", "lower", "--units", "char")
    assert prepared_parts() == ["dev", "test", "train"]
    run_script(Path("egs/custom/ASR/train.py"), *ASR_FLAGS, "--max-steps", 2)
    assert [record["step"] for record in step_figures(Path("new/exp"))] == [1, 2]
    run_script(Path("egs/custom/ASR/decode.py"), *ASR_FLAGS, "--test-sets", "test")
    [result] = read_jsonl(Path("new/exp/results.jsonl"))
    words = [word for part, _, text in clips() if part == "test" for word in text.lower().split()]
    assert (result["metric"], result["ref_length"]) == ("wer", len(words))
    assert repr(words[0]) in Path("new/exp", result["recogs"]).read_text()


def test_the_mls_copy_prepares():
    for part, audio, text in clips():
        folder, name = Path("mls/mls_polish", part), audio.stem.replace("-", "_")
        book = folder.joinpath("audio", *name.split("_")[:2])
        book.mkdir(parents=True, exist_ok=True)
        shutil.copy(audio, book / f"{name}.flac")
        with (folder / "transcripts.txt").open("a") as transcripts:
            transcripts.write(f"{name}\t{text}\n")
    prepare("mls/ASR", "--corpus-dir", "mls", "--language", "polish", "--units", "char")
    assert prepared_parts() == ["dev", "test", "train"]
    assert "w" in Path("new/data/lang_char/tokens.txt").read_text().split()  # MLS is lower case.


def test_the_ljspeech_copy_prepares_what_a_stored_run_resumes_on(expected):
    prepare("ljspeech/TTS", "--corpus-dir", "LJSpeech", "--valid-share", 0.2)
    assert prepared_parts() == ["train", "valid"]
    flags = ["--work-dir", "new", "--exp-dir", "tts/exp-tts", "--config", "tts.yaml"]
    output = run_script(Path("egs/ljspeech/TTS/train.py"), *flags)
    stored_run = expected["runs"]["tts"]
    assert f"at step {stored_run['step']}." in output and "warning" not in output, output
    losses = [record["loss"] for record in step_figures(Path("tts/exp-tts"), stored_run["step"])]
    assert losses == pytest.approx([step["loss"] for step in stored_run["next_steps"]], rel=1e-3)


def test_the_librispeech_copy_resumes_a_stored_run(expected):
    flags = ["--work-dir", "asr", "--exp-dir", "asr/exp-ctc", "--config", "asr.yaml"]
    output = run_script(Path("egs/librispeech/ASR/train.py"), *flags, "--att-rate", 0.3)
    assert "warning" not in output, output
    stored_run = expected["runs"]["ctc"]
    losses = [record["loss"] for record in step_figures(Path("asr/exp-ctc"), stored_run["step"])]
    assert losses == pytest.approx([step["loss"] for step in stored_run["next_steps"]], rel=1e-4)
