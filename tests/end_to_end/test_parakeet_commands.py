"""Every command that takes a CTC model, on a tiny Parakeet that has learned eight words.

Like the real one, it is a Hugging Face folder that writes lower case. The corpus is in upper case.
"""

import csv
import json
import shutil

import numpy as np
import pytest
import sherpa_onnx
import soundfile
from lhotse import CutSet

from helpers import NUNATAK, ROOT, decode_here, run, train_command
from nunatak import Recognizer
from nunatak.audio.io import read_audio
from nunatak.cli import align, audit, transcribe
from nunatak.files import read_records
from nunatak.inference.export import onnx_model
from nunatak.inference.export.folder import export_model
from support.neural_lms import save_gpt2
from support.parakeet_models import save_parakeet

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_cache")]


@pytest.fixture(scope="module")
def model(build_once, trained):
    def build(folder):
        sizes = {"hidden_size": 48, "intermediate_size": 96, "subsampling_conv_channels": 8}
        sizes |= {"initializer_range": 0.1, "dropout": 0.0, "scale_input": False}
        save_parakeet(folder / "start", pieces=60, **sizes)
        work, cache = shutil.copytree(trained, folder / "work"), {"XDG_CACHE_HOME": folder}
        flags = ["--init-from", folder / "start", "--exp-dir", folder / "exp", "--num-epochs", 7]
        flags += ["--optimizer", "muon", "--lr", 0.008, "--head-lr-scale", 1, "--warmup-steps", 20]
        run(*train_command(work, *flags, "--enable-spec-aug", "false"), env=cache)
        flags = ["--exp-dir", folder / "exp", "--output", folder / "model"]
        run(*NUNATAK, "export", *flags, "--format", "huggingface")
        path = folder / "model/tokenizer.json"
        spec = json.loads(path.read_text())
        spec["model"] = json.loads(json.dumps(spec["model"], ensure_ascii=False).lower())
        spec["model"]["type"] = "BPE"
        path.write_text(json.dumps(spec))

    return build_once("parakeet", build) / "model"


@pytest.fixture
def clips(trained):
    """The test set's files, with their texts in lower case."""
    return {
        table.with_name(f"{name}.flac"): text.lower()
        for table in sorted(trained.glob("LibriSpeech/test-clean/**/*.trans.txt"))
        for name, text in (line.split(" ", 1) for line in table.read_text().splitlines())
    }


def join(clips, path):
    pause = np.zeros(4000, np.float32)
    parts = [part for clip in clips for part in (read_audio(clip, 16000), pause)]
    soundfile.write(path, np.concatenate(parts), 16000)
    return path


@pytest.mark.parametrize(
    "flags",
    [
        "--method ctc-decoding",
        "--method head-greedy-search",
        "--method ctc-beam-search --lm-scale 0.3 --length-bonus 1",
        "--method ctc-beam-search --lm-scale 0.3 --length-bonus 1 --neural-lm GPT2",
        "--method 1best --lm-scale 0.3",
        "--method nbest --lm-scale 0.3 --k2-python K2",
    ],
)
def test_searches_take_upper_case_lms_and_references(trained_copy, model, flags, request):
    if "K2" in flags:
        flags = flags.replace("K2", str(request.getfixturevalue("k2_python")))
    if "GPT2" in flags:
        save_gpt2(trained_copy / "gpt2", context=128)
        flags = flags.replace("GPT2", str(trained_copy / "gpt2"))
    exp = trained_copy / "exp-parakeet"
    common = ["--test-sets", "test-clean", "--num-workers", 0, "--exp-dir", exp]
    assert decode_here(trained_copy, *common, "--checkpoint", model, *flags.split()) == 0
    [result] = read_records(exp / "results.jsonl")
    assert result["error_rate"] < 15


