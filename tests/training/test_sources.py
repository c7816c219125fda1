"""What training refuses or leaves out of its sources, whoever prepared them."""

import shutil
import subprocess

import pytest

from helpers import cuts_by_epoch, refused, train_command, train_here
from nunatak.data.cuts import read_manifest
from nunatak.prepare.records import write_manifest

ONE_EPOCH = ["--num-epochs", 1, "--num-workers", 0]


def manifest(work, part):
    return next(work.glob(f"data/fbank/*_cuts_{part}*.gz"))


def cuts(work, part):
    return list(read_manifest(manifest(work, part)))


def disguised(cut, name):
    """Only its features show what this cut is."""
    source = {"type": "file", "channels": [0], "source": f"/gone/{name}.flac"}
    return cut | {"id": name, "recording": cut["recording"] | {"sources": [source]}}


def test_a_folder_that_stage_1_did_not_check_trains_on_no_held_out_audio(work):
    train, leak = cuts(work, "train"), disguised(cuts(work, "test")[0], "leak")
    faster = disguised(train[0], "leak_sp1.1")
    faster["recording"]["transforms"] = [{"name": "Speed", "kwargs": {"factor": 1.1}}]
    write_manifest(manifest(work, "train"), [faster, *train, leak])
    noise = [disguised(cuts(work, "dev")[0], "hum"), disguised(train[1], "buzz")]
    write_manifest(work / "data/fbank/musan_cuts.jsonl.gz", noise)
    for folder in list(work.rglob(".index")):
        shutil.rmtree(folder)
    assert train_here(work, *ONE_EPOCH) == 0
    assert set(cuts_by_epoch(work / "exp")[1]) == {cut["id"] for cut in train}
    rows = [line.split("\t") for line in (work / "exp/left-out.tsv").read_text().splitlines()]
    assert {row[0] for row in rows} == {"leak", "leak_sp1.1", "hum"}
    assert ["leak", "", "held out", cuts(work, "test")[0]["id"]] in rows

    write_manifest(manifest(work, "train"), [leak])
    assert "all of this training audio is in dev or test" in train_here(work, *ONE_EPOCH)


def test_no_corpus_of_a_mix_trains_on_what_another_holds_out(work, tmp_path):
    other = shutil.copytree(work, tmp_path / "other")
    train, test = cuts(work, "train"), cuts(work, "test")
    theirs = [disguised(cut, f"other-{n}") for n, cut in enumerate([*test, *train[:20]])]
    write_manifest(manifest(other, "train"), theirs)
    write_manifest(manifest(other, "dev"), [disguised(train[-1], "their-dev")])
    (work / "exp").mkdir()
    (work / "exp/mix.jsonl").write_text("my notes")
    assert "mix.jsonl would be replaced" in train_here(work, *ONE_EPOCH, "--mix", f"{other}:0.3")
    assert train_here(work, "--max-steps", 1, "--num-workers", 0) == 0
    assert (work / "exp/mix.jsonl").read_text() == "my notes"

    flags = ["--exp-dir", tmp_path / "exp", "--mix", f"{other}:0.3"]
    assert train_here(work, *ONE_EPOCH, *flags) == 0
    seconds = {cut["id"]: cut["duration"] for cut in [*train[:-1], *theirs[len(test) :]]}
    ids = cuts_by_epoch(tmp_path / "exp")[1]
    assert {cut["id"] for cut in train[:-1]} <= set(ids) <= seconds.keys()
    mixed = sum(seconds[name] for name in ids if name.startswith("other"))
    assert mixed / sum(map(seconds.get, ids)) == pytest.approx(0.3, abs=0.02)


def test_training_stops_before_it_leaves_out_much_of_the_audio(work):
    frames = sorted(cut["features"]["num_frames"] for cut in cuts(work, "train"))
    message = train_here(work, "--max-duration", frames[-4] / 100)
    assert f"leave out {sum(n > frames[-4] for n in frames)} of 41 cuts" in message
    assert "--max-left-out-share" in message
    assert not list(work.glob("exp/*.pt"))


def test_whisper_features_do_not_pass_for_kaldis(work, tmp_path):
    train = cuts(work, "train")
    for cut in train:
        cut["features"] |= {"type": "whisper-fbank", "storage_path": "not/read.lca"}
    write_manifest(manifest(work, "train"), train)
    assert train_here(work, "--max-steps", 1, "--num-workers", 0) == 0
    write_manifest(manifest(work, "train"), [disguised(cut, cut["id"]) for cut in train])
    assert "holds whisper-fbank features" in train_here(work, "--exp-dir", tmp_path / "exp")


@pytest.mark.slow
@pytest.mark.parametrize("free", ["0", "200k"])
def test_a_full_dev_shm_is_an_error(free, work, need):
    need(subprocess.run(["unshare", "-m", "true"]).returncode == 0, "mount namespaces need root")
    # With no room the workers' queues fail, and with a little their batches do.
    script = f"""mount -t tmpfs -o size=1m tmpfs /dev/shm && fallocate -l 1m /dev/shm/filler &&
        truncate -s -{free} /dev/shm/filler && exec "$@" """
    command = train_command(work, "--num-workers", 1)
    assert "/dev/shm is full" in refused("unshare", "-m", "sh", "-c", script, "-", *command)
