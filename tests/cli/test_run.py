"""run.sh in the checkout, and `nunatak run` from an installed package."""

import os
import pty
import re
import subprocess
import sys
import sysconfig
import termios
import venv
import zipfile
from contextlib import suppress

import pytest

from helpers import MICRO, ROOT, environment, refused, run, train_command
from nunatak.files import read_records
from support import text_task

RUN = ROOT / "run.sh"


def test_model_learns_and_reports_dev_before_test(trained):
    results = read_records(trained / "exp/results.jsonl")
    assert [result["set"] for result in results] == ["dev-clean-2", "test-clean"]
    assert results[1]["error_rate"] < 25 and results[1]["utterances"] == 20
    assert (trained / "exp" / results[1]["checkpoint"]).is_file()


def test_folder_remembers_skips_and_redoes(work):
    first = run(RUN, "--work-dir", work, "--stage", 3, "--config", MICRO, "--", "--max-steps", 2)
    again = run(RUN, "--work-dir", work, "--stage", 3, "--", "--max-steps", 2)
    assert "nothing to do" in again and "Decoded already" in again
    assert re.findall(r".*WER.*", again) == re.findall(r".*WER.*", first) != []
    assert len(read_records(work / "exp/results.jsonl")) == 2
    flags = ["--stage", 3, "--stop-stage", 3, "--", "--max-steps", 2, "--lr", 0.1]
    assert "exp.old-1" in run(RUN, "--work-dir", work, *flags)
    assert (work / "exp.old-1/results.jsonl").exists() and (work / "exp/checkpoint-2.pt").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--recipe", "timit"], "librispeech"),
        (["--stage", 4, "--stop-stage", 3], "comes after"),
        (["--stage", 3, "--max-steps", 2], "after `--`"),
        (["--stage", 3, "--demo", "true"], "not prepared with --demo true"),
        (["--config", "huge"], "tiny"),
        (["--", "--max-step", 2], "Did you mean --max-steps?"),
    ],
)
def test_bad_call_is_refused_before_any_stage(work, flags, message):
    output = refused(RUN, "--work-dir", work, *flags)
    assert message in output and "== Stage" not in output


@pytest.mark.slow
def test_progress_bar_on_a_terminal(work):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    command = [str(word) for word in train_command(work, "--max-steps", 6)]
    process = subprocess.Popen(command, stderr=theirs, env=environment())
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # how Linux reports that the terminal's other end has closed
        while block := os.read(ours, 4096):
            shown += block
    assert process.wait() == 0
    assert re.search(r"6/6 \[\d+:\d+<\d+:\d+.*loss [\d.]+, \d+ audio s/s", shown.decode())


def install(folder, source):
    """Into a new environment, which borrows this one's dependencies but not its nunatak."""
    venv.create(folder)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [folder / "bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    run(*pip, "--no-index", "--ignore-installed", source, env={"PYTHONPATH": ""})
    return site


@pytest.mark.slow
def test_wheel_runs_a_users_recipe_outside_the_checkout(tmp_path, corpus):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert all(name.startswith("nunatak") for name in names)
    assert not [name for name in names if re.search(r"/(ASR|TTS)/(data|exp|demo|download)", name)]
    site = install(tmp_path / "env", wheel)
    (tmp_path / "here").mkdir()
    options = {"cwd": tmp_path / "here", "env": {"PYTHONPATH": "", "PATH": "/usr/bin:/bin"}}
    recipe = tmp_path / "my recipe"
    (site / "nunatak/_tree/egs/librispeech/ASR").rename(recipe)
    flags = ["--recipe", recipe, "--corpus-dir", corpus, "--config", MICRO]
    assert "test-clean: WER" in run(tmp_path / "env/bin/nunatak", "run", *flags, **options)
    output = run(tmp_path / "env/bin/nunatak", "decode", "--test-sets", "test-clean", **options)
    assert "test-clean: WER" in output and (tmp_path / "here/exp/report.html").is_file()


@pytest.mark.slow
def test_install_from_a_git_url(tmp_path, need, corpus):
    need((ROOT / ".git").exists(), "this copy is not a git checkout")
    install(tmp_path / "env", f"git+{ROOT.as_uri()}")
    flags = ["--corpus-dir", corpus, "--stop-stage", 1]
    run(tmp_path / "env/bin/nunatak", "run", *flags, cwd=tmp_path, env={"PYTHONPATH": ""})
    assert (tmp_path / "data/fbank/librispeech_cuts_test-clean.jsonl.gz").is_file()


def test_a_recipe_with_its_own_task_and_no_prepare_sh_runs(tmp_path, monkeypatch):
    recipe = text_task.write_recipe(tmp_path / "LM", monkeypatch)
    output = run(RUN, "--recipe", recipe, "--", *text_task.SMALL)
    assert re.findall(r"== Stage (\d)", output) == ["3"] and (recipe / "exp/report.html").is_file()
    assert "nothing to do" in run(RUN, "--work-dir", recipe)
    assert "has no prepare.sh" in refused(RUN, "--recipe", recipe, "--corpus-dir", tmp_path)
