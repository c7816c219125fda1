"""Whisper's encoder under our heads: its features, its outputs, training, decoding and export."""

import numpy as np
import pytest
import safetensors.torch
import sherpa_onnx
import torch
import transformers
import yaml

from helpers import decode_here, last_checkpoint, same_weights, train_here
from nunatak import Recognizer
from nunatak.audio.io import read_audio
from nunatak.audio.whisper_features import WhisperFeatures
from nunatak.errors import UserError
from nunatak.files import read_records
from nunatak.inference.export.folder import export_model
from nunatak.models.asr.assembly import rebuild_encoder
from nunatak.models.encoders.whisper import peak_normalized
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.recipe.finetune import load_starting_model


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(transformers.utils.hub.constants.HF_HOME))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def small_whisper(tmp_path):
    torch.manual_seed(0)
    sizes = {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
    unused = {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 4}
    config = transformers.WhisperConfig(d_model=16, **sizes, **unused)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path / "whisper")
    return tmp_path / "whisper"


@pytest.fixture
def speech(real_data):
    return read_audio(next(real_data.glob("LJSpeech-1.1/wavs/LJ001-0001.*")), 16000)


def encoder_of(name):
    state, path = load_starting_model(name, "encoder")
    encoder = rebuild_encoder(state, path, None)
    encoder.load_state_dict(state["model"])
    return encoder.eval()


@pytest.mark.slow
@torch.no_grad()
def test_the_real_encoder_gives_what_transformers_gives_on_30_seconds(speech, tmp_path):
    samples = np.resize(speech, 480_000)
    samples[:-400] -= samples[:-400].mean()
    samples[-400:] = 0  # transformers mirrors the end of the 30 s, where we take silence.
    features = torch.from_numpy(WhisperFeatures().extract(samples))[None]
    gain = 10 ** ((1.5 - float(features.max()) / np.log(10)) / 2)
    theirs = transformers.WhisperFeatureExtractor()(
        samples * gain, sampling_rate=16000, return_tensors="pt"
    ).input_features
    ours = peak_normalized(features.mT, torch.ones(1, 1, 3000, dtype=torch.bool))
    assert (ours - theirs).abs().max() < 1e-3

    wanted = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder(theirs)[0]
    name = tmp_path.cwd() / "openai/whisper-tiny"
    hidden, lengths = encoder_of(name)(features, torch.tensor([3000]))
    assert lengths.tolist() == [1500]
    assert (hidden - wanted).norm() / wanted.norm() < 2e-3


@torch.no_grad()
def test_padding_gain_and_offset_change_nothing_and_length_has_no_limit(small_whisper, speech):
    encoder, config = encoder_of(small_whisper), WhisperFeatures()
    clips = [np.resize(speech, size) for size in (500_000, 16_080, 7_919, 30)]
    counts = torch.tensor([len(clip) for clip in clips])
    padded = torch.nn.utils.rnn.pad_sequence([*map(torch.from_numpy, clips)], True, 0.3)
    frames = torch.tensor([config.num_frames(count) for count in counts.tolist()])
    together, lengths = encoder(config.extract_batch(padded, counts), frames)
    for row, clip in enumerate(clips):
        features = torch.from_numpy(config.extract((clip + 0.01) * (0.25 if row < 3 else 1)))[None]
        alone, _ = encoder(features, torch.tensor([features.size(1)]))
        assert alone.size(1) == lengths[row] == (config.num_frames(len(clip)) + 1) // 2
        assert torch.allclose(alone[0], together[row, : lengths[row]], atol=1e-3)


