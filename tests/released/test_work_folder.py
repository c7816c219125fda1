"""A work folder that the release made is up to date today.

Its stamps hold absolute paths and modification times, which no archive can keep. So these tests
take the release from git, and run it.
"""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from helpers import ROOT, run

pytestmark = pytest.mark.usefixtures("stored")

RELEASE = "4c813e8"
# The release too wrote these small files again on every run.
ALWAYS_WRITTEN = ("prepare.conf", "lang.json", "_summary.txt", "_left_out.tsv")


@pytest.fixture(scope="session")
def release(need, build_once):
    command = ["git", "-C", ROOT, "archive", RELEASE]
    archive = subprocess.run(command, capture_output=True)
    need(archive.returncode == 0, f"git does not have the released commit {RELEASE}")

    def unpack(folder):
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")

    return build_once("release", unpack)


def run_in(checkout, script, *flags):
    """Run a checkout's shell script on that checkout's own library."""
    variables = {
        "PYTHONPATH": checkout / "shared",
        "NUNATAK_ROOT": checkout,
        "NUNATAK_PYTHON": sys.executable,
    }
    return run(checkout / script, "--work-dir", "new", *flags, env=variables)


def modification_times(folder):
    """Hidden files are stamps and caches, and are left out."""
    return {
        path: path.stat().st_mtime_ns
        for path in folder.rglob("*")
        if path.is_file() and "/." not in str(path) and not path.name.endswith(ALWAYS_WRITTEN)
    }


def assert_up_to_date(output, before):
    assert output.count("up to date") >= 2, output  # The manifests, and the features.
    assert "warning" not in output, output
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_run_sh_neither_prepares_nor_trains_again(release):
    flags = ["--corpus-dir", "LibriSpeech", "--vocab-size", 30, "--config", "asr.yaml"]
    run_in(release, "run.sh", *flags, "--stop-stage", 3)
    before = modification_times(Path("new/data"))
    before |= {path: path.stat().st_mtime_ns for path in Path("new/exp").glob("*.pt")}
    assert {".lca", ".arpa", ".fst", ".model", ".pt"} <= {path.suffix for path in before}
    output = run_in(ROOT, "run.sh", "--stop-stage", 3)  # The folder remembers the other flags.
    assert_up_to_date(output, before)
    assert "nothing to do" in output
    assert [path.name for path in Path("new").glob("exp*")] == ["exp"]


def test_prepare_sh_leaves_mel_spectrograms_and_tokens_alone(release):
    script, flags = "egs/ljspeech/TTS/prepare.sh", ["--corpus-dir", "LJSpeech"]
    run_in(release, script, *flags)
    before = modification_times(Path("new/data"))
    assert {".lca", ".txt"} <= {path.suffix for path in before}
    assert_up_to_date(run_in(ROOT, script, *flags), before)
