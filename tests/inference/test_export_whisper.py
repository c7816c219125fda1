"""A whole Whisper's exports, each in the program that it is for."""

import json
import logging

import numpy as np
import pytest
import sherpa_onnx
import torch
import transformers

from helpers import train_here
from nunatak import Recognizer
from nunatak.cli import export
from nunatak.errors import UserError
from nunatak.inference.export import onnx_model
from nunatak.inference.export.folder import export_model
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.runtime.checkpoints.file import load_checkpoint
from support.whispers import CLIPS, TOKENS, as_tuned, save_whisper, talker

pytestmark = pytest.mark.usefixtures("private_cache")


def our_texts(model, clips=CLIPS, **options):
    texts = [t.text for t in Recognizer(model, **options).transcribe_all(clips, 16000, words=False)]
    assert len(set(texts)) == len(clips) and all(texts)
    return texts


def sherpa_results(folder, clips=CLIPS, kind="", **options):
    names = f"encoder{kind}.onnx", f"decoder{kind}.onnx", "tokens.txt"
    paths = (str(folder / name) for name in names)
    recognizer = sherpa_onnx.OfflineRecognizer.from_whisper(*paths, **options)
    streams = [recognizer.create_stream() for _ in clips]
    for stream, clip in zip(streams, clips, strict=True):
        stream.accept_waveform(16000, clip)
        recognizer.decode_stream(stream)
    return [stream.result for stream in streams]


def stripped(results):
    return [each.text.strip() for each in results]


def in_faster_whisper(folder):
    """Converted by the command of the docs."""
    import faster_whisper
    from ctranslate2.converters import TransformersConverter

    files = ["tokenizer.json", "preprocessor_config.json"]
    converted = TransformersConverter(str(folder), copy_files=files).convert(f"{folder}-ct2")
    return faster_whisper.WhisperModel(converted, "cpu", cpu_threads=1)


@pytest.mark.parametrize("languages", [None, ["de"], ["zh", "en"]])
def test_the_folder_opens_again_as_the_same_model(tmp_path, languages):
    source = save_whisper(tmp_path / "model")
    source = as_tuned(source, languages) if languages else local_checkpoint(source)
    export_model(source, tmp_path / "out", ["huggingface"])
    old, new = (load_checkpoint(local_checkpoint(p)) for p in (source, tmp_path / "out"))
    torch.testing.assert_close(new.pop("model"), old.pop("model"), rtol=0, atol=0)
    if languages:  # A tuned model suppresses nothing.
        old["encoder"]["settings"]["decoder"]["suppressed"] = []
    assert new == old
    generation = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert generation.get("language") == ("de" if languages == ["de"] else None)


def test_saved_again_by_transformers_it_keeps_its_language_and_is_padded(tmp_path):
    folder = tmp_path / "out"
    export_model(as_tuned(save_whisper(tmp_path / "model"), ["de"]), folder, ["huggingface"])
    for kind in (transformers.AutoModelForSpeechSeq2Seq, transformers.AutoProcessor):
        kind.from_pretrained(folder).save_pretrained(tmp_path / "again")
    state = load_checkpoint(local_checkpoint(tmp_path / "again"))
    assert state["tokenizer"]["languages"] == ["de"]
    assert state["model"]["encoder.trained_frames"] == 0


@pytest.mark.parametrize("is_multilingual", [True, False])
def test_transformers_gives_our_text(tmp_path, is_multilingual):
    source, folder = talker(tmp_path / "model", is_multilingual=is_multilingual), tmp_path / "out"
    # transformers pads even a tuned model's input, and finds its language in the folder.
    language = "de" if is_multilingual else "en"
    export_model(as_tuned(source, [language]), folder, ["huggingface"])
    load = transformers.AutoModelForSpeechSeq2Seq.from_pretrained
    assert not any(load(folder, output_loading_info=True)[1].values())
    pipeline = transformers.pipeline("automatic-speech-recognition", str(folder))
    found = [pipeline(clip, generate_kwargs={"num_beams": 1})["text"].strip() for clip in CLIPS]
    assert found == our_texts(source, language=language)


def test_faster_whisper_gives_our_text(tmp_path):
    # CTranslate2 takes a model with a vocabulary this small for an English-only one.
    source = talker(tmp_path / "model", is_multilingual=False)
    export_model(source, tmp_path / "out", ["huggingface"])
    model = in_faster_whisper(tmp_path / "out")
    options = {"beam_size": 1, "temperature": 0, "without_timestamps": True, "suppress_tokens": []}
    # It pads the features with zeros, not with silence, which only a real Whisper forgives.
    padded = (np.pad(clip, (0, 30 * 16000 - len(clip))) for clip in CLIPS)
    found = [stripped(model.transcribe(clip, **options)[0]) for clip in padded]
    assert found == [[text] for text in our_texts(source)]


@pytest.mark.parametrize("kind", ["untouched", "tuned", "English-only"])
def test_sherpa_gives_our_text(tmp_path, kind, caplog):
    source = talker(tmp_path / "model", is_multilingual=kind != "English-only")
    source = as_tuned(source, ["de"]) if kind == "tuned" else source
    with caplog.at_level(logging.INFO):
        export_model(source, tmp_path / "out", ["onnx"])
    language = {"untouched": "", "tuned": "de", "English-only": "en"}[kind]
    assert f'tokens="tokens.txt", language="{language}")' in caplog.text
    results = sherpa_results(tmp_path / "out", language=language, enable_token_timestamps=True)
    assert stripped(results) == our_texts(source)
    assert [len(each.timestamps) for each in results] == [TOKENS] * len(CLIPS)
    unpadded = sherpa_results(tmp_path / "out", language=language, tail_paddings=1)
    assert stripped(unpadded) == stripped(results)


@pytest.mark.slow
def test_weights_too_large_for_one_file_run_in_sherpa(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_model, "_MAX_BYTES", 1000)
    source, folder = as_tuned(talker(tmp_path / "model"), ["de"]), tmp_path / "out"
    written = {path.name for path in export_model(source, folder, ["onnx"], int8=True)}
    assert written > {"encoder.onnx.data", "decoder.onnx.data"}
    moved = folder.rename(tmp_path / "moved")
    assert stripped(sherpa_results(moved, language="de")) == our_texts(source)
    assert all(stripped(sherpa_results(moved, kind=".int8", language="de")))


def test_streaming_is_refused(tmp_path):
    source = save_whisper(tmp_path / "model")
    with pytest.raises(UserError, match="cannot stream"):
        export_model(source, tmp_path / "out", ["onnx"], chunk_limits=(16, None))


@pytest.mark.slow
def test_a_training_run_exports_in_both_formats(work, tmp_path):
    flags = ["--init-from", talker(tmp_path / "model"), "--language", "de", "--batch-size", 2]
    assert train_here(work, *flags, "--max-steps", 1, "--lr", 1e-5, "--log-cut-ids", "true") == 0
    [step] = (work / "exp/cuts-rank-0.jsonl").read_text().splitlines()
    assert len(json.loads(step)["ids"]) == 2
    checkpoint, folder = work / "exp/checkpoint-1.pt", work / "exp/export"
    flags = ["--work-dir", work, "--checkpoint", checkpoint, "--format", "huggingface,onnx"]
    assert export.main([*map(str, flags)]) == 0
    assert our_texts(folder) == our_texts(checkpoint)
    assert stripped(sherpa_results(folder, language="de")) == our_texts(checkpoint)