@pytest.mark.slow
def test_it_trains_resumes_decodes_and_exports(work, corpus, small_whisper, tmp_path):
    flags = ["--init-from", small_whisper, "--att-rate", 0.3, "--model", "inter_ctc"]
    flags += ["--lr", 0.0001, "--max-steps", 4, "--save-every-n", 2, "--keep-last-k", 2]
    assert train_here(work, *flags, "--exp-dir", work / "unbroken") == 0
    assert train_here(work, *flags) == 0
    for name in ("checkpoint-4.pt", "best-valid-loss.pt", "best-valid-error.pt"):
        (work / "exp" / name).unlink()
    assert train_here(work, *flags) == 0
    assert same_weights(work / "exp", work / "unbroken")
    state = last_checkpoint(work / "exp")
    assert state["tokenizer"]["type"] == "sentencepiece" and state["settings"]["enable_spec_aug"]
    rates = sorted({group["lr"] for group in state["optimizer"]["given"]})
    assert rates == pytest.approx([0.0001, 0.0001 * state["settings"]["head_lr_scale"]])

    common = ["--test-sets", "test-clean", "--num-workers", 0]
    scales = ["--lm-scale", 0.5]
    beam = [*scales, "--length-bonus", 0]
    for method in (["ctc-decoding"], ["ctc-beam-search", *beam], ["1best", *scales]):
        assert decode_here(work, *common, "--method", *method) == 0
    assert len(read_records(work / "exp/results.jsonl")) == 3

    checkpoint, clip = work / "exp/checkpoint-4.pt", next(corpus.rglob("*.flac"))
    state["model"]["output.bias"].zero_()  # So short a run would write only blanks.
    torch.save(state, checkpoint)
    files = export_model(checkpoint, tmp_path / "exported", ["onnx"], int8=True, averaged=False)
    sherpa = sherpa_onnx.OfflineRecognizer.from_omnilingual_asr_ctc(*map(str, files[1::-1]))
    stream = sherpa.create_stream()
    stream.accept_waveform(16000, read_audio(clip, 16000))
    sherpa.decode_stream(stream)
    text = Recognizer(checkpoint, use_averaged_model=False).transcribe(clip).text
    assert text and stream.result.text.replace("<unk>", "⁇").split() == text.split()


def test_defaults_and_other_heads(work, small_whisper, capsys):
    start = ["--init-from", small_whisper]
    assert train_here(work, *start, "--config", "small", "--print-config") == 0
    settings = yaml.safe_load(capsys.readouterr().out)
    assert (settings["optimizer"], settings["warmup-steps"]) == ("adamw", 200)
    assert settings["head-lr-scale"] > 1
    heads = ["--use-transducer", "true", "--decoder-dim", 8, "--joiner-dim", 8]
    more = ["--tokenizer", "char", "--device-features", "true", "--max-steps", 2]
    assert train_here(work, *start, *heads, *more) == 0
    assert last_checkpoint(work / "exp")["tokenizer"]["type"] == "char"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--attention-dim", 64], "cannot change with --init-from"),
        (["--init-vocabulary", "checkpoint"], "has no tokens"),
        (["--model", "deepspeech"], "has its own encoder"),
        (["--enable-musan", "true"], "Whisper has others"),
        (["--init-optimizer", "true"], "has no optimiser state"),
    ],
)
def test_flags_that_do_not_fit_are_refused(work, small_whisper, flags, message):
    assert message in train_here(work, "--init-from", small_whisper, *flags)


def test_a_folder_without_its_tokenizer_does_not_decode(small_whisper):
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        Recognizer(small_whisper)
    safetensors.torch.save_file({"other": torch.zeros(1)}, small_whisper / "model.safetensors")
    with pytest.raises(UserError, match=r"do not fit config\.json"):
        local_checkpoint(small_whisper)


def test_only_a_poor_run_from_scratch_is_told_to_try_it(work, trained, small_whisper, capfd):
    advice = "--init-from openai/whisper-tiny"
    assert train_here(work, "--max-steps", 2) == 0
    assert advice in capfd.readouterr().err
    again = ["--max-steps", 2, "--exp-dir", work / "tuned", "--init-from", small_whisper]
    assert train_here(work, *again) == 0
    assert advice not in capfd.readouterr().err
    assert advice not in (trained / "exp/log/log-train-rank-0.txt").read_text()
