"""Training on several corpora, and on Shar folders where they lie."""

import shutil
import signal
from collections import Counter

import lhotse
import numpy as np
import pytest

from forked import Ranks
from helpers import ROOT, cuts_by_epoch, decode_here, refused, run, same_weights, train_here
from nunatak.data.cuts import load_features, load_samples, read_manifest
from nunatak.errors import UserError
from nunatak.files import read_records
from support import faults

CUSTOM = ROOT / "egs/custom/ASR"
FLAGS = ["--num-epochs", 2, "--save-every-n", 2, "--num-workers", 1]


def prepare(corpus, work, *flags):
    return run(CUSTOM / "prepare.sh", "--corpus-dir", corpus, "--work-dir", work, *flags)


def cuts_of(work, part=""):
    return [c for p in sorted(work.glob(f"data/fbank/*_cuts_{part}*.gz")) for c in read_manifest(p)]


@pytest.fixture(scope="session")
def shar(build_once, prepared):
    """The prepared corpus as lhotse exports it: with audio, and with features alone."""

    def build(folder):
        for part in ("train", "dev"):
            cuts = lhotse.load_manifest(next(prepared.glob(f"data/fbank/*_cuts_{part}*.gz")))
            cuts = cuts.modify_ids(lambda name: f"shar#1#{name}")
            for name, fields in (
                ("audio", {"recording": "flac"}),
                ("features", {"features": "lilcom"}),
            ):
                (folder / name / part).mkdir(parents=True)
                cuts.to_shar(folder / name / part, fields, shard_size=16, warn_unused_fields=False)
        for name in ("audio", "features"):
            prepare(folder / name, folder / f"{name}: work, 1", "--vocab-size", 80, "--lm", "none")

    return build_once("shar", build)


def test_shar_members_are_read_in_place_as_they_were_written(shar, prepared):
    originals = cuts_of(prepared, "train")
    for name in ("audio", "features"):
        work = shar / f"{name}: work, 1"
        assert not list(work.rglob("*.lca")) and len(cuts_of(work, "dev")) == 7
        for cut, original in zip(cuts_of(work, "train"), originals, strict=True):
            folders = work / "data/fbank", prepared / "data/fbank"
            assert cut["id"] == f"shar#1#{original['id']}"
            if name == "audio":
                found, wanted = map(load_samples, (cut, original), folders, (16000, 16000))
            else:
                found, wanted = map(load_features, (cut, original), folders)
            assert np.allclose(found, wanted, atol=1e-4 if name == "audio" else 0.04)


@pytest.mark.slow
def test_damaged_or_unfitting_shars_get_a_message(shar, tmp_path):
    start = [CUSTOM / "prepare.sh", "--work-dir", tmp_path / "w", "--stop-stage", 1, "--corpus-dir"]
    assert "has no audio" in refused(*start, shar / "features", "--sample-rate", 8000)
    copy = shutil.copytree(shar / "audio", tmp_path / "shar")
    run(*start, copy)
    first, second = sorted(copy.glob("train/*.tar"))[:2]
    shutil.copy(second, first)
    with pytest.raises(UserError, match=r"recording\.000000\.tar: cannot read .* stage 1 again"):
        for cut in cuts_of(tmp_path / "w", "train"):
            load_samples(cut, tmp_path / "w/data/fbank", 16000)
    assert "the cut is not in" in refused(*start, copy)
    first.write_bytes(first.read_bytes()[:30_000])
    assert "not a whole, uncompressed tar file" in refused(*start, copy)


def interrupted(work, *flags, **options):
    """Train on two ranks without a break, and again with a kill. Return the second's output."""
    Ranks(work, *flags, "--exp-dir", work / "unbroken", **options).succeed()
    dying = {rank: faults.signal_at_step(3, signal.SIGKILL) for rank in range(2)}
    assert set(Ranks(work, *flags, faults=dying, **options).wait()) == {-9}
    output = Ranks(work, *flags, **options).succeed()
    assert "Resuming from" in output and same_weights(work / "exp", work / "unbroken")
    assert cuts_by_epoch(work / "exp") == cuts_by_epoch(work / "unbroken")
    return output


@pytest.mark.slow
def test_a_shar_folder_resumes_bit_for_bit_on_two_ranks(shar, tmp_path):
    work = shutil.copytree(shar / "audio: work, 1", tmp_path / "work")
    interrupted(work, *FLAGS, recipe=CUSTOM)
    wanted = sorted(cut["id"] for cut in cuts_of(work, "train"))
    assert [sorted(ids) for ids in cuts_by_epoch(work / "exp").values()] == [wanted] * 2


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.25, 0.7])
def test_a_mix_keeps_its_shares_and_resumes_bit_for_bit_on_two_ranks(work, shar, share):
    other = shar / "features: work, 1"
    output = interrupted(work, *FLAGS, "--mix", f"{other}:{share}")
    seconds = {cut["id"]: cut["duration"] for folder in (work, other) for cut in cuts_of(folder)}
    epochs = cuts_by_epoch(work / "exp")
    for ids in epochs.values():
        mixed = Counter(name for name in ids if name.startswith("shar"))
        total = sum(seconds[name] for name in ids)
        assert sum(seconds[name] for name in mixed.elements()) / total == pytest.approx(
            share, abs=0.01
        )
        assert len(ids) - mixed.total() == 41 and max(mixed.values()) == (3 if share > 0.5 else 1)
    assert Counter(epochs[1]) != Counter(epochs[2]) and "of an epoch's audio" in output

    last = read_records(work / "exp/metrics.jsonl")[-1]
    assert last["valid_utterances"] == last["valid_utterances/features:_work,_1"] == 7
    assert decode_here(work, "--num-workers", 0) == 0
    sets = [result["set"] for result in read_records(work / "exp/results.jsonl")]
    assert sets == ["dev-clean-2", "test-clean", "features:_work,_1-dev"]
    assert "other data" in train_here(work, "--mix", f"{other}:0.5")


@pytest.mark.slow
def test_mixes_that_cannot_work_get_a_message(work, shar, tmp_path):
    other = tmp_path / "other"
    prepare(shar / "audio", other, "--text-case", "lower", "--stop-stage", 1)
    for flags, message in [
        ([f"{other}:0.6", f"{shar}:40%"], "add up to 1"),
        ([other], "Give WORK_DIR:SHARE"),
        ([f"{other}:0"], "a share above 0"),
        ([f"{other}:0.1", f"{other}/:0.1"], "twice"),
        ([f"{shar}:0.5"], "no prepared work folder"),
        ([f"{work}:0.5"], "this run's own corpus"),
        ([f"{other}:0.5"], "has characters that this run's tokens lack"),
        ([f"{other}:0.9999", "--tokenizer", "char"], "the limit is 1000"),
    ]:
        assert message in train_here(work, "--mix", *flags)
    assert train_here(work, "--mix", f"{other}:0.5", "--tokenizer", "char", "--max-steps", 1) == 0

    prepare(
        work / "data/manifests",
        other,
        "--sample-rate",
        8000,
        "--text-case",
        "upper",
        "--stop-stage",
        1,
    )
    flags = ["--mix", f"{other}:0.5", "--max-steps", 1, "--exp-dir", tmp_path / "exp"]
    assert "at 8000 Hz" in train_here(work, *flags)
    assert train_here(work, *flags, "--on-the-fly-feats", "true") == 0
