"""The output of `nunatak transcribe` as training data."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from helpers import NUNATAK, ROOT, cuts_by_epoch, run, train_here
from nunatak.audio.io import read_audio
from nunatak.data.corpus import MODEL_LABELLED
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.errors import UserError
from nunatak.inference.transcribe.transcript import Transcript, Word
from nunatak.prepare.faults import SILENT
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.read import read_user_corpus


def line(path, *words, text=None, duration=60):
    text = text or " ".join(word[0] for word in words)
    return Transcript(path, text, duration, tuple(Word(*word) for word in words)).to_jsonl()


def read(path, **options):
    return read_user_corpus(path, CorpusOptions(**options), str)


def test_transcripts_are_cut_filtered_and_never_held_out(tmp_path):
    for name in "abcd":
        (tmp_path / f"{name}.wav").touch()
    sure = [("ONE", 0.1, 0.5, 0.99), ("TWO", 0.6, 1, 0.9), ("天", 30, 30.2, 1), ("气", 30.3, 31, 1)]
    heard = line("a.wav", *sure, ("MAYBE", 40, 41, 0.4), ("X⁇", 50, 51, 1)) + line("b.wav")
    (tmp_path / "dev.jsonl").write_text(heard)
    for corpus in (tmp_path / "dev.jsonl", tmp_path):
        found = read(corpus, dev_share=0, test_share=1)
        assert [(u.part, u.text, u.start, u.end) for u in found] == [
            (MODEL_LABELLED, "ONE TWO", 0, 1.4),
            (MODEL_LABELLED, "天气", 29.6, 31.4),
        ]
    assert len(read(tmp_path, min_confidence=0.3)) == 3

    corrected = line("c.wav", ("WON", 0, 1, 0.2), text="ONE")
    (tmp_path / "dev.jsonl").write_text(heard + corrected)
    (tmp_path / "all.csv").write_text(
        "path,text,start,end,split\na.wav,X,29,33,dev\nd.wav,Y,0,1,train"
    )
    assert {(u.part, u.text, u.fault) for u in read(tmp_path)} == {
        (MODEL_LABELLED, "ONE TWO", ""),
        (MODEL_LABELLED, "天气", ""),
        ("train", "ONE", ""),
        ("dev", "X", ""),
        ("train", "Y", ""),
    }


def test_each_channel_of_a_call_is_an_utterance_of_its_own(tmp_path):
    (tmp_path / "a.wav").touch()
    record = json.loads(line("a.wav", ("ONE", 0, 1, 1)))
    lines = (json.dumps(record | {"channel": channel}) for channel in (0, 1))
    (tmp_path / "heard.jsonl").write_text("\n".join(lines))
    rows = (f"{n},a.wav,0,1,one,1.0,,{channel}" for n, channel in enumerate([0, 1, ""]))
    header = "id,path,start,end,text,score,unchecked,channel"
    (tmp_path / "segments.csv").write_text("\n".join([header, *rows]))
    for name, channels in (("heard.jsonl", [0, 1]), ("segments.csv", [0, 1, None])):
        assert [u.channel for u in read(tmp_path / name) if not u.fault] == channels


def test_no_way_of_saving_turns_a_models_label_into_an_ordinary_one(tmp_path):
    (tmp_path / "a.wav").touch()
    recased = line("a.wav", ("ONE", 0, 1, 1), text="One.")
    (tmp_path / "heard.jsonl").write_text(f"# a comment\n{recased}")
    assert [u.part for u in read(tmp_path / "heard.jsonl") if not u.fault] == [MODEL_LABELLED]
    rows = "".join(f'{{"path": "a.wav", "text": "X", "id": {n}}}\n' for n in range(40))
    (tmp_path / "heard.jsonl").write_text(rows + recased)
    assert "a pseudo-label is among other rows" in read(tmp_path / "heard.jsonl")[-1].fault


def test_hours_on_one_line_and_nothing_sure(tmp_path):
    (tmp_path / "a.wav").touch()
    words = [("WORD", n / 2, n / 2 + 0.4, 0.85) for n in range(20_000)]
    (tmp_path / "heard.jsonl").write_text(line("a.wav", *words, duration=10_000))
    found = read(tmp_path / "heard.jsonl")
    assert sum(len(u.text.split()) for u in found) == 20_000
    assert all(2 < u.end - u.start <= 15 for u in found)
    with pytest.raises(UserError, match="Lower --min-confidence"):
        read(tmp_path / "heard.jsonl", min_confidence=0.9)


def test_a_mix_leaves_out_a_models_labels_of_dev_audio(work, corpus, tmp_path):
    dev, train = (str(next(corpus.glob(f"{part}*/*/*/*.flac"))) for part in ("dev", "train"))
    word = ("OPEN", 0.3, 0.5, 1)
    (tmp_path / "heard.jsonl").write_text(
        line(dev, word, duration=0.9) + line(train, word, duration=0.9)
    )
    flags = ["--corpus-dir", tmp_path / "heard.jsonl", "--stop-stage", 1]
    run(ROOT / "egs/custom/ASR/prepare.sh", "--work-dir", tmp_path / "heard", *flags)
    assert train_here(work, "--mix", f"{tmp_path / 'heard'}:0.1", "--num-epochs", 1) == 0
    mixed = {name for name in cuts_by_epoch(work / "exp")[1] if name.endswith("-00000000")}
    assert mixed == {f"{Path(train).stem}-00000000"}


def test_from_unlabelled_audio_to_marked_cuts(trained, tmp_path):
    clips = [read_audio(path, 16000) for path in sorted(trained.glob("Libri*/test*/*/*/*.flac"))]
    rng = np.random.default_rng(0)
    soundfile.write(tmp_path / "noise.wav", rng.normal(0, 0.02, 48_000), 16000)
    soundfile.write(tmp_path / "talk.wav", np.concatenate([np.pad(c, 16000) for c in clips]), 16000)
    model = ["--checkpoint", trained / "exp/best-valid-error.pt", "--format", "jsonl"]
    run(*NUNATAK, "transcribe", *model, "--window", 4, "--output-dir", tmp_path / "heard", tmp_path)
    (tmp_path / "heard/noise.jsonl").write_text(line("../noise.wav", ("OPEN", 1, 2, 1), duration=3))

    prepare, work = ROOT / "egs/custom/ASR/prepare.sh", tmp_path / "work"
    flags = ["--corpus-dir", tmp_path / "heard", "--min-confidence", 0.3, "--stop-stage", 1]
    run(prepare, "--work-dir", work, *flags)
    parts = json.loads((work / "data/fbank/custom_parts.json").read_text())["parts"]
    manifest = work / f"data/fbank/custom_cuts_{MODEL_LABELLED}.jsonl.gz"
    cuts = list(read_manifest(manifest))
    assert parts == [MODEL_LABELLED] and len(cuts) >= 10 and all(map(cut_text, cuts))
    assert all(cut["supervisions"][0]["custom"] == {"model_labelled": True} for cut in cuts)
    assert sum(cut["duration"] for cut in cuts) < sum(map(len, clips)) / 16000 + 0.9 * len(cuts)
    assert all(cut["id"].startswith("talk-") for cut in cuts)
    assert f"noise.wav\t{SILENT}" in (work / "data/manifests/custom_left_out.tsv").read_text()
    assert {utterance.part for utterance in read(manifest)} == {MODEL_LABELLED}
