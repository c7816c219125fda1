"""The files that users have reported, through all of stage 1, and what a rerun says of changes."""

import shutil
import subprocess

import numpy as np
import pytest
import soundfile

from helpers import ROOT
from nunatak.audio.decoder import AudioDecoder
from nunatak.data.cuts import audio_fingerprints, cut_text, load_features, read_manifest
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.prepare.features import extract_corpus
from nunatak.prepare.manifests import StageOneOptions, prepare_manifests
from nunatak.recipe.find import load_datamodule
from nunatak.text.words import split_words

Custom = load_datamodule(ROOT / "egs/custom/ASR")
SAID = "IN BEING COMPARATIVELY MODERN"


def stage_1(corpus, folder):
    """Return the cuts of each part."""
    module, work = Custom(), WorkDir(folder)
    module.prepare_options = Custom.PrepareOptions(dev_share=0, test_share=0)
    prepare_manifests(module, corpus, (), work.manifests, StageOneOptions())
    extract_corpus(module, work, StageOneOptions())
    cuts = Manifests(work.fbank, "custom")
    return {part: list(read_manifest(cuts.path(part))) for part in cuts.parts()}


def table(folder, header, rows):
    (folder / "table.csv").write_text("\n".join([header, *rows]), "utf-8")
    return folder / "table.csv"


def noise(path, seconds=1, seed=0):
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, seconds * 16000), 16000)
    return path


def test_every_recording_beside_a_transcript_is_read_whole(real_inputs, tmp_path):
    corpus = shutil.copytree(real_inputs / "audio", tmp_path / "corpus")
    data = (corpus / "plain.wav").read_bytes()
    size_at = data.index(b"data") + 4
    (corpus / "length-0.wav").write_bytes(data[:size_at] + bytes(4) + data[size_at + 4 :])
    for path in list(corpus.iterdir()):
        path.with_suffix(".txt").write_text(SAID)
    cuts = stage_1(corpus, tmp_path)["train"]
    features = {cut["id"]: load_features(cut, tmp_path / "data/fbank") for cut in cuts}
    seconds = dict.fromkeys(["plain", "length-0", "film", "webm-named", "opposite-phase"], 1.9)
    seconds |= {"no-length-header": 8.1, "joined": 5.8, "starts-at-5s": 6.9}
    assert {name: len(f) / 100 for name, f in features.items()} == pytest.approx(seconds, abs=0.09)
    for name in ("length-0", "opposite-phase"):
        assert np.abs(features[name] - features["plain"]).mean() < 0.02
    assert np.ptp(features["starts-at-5s"][:490]) < 0.1 < np.ptp(features["starts-at-5s"][510])


def test_the_reported_tables(real_inputs, tmp_path):
    parts = stage_1(real_inputs / "common-voice-1", tmp_path / "cv")
    assert sorted(parts) == ["dev", "test", "train"]
    assert all(cut["id"].startswith(f"cv-valid-{part}") for part, [cut] in parts.items())
    cuts = stage_1(real_inputs / "empty-reference", tmp_path / "empty")["test"]
    assert [cut_text(cut) for cut in cuts] == [SAID, ""]
    cuts = stage_1(real_inputs / "times-in-samples.csv", tmp_path / "samples")["train"]
    assert [(cut["start"], cut["duration"]) for cut in cuts] == [(0, 0.5), (0.5, 1.25)]
    cuts = stage_1(real_inputs / "mandarin-one-space.csv", tmp_path / "mandarin")["train"]
    words = {word for cut in cuts for word in split_words(cut_text(cut))}
    assert {word for word in words if len(word) > 1} == {"GOOD", "NIGHT", "IPHONE"}


@pytest.mark.parametrize("kind", ["m4a", "mp3", "mka"])
def test_a_long_recording_is_decoded_once_for_all_segments(tmp_path, need, monkeypatch, kind):
    need(shutil.which("ffmpeg"), "ffmpeg is not installed")
    source, path = noise(tmp_path / "long.wav", 60), tmp_path / f"long.{kind}"
    subprocess.run(["ffmpeg", "-v", "error", "-i", source, path], check=True)
    decoded, frames = [], AudioDecoder._frames

    def counted(decoder):
        for frame in frames(decoder):
            decoded.append(frame.samples / frame.sample_rate)
            yield frame

    monkeypatch.setattr(AudioDecoder, "_frames", counted)
    # The ids, by which the manifests are sorted, are not in the order of time.
    starts = np.random.default_rng(0).permutation(range(0, 60, 3))
    rows = [f"u{number},{path},a,{start},{start + 3}" for number, start in enumerate(starts)]
    assert len(stage_1(table(tmp_path, "id,path,text,start,end", rows), tmp_path)["train"]) == 20
    passes = 2 if kind == "mka" else 1  # Matroska's times are rounded, so measuring takes a pass.
    assert 60 <= sum(decoded) < 60 * passes + 5


def test_only_the_content_of_the_audio_counts_as_a_change(tmp_path):
    def fingerprints(corpus):
        stage_1(table(corpus, "path,text", ["a.wav,one", "b.wav,two"]), tmp_path)
        return audio_fingerprints([tmp_path / "data/fbank/custom_cuts_train.jsonl.gz"])

    (corpus := tmp_path / "corpus").mkdir()
    noise(corpus / "a.wav", seed=1)
    noise(corpus / "b.wav", seed=2)
    first = fingerprints(corpus)
    copy = shutil.copytree(corpus, tmp_path / "copy", copy_function=shutil.copy)
    assert fingerprints(copy) == first
    noise(copy / "b.wav", seed=3)
    assert fingerprints(copy) != first


def test_a_rerun_says_why_a_part_is_prepared_again(tmp_path, caplog):
    def warnings():
        caplog.clear()
        stage_1(tmp_path / "table.csv", tmp_path)
        return "".join(r.getMessage() for r in caplog.records if r.levelname == "WARNING")

    noise(tmp_path / "a.wav")
    noise(tmp_path / "b.wav")
    table(tmp_path, "path,text", ["a.wav,one"])
    assert warnings() == warnings() == ""
    table(tmp_path, "path,text", ["a.wav,one", "b.wav,two"])
    assert warnings() == "train is prepared again, since b was not in it."
    table(tmp_path, "path,text", ["a.wav,won"])
    assert "the transcript of a reads 'WON', not 'ONE'" in warnings()
    noise(tmp_path / "a.wav", seconds=2)
    assert "a.wav lasts 2.0 s" in warnings()
    noise(tmp_path / "a.wav", seconds=2, seed=1)
    assert "its files or their dates have changed" in warnings()
    (tmp_path / "data/manifests/custom_recordings_train.jsonl.gz").write_bytes(
        (tmp_path / "data/manifests/custom_recordings_train.jsonl.gz").read_bytes()[:20]
    )
    assert "missing or damaged" in warnings()
    assert warnings() == ""