def test_a_hotword_in_upper_case_is_boosted(model, clips, tmp_path):
    (tmp_path / "hot.txt").write_text("OPEN OPEN\n")
    counts = []
    for boost in (0.1, 30):
        options = {"hotwords": tmp_path / "hot.txt", "hotword_boost": boost}
        recognizer = Recognizer(model, method="ctc-beam-search", **options)
        counts.append(sum(t.text.count("open open") for t in recognizer.transcribe_all(clips)))
    assert counts[0] < counts[1]


def test_align(model, clips, tmp_path):
    lines = [f"{text.capitalize()}." for text in clips.values()]
    (tmp_path / "talk.txt").write_text("\n".join(lines))
    flags = ["--audio", join(clips, tmp_path / "talk.wav"), "--text", tmp_path / "talk.txt"]
    flags += ["--checkpoint", model, "--output-dir", tmp_path / "out"]
    assert align.main([*map(str, flags)]) == 0
    with (tmp_path / "out/segments.csv").open(newline="") as file:
        segments = list(csv.DictReader(file))
    edges = np.cumsum([0] + [soundfile.info(clip).duration + 0.25 for clip in clips])
    assert sum(len(row["text"].split()) for row in segments) > 0.8 * len(" ".join(lines).split())
    for row in segments:
        first, last = np.searchsorted(edges, [float(row["start"]) + 0.3, float(row["end"]) - 0.3])
        assert row["text"] in " ".join(lines[first - 1 : last])


def test_audit_ranks_a_wrong_label_first(trained_copy, model):
    [path] = trained_copy.glob("data/fbank/*cuts_test-clean.jsonl.gz")
    cuts = CutSet.from_file(path).to_eager()
    cuts[3].supervisions[0].text = "SUGAR SUGAR"
    cuts.to_file(path)
    flags = ["--work-dir", trained_copy, "--checkpoint", model, "--parts", "test-clean"]
    assert audit.main([*map(str, flags)]) == 0
    rows = list(csv.DictReader((trained_copy / "exp/audit.tsv").open(), delimiter="\t"))
    assert rows[0]["id"] == cuts[3].id and float(rows[len(rows) // 2]["misfit"]) < 0.5


def test_pseudo_labels_of_a_long_recording_become_a_corpus(model, clips, tmp_path, capsys):
    flags = ["--checkpoint", model, "--format", "jsonl", join(clips, tmp_path / "talk.wav")]
    assert transcribe.main([*map(str, flags)]) == 0
    (tmp_path / "pseudo.jsonl").write_text(capsys.readouterr().out)
    flags = ["--corpus-dir", tmp_path / "pseudo.jsonl", "--work-dir", tmp_path / "pseudo"]
    run(ROOT / "egs/custom/ASR/prepare.sh", *flags, "--stop-stage", 1, "--min-confidence", 0.5)
    [path] = tmp_path.glob("pseudo/data/fbank/*cuts_train*.jsonl.gz")
    words = [word for cut in CutSet.from_file(path) for word in cut.supervisions[0].text.split()]
    spoken = " ".join(clips.values()).split()
    assert sum(word.lower() in spoken for word in words) > 0.7 * len(spoken)


@pytest.mark.parametrize("is_large", [False, True])
def test_sherpa_onnx_gives_our_texts(model, clips, tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(onnx_model, "_MAX_BYTES", 0 if is_large else 2**30)
    written = export_model(model, tmp_path / "out", ["onnx"], int8=True)
    assert (tmp_path / "out/model.onnx.data" in written) == is_large
    ours = [each.text for each in Recognizer(model).transcribe_all(clips)]
    for name in ("model.onnx", "model.int8.onnx"):
        files = (str(tmp_path / "out" / each) for each in (name, "tokens.txt"))
        sherpa = sherpa_onnx.OfflineRecognizer.from_nemo_ctc(*files)
        streams = [sherpa.create_stream() for _ in clips]
        for stream, clip in zip(streams, clips, strict=True):
            stream.accept_waveform(16000, read_audio(clip, 16000))
        sherpa.decode_streams(streams)
        # Its features only approximate NeMo's.
        same = [stream.result.text.strip() == t for stream, t in zip(streams, ours, strict=True)]
        assert sum(same) >= 0.85 * len(clips)
