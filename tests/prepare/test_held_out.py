"""Held-out audio never reaches the training manifests, and a drawn split stays as it was drawn."""

import os
import random
import shutil

import lhotse
import numpy as np
import pytest
import soundfile

from helpers import ROOT, librispeech
from nunatak.data.cuts import read_manifest
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.prepare.features import extract_corpus
from nunatak.prepare.manifests import StageOneOptions, prepare_manifests
from nunatak.recipe.find import load_datamodule

Custom = load_datamodule(ROOT / "egs/custom/ASR")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def prepare(corpus, folder, module=None, *, features=True, **flags):
    """Return the part of each id."""
    if module is None:
        module = Custom()
        module.prepare_options = Custom.PrepareOptions(**flags)
    work = WorkDir(folder)
    prepare_manifests(module, corpus, (), work.manifests, StageOneOptions())
    if features:
        extract_corpus(module, work, StageOneOptions())
    where = work.fbank if features else work.manifests
    parts = Manifests(where, module.corpus, "cuts" if features else "supervisions")
    return {r["id"]: part for part in parts.parts() for r in read_manifest(parts.path(part))}


def table(folder, header, rows):
    (folder / "t.csv").write_text("\n".join([header, *rows]))
    return folder / "t.csv"


def noise(path, seed, seconds=0.2):
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, int(seconds * 8000)), 8000)
    return path


@pytest.fixture
def talk(real_data, tmp_path):
    """Two recordings of real speech, each of 9.6 s."""
    for name, number in (("a", 1), ("b", 3)):
        shutil.copy(
            real_data / f"LJSpeech-1.1/wavs/LJ001-000{number}.wav", tmp_path / f"{name}.wav"
        )
    return soundfile.read(tmp_path / "a.wav", dtype="int16")


