"""A work folder that a release made is up to date today.

Its stamps hold absolute paths and modification times, which no archive can keep. So these tests
take the release from git, and run it.
"""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import soundfile

from helpers import ROOT, run
from nunatak.data.cuts import read_manifest
from released.make_fixtures import COMMITS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stored")]

EVERY_FORMAT = pytest.mark.parametrize("release", COMMITS, indirect=True)
# The release too wrote these small files again on every run.
ALWAYS_WRITTEN = ("prepare.conf", "train.json", "lang.json", "_summary.txt", "_left_out.tsv")


@pytest.fixture(scope="session")
def release(request, need, build_once):
    """A checkout of the release of a format: format 1, unless the test names another."""
    commit = COMMITS[getattr(request, "param", 1)]
    command = ["git", "-C", ROOT, "archive", commit]
    archive = subprocess.run(command, capture_output=True)
    need(archive.returncode == 0, f"git does not have the released commit {commit}")

    def unpack(folder):
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")

    return build_once(f"release-{commit}", unpack)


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


@EVERY_FORMAT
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

    # Checkpoints of format 1 hold no checksum of the audio, and a change is found all the same.
    path = next(Path("LibriSpeech").glob("train*/**/*.flac"))
    samples, rate = soundfile.read(path)
    soundfile.write(path, samples[::-1], rate)
    assert "the training audio" in run_in(ROOT, "run.sh", "--stop-stage", 3)
    assert Path("new/exp.old-1").is_dir()


@EVERY_FORMAT
def test_prepare_sh_leaves_mel_spectrograms_and_tokens_alone(release):
    script, flags = "egs/ljspeech/TTS/prepare.sh", ["--corpus-dir", "LJSpeech"]
    run_in(release, script, *flags)
    before = modification_times(Path("new/data"))
    assert {".lca", ".txt"} <= {path.suffix for path in before}
    assert_up_to_date(run_in(ROOT, script, *flags), before)


def test_a_released_split_is_kept_and_its_leaks_are_left_out(release, real_data):
    script, clips = "egs/custom/ASR/prepare.sh", sorted(real_data.glob("fsdd/recordings/*_7.wav"))

    def parts():
        paths = Path("new/data/fbank").glob("custom_cuts_*")
        return {cut["id"]: path.name[12:-9] for path in paths for cut in read_manifest(path)}

    def write_table(clips):
        rows = [f"{clip.stem}-{copy},{clip},x\n" for clip in clips for copy in "ab"]
        Path("table.csv").write_text("".join(["id,path,text\n", *rows]))

    write_table(clips[::3])
    run_in(release, script, "--corpus-dir", "table.csv", "--stop-stage", 1)
    before = parts()
    held_out = {name[:-2] for name, part in before.items() if part != "train"}
    leaks = {name for name, part in before.items() if part == "train" and name[:-2] in held_out}
    write_table(clips)
    run_in(ROOT, script, "--stop-stage", 1)
    after = parts()
    assert leaks and len(after) == 2 * len(clips) - len(leaks)
    assert after.items() >= {item for item in before.items() if item[0] not in leaks}


def test_only_what_the_release_misread_is_prepared_again(release, real_inputs):
    script, audio = "egs/custom/ASR/prepare.sh", real_inputs / "audio"
    names = {"train": "joined.mp3", "dev": "opposite-phase.wav", "test": "plain.wav"}
    rows = [f"{audio / name},in being,{part}\n" for part, name in names.items()]
    Path("table.csv").write_text("".join(["path,text,split\n", *rows]))
    run_in(release, script, "--corpus-dir", "table.csv", "--stop-stage", 1)
    before = modification_times(Path("new/data"))
    output = run_in(ROOT, script, "--stop-stage", 1)
    assert f"train is prepared again, since it was misread: {audio}/joined.mp3 lasts 5.9" in output
    assert f"misread: the channels of {audio}/opposite-phase.wav cancel out" in output
    after = modification_times(Path("new/data"))
    archives = {path.parent.name: path for path in before if path.suffix == ".lca"}
    kept = [name for name, path in archives.items() if after[path] == before[path]]
    assert len(archives) == 3 and kept == ["custom_feats_test"]
