"""A tiny random Parakeet against transformers: decoding, fine-tuning and exporting."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from helpers import WORDS, last_checkpoint, same_weights, train_here
from nunatak import Recognizer
from nunatak.decoding.model import AcousticModel
from nunatak.errors import UserError
from nunatak.inference.export.folder import export_model
from nunatak.models.kernels import linear
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.models.pretrained.parakeet_vocabulary import tokenizer_for
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.runtime.precision import PrecisionConfig
from nunatak.text.tokenizer.make import TrainingText
from support.parakeet_models import save_parakeet
from support.small_models import load_asr_task

pytestmark = pytest.mark.usefixtures("private_cache")


@pytest.fixture
def folder(tmp_path):
    save_parakeet(tmp_path / "model")
    return tmp_path / "model"


def load(path):
    path = local_checkpoint(path)
    task = load_asr_task(load_checkpoint(path), path)
    return AcousticModel(task, path, torch.device("cpu"), PrecisionConfig())


def noise(*sizes):
    rng = np.random.default_rng(0)
    return [(rng.normal(0, 0.1, n) * np.sin(np.arange(n) / 700)).astype(np.float32) for n in sizes]


@torch.no_grad()
def their_outputs(model, processor, samples):
    inputs = processor(samples, sampling_rate=16000, return_tensors="pt")
    frames = -(
        -int(inputs["attention_mask"].sum()) // model.config.encoder_config.subsampling_factor
    )
    [text] = processor.batch_decode(model.generate(**inputs), skip_special_tokens=True)
    return model(**inputs).logits[0, :frames].log_softmax(dim=-1), " ".join(text.split())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bins": 128, "subsampling_factor": 4, "conv_kernel_size": 5}
        | dict.fromkeys(("scale_input", "attention_bias", "convolution_bias"), False),
    ],
)
def test_a_batch_gives_what_transformers_gives_for_each_alone(tmp_path, settings):
    theirs, ours = save_parakeet(tmp_path / "model", **settings), load(tmp_path / "model")
    recordings = noise(30000, 1279, 1280, 1439, 1440, 2719, 2720, 9999)
    outputs = ours.encode(ours.batch([*recordings, recordings[0][:3], np.zeros(900, np.float32)]))
    assert outputs["log_probs"].isfinite().all()
    texts = Recognizer(tmp_path / "model").transcribe_all(recordings, 16000)
    for row, (samples, transcript) in enumerate(zip(recordings, texts, strict=True)):
        wanted, text = their_outputs(*theirs, samples)
        found = outputs.slice(row)["log_probs"][0]
        torch.testing.assert_close(found[:, 2:], wanted[:, :-1], atol=1e-3, rtol=0)
        torch.testing.assert_close(found[:, 0], wanted[:, -1], atol=1e-3, rtol=0)
        assert transcript.text == text
    for word in WORDS[:3]:
        wanted = theirs[1].tokenizer.encode(word.lower())
        assert ours.tokenizer.encode(word.lower()) == [i + 2 for i in wanted]


def test_training_normalises_as_decoding_does(tmp_path):
    save_parakeet(tmp_path / "model", dropout=0.0)
    ours = load(tmp_path / "model")
    batch = ours.batch(noise(9000, 2000, 3))
    decoded = ours.encode(batch)["log_probs"]
    trained = ours.task.model.train()(batch.features, batch.feature_lengths).log_probs
    torch.testing.assert_close(trained, decoded)


@pytest.mark.parametrize("bias", [True, False])
def test_a_large_product_is_the_same_in_decoding(bias, monkeypatch):
    monkeypatch.setattr(linear, "_USES_ONEDNN", True)
    layer, x = linear.Linear(512, 384, bias), torch.randn(100, 3, 512).transpose(0, 1)
    with torch.inference_mode():
        decoded = layer(x)
    torch.testing.assert_close(decoded, layer(x), atol=1e-5, rtol=0)


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config", lambda c: c["encoder_config"].update(hidden_act="gelu"), "hidden_act is gelu"),
        ("config", lambda c: c["encoder_config"].update(hidden_size="wide"), "sizes are unusable"),
        ("config", lambda c: c["encoder_config"].update(num_hidden_layers=3), "do not fit"),
        ("config", lambda c: c.update(vocab_size=99), "has 41 tokens"),
        ("config", lambda c: c.update(model_type="parakeet_tdt"), "of type .*parakeet_ctc"),
        ("processor_config", lambda c: c["feature_extractor"].update(n_fft=400), "n_fft is 400"),
        ("tokenizer", lambda c: c.pop("model"), "not a usable tokenizer"),
    ],
)
def test_an_unusable_model_is_refused(folder, name, change, message):
    edit(folder / f"{name}.json", change)
    with pytest.raises(UserError, match=message):
        local_checkpoint(folder)


def test_tokens_for_fine_tuning_follow_the_text(folder):
    def fitted(old, line):
        new = tokenizer_for(old, TrainingText(lambda: [line], 1))
        assert new.decode(new.encode(line)) == line
        return new

    old = load(folder).tokenizer
    assert fitted(old, "open river") is old
    upper = fitted(old, "OPEN YELLOW RIVER")
    assert upper.text_symbols == [*map(str.upper, old.text_symbols), "Y"]
    lower = fitted(upper, "open yellow river")
    assert upper.encode("MOUNTAIN") == lower.encode("mountain") == old.encode("mountain")
    cased = fitted(old, "Open seven mountain rivers.")
    assert cased.text_symbols == [*old.text_symbols, ".", "O"]
    assert fitted(old, "今天天气").text_symbols == sorted("今天气")
    assert len(fitted(old, "открой окно").encode("окно")) == 1


@pytest.mark.slow
def test_fine_tuning_resumes_exactly_and_loads_in_transformers(work, folder, tmp_path):
    flags = ["--init-from", folder, "--max-steps", 4, "--save-every-n", 2]
    assert "Leave it out" in train_here(work, *flags, "--join-seconds", 3)
    assert train_here(work, *flags, "--exp-dir", work / "unbroken") == 0
    (work / "exp").mkdir()
    shutil.copy(work / "unbroken/checkpoint-2.pt", work / "exp")
    assert train_here(work, *flags) == 0
    assert same_weights(work / "exp", work / "unbroken")
    before, after = load_checkpoint(local_checkpoint(folder)), last_checkpoint(work / "exp")
    for name, tensor in before["model"].items():
        change = (after["model"][name][: len(tensor)] - tensor).abs().max() if tensor.ndim else 0
        assert change < 0.01 and ("running" not in name or change == 0), name

    ours, exported = load(work / "exp/checkpoint-4.pt"), tmp_path / "exported"
    assert ours.tokenizer.symbols[-1] == "Y"
    export_model(ours.path, exported, ["huggingface"])
    model, report = transformers.AutoModelForCTC.from_pretrained(exported, output_loading_info=True)
    processor, [samples] = transformers.AutoProcessor.from_pretrained(exported), noise(30000)
    assert not any(report.values())
    wanted, text = their_outputs(model, processor, samples)
    for each in (ours, load(exported)):
        torch.testing.assert_close(
            each.encode(each.batch([samples]))["log_probs"][0], wanted, atol=1e-3, rtol=1e-6
        )
    assert text.isupper() and text == Recognizer(ours.path).transcribe(samples, 16000).text
    assert processor.tokenizer.encode("OPEN MOUNTAIN") == ours.tokenizer.encode("OPEN MOUNTAIN")