def test_every_disguise_of_test_audio_is_left_out_and_listed(talk, tmp_path):
    samples, rate = talk
    shutil.copy(tmp_path / "a.wav", tmp_path / "copy.wav")
    os.symlink("a.wav", tmp_path / "link.wav")
    os.link(tmp_path / "a.wav", tmp_path / "hard.wav")
    soundfile.write(tmp_path / "lossless.flac", samples, rate)
    soundfile.write(tmp_path / "lossy.mp3", samples, rate)
    soundfile.write(tmp_path / "excerpt.wav", samples[rate // 3 : 2 * rate], rate)
    other = soundfile.read(tmp_path / "b.wav", dtype="int16")[0][: len(samples)]
    soundfile.write(tmp_path / "stereo.wav", np.stack([samples, samples], axis=1), rate)
    soundfile.write(tmp_path / "joined.wav", np.concatenate([other[:rate], samples]), rate)
    leaks = {
        "same": "a.wav,0,2",
        "shifted": "a.wav,0.1,2",
        "copy": "copy.wav,1.003,3",
        "link": "link.wav,1.9,3",
        "hard": "hard.wav,1.9,3",
        "lossless": "lossless.flac,0,2",
        "lossy": "lossy.mp3,0,2",
        "excerpt": "excerpt.wav,,",
        "stereo": "stereo.wav,0,2",
        "joined": "joined.wav,0,4",
    }
    clean = {"next": "a.wav,1.99,4", "later": "copy.wav,2,4", "other": "b.wav,0,2"}
    rows = [f"{name},{span},x,train" for name, span in (leaks | clean).items()]
    corpus = table(tmp_path, "id,path,start,end,text,split", [*rows, "held,a.wav,0,2,x,test"])
    for _ in range(2):  # The second run has nothing to compute.
        assert prepare(corpus, tmp_path, dev_share=0) == {"held": "test"} | dict.fromkeys(
            clean, "train"
        )
        listing = (tmp_path / "data/manifests/custom_left_out.tsv").read_text()
        assert all(f"train\t{name}\t{name} and held\t" in listing for name in leaks)
    corpus = table(tmp_path, "id,path,start,end,text,split", [*rows, "held,b.wav,5,7,x,test"])
    assert prepare(corpus, tmp_path, dev_share=0).keys() == {"held", *leaks, *clean}


@pytest.mark.parametrize("fields", [{"recording": "flac"}, {"features": "lilcom"}])
def test_shar_cuts_are_known_by_their_content(fields, talk, tmp_path):
    whole = lhotse.Recording.from_file(tmp_path / "a.wav").resample(16000).to_cut()
    starts = {"test": [0], "train": [0, 1.01, 2, 6]}
    for part in starts:
        cuts = [whole.truncate(offset=n, duration=2).with_id(f"{part}{n}") for n in starts[part]]
        for cut in cuts:
            cut.supervisions = [lhotse.SupervisionSegment(cut.id, "a", 0, 2, text="x")]
        cuts = lhotse.CutSet(cuts).compute_and_store_features(lhotse.Fbank(), tmp_path / part)
        (tmp_path / "shar" / part).mkdir(parents=True)
        cuts.to_shar(tmp_path / "shar" / part, fields, warn_unused_fields=False)
    assert [*prepare(tmp_path / "shar", tmp_path / "w", dev_share=0)] == [
        "test0",
        "train2",
        "train6",
    ]


def test_a_recipe_with_its_own_layout_is_checked_too(corpus, tmp_path):
    copy = tmp_path / "LibriSpeech"
    for chapter in ("train-clean-5/1", "dev-clean-2/7"):
        shutil.copytree(corpus / chapter, copy / chapter)
    held, trained = (next(copy.glob(f"{part}*/*/*/*.flac")) for part in ("dev", "train"))
    shutil.copy(held, trained)
    parts = prepare(copy, tmp_path, librispeech()())
    assert parts.keys() == {path.stem for path in copy.rglob("*.flac")} - {trained.stem}


def test_the_default_librispeech_download_has_a_test_part():
    names = [archive.url.rpartition("/")[2] for archive in librispeech()().archives(())]
    assert names == ["train-clean-5.tar.gz", "dev-clean-2.tar.gz", "test-clean.tar.gz"]


@pytest.mark.parametrize("has_speakers", [False, True])
def test_our_split_keeps_copies_and_overlaps_together(has_speakers, tmp_path):
    rows = []
    for n in range(30):
        samples, rate = soundfile.read(noise(tmp_path / f"{n}.wav", n), dtype="int16")
        soundfile.write(tmp_path / f"copy{n}.flac", samples, rate)
        spans = [f"{n}.wav,0,0.2", f"{n}.wav,0,0.2", f"copy{n}.flac,,", f"{n}.wav,0.1,0.2"]
        speakers = [f"{n}{k}" if has_speakers else "" for k in range(4)]
        rows += [f"{n}-{k},{spans[k]},x,{speakers[k]}" for k in range(4)]
    corpus = table(tmp_path, "id,path,start,end,text,speaker", rows)
    parts = prepare(corpus, tmp_path, features=False)
    assert all(part == parts[f"{name[:-2]}-0"] for name, part in parts.items())
    assert [[*parts.values()].count(part) for part in ("train", "dev", "test")] == [96, 12, 12]


def test_windows_of_one_recording_are_split_and_their_neighbours_left_out(tmp_path):
    noise(tmp_path / "long.wav", 0, seconds=21)
    rows = [f"{n},long.wav,{n},{n + 2},x" for n in range(20)]
    parts = prepare(table(tmp_path, "id,path,start,end,text", rows), tmp_path)
    held = {int(name) for name, part in parts.items() if part != "train"}
    trained = {int(name) for name in parts} - held
    assert len(held) == 4 and trained == {n for n in range(20) if not held & {n - 1, n, n + 1}}


@pytest.mark.parametrize("speakers", [0, 3, 12])
@pytest.mark.parametrize("moves", [False, True])
def test_a_corpus_that_grows_keeps_its_split(speakers, moves, tmp_path):
    choose, rows, before = random.Random(speakers), [], {}
    for step in range(1, 5):
        for n in range(len(rows), 25 * step):
            speaker = choose.randrange(speakers * step) if speakers else ""
            rows.append((noise(tmp_path / f"{n}.wav", n), f"s{speaker}"))
        choose.shuffle(rows)
        # The ids are row numbers, and the texts get corrected, so only the audio stays the same.
        lines = [f"{n},{path},take {step},{speaker}" for n, (path, speaker) in enumerate(rows)]
        work = tmp_path / f"work{step * moves}"
        found = prepare(table(tmp_path, "id,path,text,speaker", lines), work, features=False)
        parts = {row: found[str(n)] for n, row in enumerate(rows)}
        assert parts.items() >= before.items()
        if speakers:
            assert len({(row[1], part) for row, part in parts.items()}) == len({r[1] for r in rows})
        before = parts
    assert speakers or [*parts.values()].count("test") == 10


def test_what_has_trained_never_fills_a_test_part_that_has_gone(tmp_path):
    rows = {str(n): f"{noise(tmp_path / f'{n}.wav', n)},x" for n in range(10)}
    parts = prepare(table(tmp_path, "path,text", rows.values()), tmp_path, features=False)
    corpus = table(tmp_path, "path,text", [rows[n] for n in rows if parts[n] != "test"])
    with pytest.raises(UserError, match=r"nothing for test.*--split-seed"):
        prepare(corpus, tmp_path, features=False)
    assert "test" in prepare(corpus, tmp_path, features=False, split_seed=1).values()


def test_a_voice_that_grows_keeps_its_validation_clips(tmp_path):
    module, before = load_datamodule(ROOT / "egs/ljspeech/TTS")(), {}
    (tmp_path / "wavs").mkdir()
    for size in (10, 20, 40, 80):
        for n in range(len(before), size):
            noise(tmp_path / f"wavs/{n}.wav", n // 2)
        (tmp_path / "metadata.csv").write_text("".join(f"{n}|a b\n" for n in range(size)))
        parts = prepare(tmp_path, tmp_path / "work", module, features=False)
        assert parts.items() >= before.items() and "valid" in parts.values()
        assert all(parts[str(n)] == parts[str(n ^ 1)] for n in range(size))
        before = parts


def test_one_long_recording_may_not_take_most_of_the_audio_with_it(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(301_000), 1000)
    rows = [f"{n},{noise(tmp_path / 'a.wav', 0)},x" for n in range(60)]
    corpus = table(tmp_path, "id,path,text", [*rows, "long,long.wav,x"])
    with pytest.raises(UserError, match=r"t\.csv:62: it lasts 301 s.*96.2% of the audio"):
        prepare(corpus, tmp_path, features=False, dev_share=0, test_share=0)
