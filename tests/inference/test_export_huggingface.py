"""--format huggingface for the wav2vec 2.0 family, and what the format refuses."""

import numpy as np
import pytest
import transformers

from helpers import WORDS, train_here
from nunatak import Recognizer
from nunatak.cli import export
from nunatak.errors import UserError
from nunatak.inference.export.folder import export_model
from nunatak.runtime.checkpoints.file import load_checkpoint, save_checkpoint
from nunatak.text.tokenizer.characters import CharTokenizer
from support import byte_models
from support.parakeet_models import save_parakeet
from support.small_models import FASTCONFORMER, ZIPFORMER, make_asr_task
from support.wav2vec2_models import save_encoder

pytestmark = pytest.mark.usefixtures("private_cache")
XLS_R = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}


def names(folder):
    return {path.name for path in folder.glob("[!.]*")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "flags"),
    [
        ("Wav2Vec2", XLS_R, ["--att-rate", 0.3]),
        ("Hubert", {"conv_pos_batch_norm": True}, ["--tokenizer", 30]),
        ("WavLM", {}, []),
    ],
)
def test_a_tuned_encoder_transcribes_in_transformers(work, tmp_path, kind, settings, flags):
    save_encoder(tmp_path / "model", kind, **settings)
    assert train_here(work, "--init-from", tmp_path / "model", "--max-steps", 1, *flags) == 0
    checkpoint, folder = work / "exp/checkpoint-1.pt", work / "exp/export"
    state = load_checkpoint(checkpoint)  # A new head emits only blanks.
    state["model"]["output.bias"].zero_()[1:3] = -9
    save_checkpoint(checkpoint, state)
    flags = ["--work-dir", work, "--checkpoint", checkpoint, "--format", "huggingface"]
    assert export.main([*map(str, flags), "--use-averaged-model", "false"]) == 0

    _, report = transformers.AutoModelForCTC.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    samples = np.random.default_rng(0).normal(0, 0.1, 30000).astype(np.float32)
    text = transformers.pipeline("automatic-speech-recognition", str(folder))(samples)["text"]
    assert len(text.split()) > 1
    for each in (checkpoint, folder):
        assert Recognizer(each).transcribe(samples, 16000).text.split() == text.split()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no CTC head", "byte tokens"])
def test_a_head_that_transformers_lacks_is_refused(work, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(byte_models, "COMMON", WORDS)
    save_encoder(tmp_path / "model")
    (tmp_path / "bbpe.model").write_bytes(byte_models.train("byte-level"))
    flags = ["--tokenizer", tmp_path / "bbpe.model"]
    flags = flags if fault == "byte tokens" else ["--use-transducer", "true"]
    assert train_here(work, "--init-from", tmp_path / "model", "--max-steps", 1, *flags) == 0
    with pytest.raises(UserError, match=f"checkpoint-1.pt: this model has {fault}"):
        export_model(work / "exp/checkpoint-1.pt", tmp_path / "out", ["huggingface"])


@pytest.mark.parametrize("model", [{}, ZIPFORMER, FASTCONFORMER])
def test_a_model_trained_from_scratch_is_refused(tmp_path, model):
    task = make_asr_task([CharTokenizer.train(["a b"])], **{"num_encoder_layers": 1} | model)
    save_checkpoint(tmp_path / "in.pt", {**task.description(), "model": task.model.state_dict()})
    with pytest.raises(UserError, match=r"in\.pt: transformers has no class.*--format onnx"):
        export_model(tmp_path / "in.pt", tmp_path / "out", ["onnx", "huggingface"])
    assert not (tmp_path / "out").exists()


def test_one_format_replaces_another_but_never_its_source(tmp_path):
    save_parakeet(source := tmp_path / "model")
    with pytest.raises(UserError, match="would be replaced"):
        export_model(source, source, ["huggingface"])
    folder = tmp_path / "out"
    written = {path.name for path in export_model(source, folder, ["huggingface"])}
    assert names(folder) == written > {"config.json", "model.safetensors"}
    with pytest.raises(UserError, match="is being exported"):
        export_model(folder, folder, ["safetensors"])
    export_model(folder, folder, ["onnx"])
    assert names(folder) == written | {"model.onnx"}

    (folder / "notes.json").write_text("{}")
    export_model(source, folder, ["safetensors"])
    assert names(folder) == {"model.safetensors", "tokens.txt", "notes.json"}
    with pytest.raises(UserError, match="is being exported"):
        export_model(folder / "model.safetensors", folder, ["huggingface"])
