"""--init-from, and Hugging Face models in decoding, training and export."""

import json
import shutil

import numpy as np
import pytest
import sherpa_onnx
import torch
import transformers

from helpers import decode_here, last_checkpoint, same_weights, train_here
from nunatak import Recognizer
from nunatak.audio.io import read_audio
from nunatak.decoding.model import AcousticModel
from nunatak.errors import UserError
from nunatak.files import read_records
from nunatak.inference.export.folder import export_model
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.runtime.precision import PrecisionConfig
from nunatak.tasks.asr.transfer import transfer_weights
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.loading import tokenizer_from_state
from support.small_models import load_asr_task, make_asr_task

VOCABULARY = ["|", *"abcdeghiklmnoprstuvw", "[UNK]", "[PAD]"]  # the corpus also has a y


@pytest.fixture(autouse=True)
def own_cache(private_cache):
    """Only for converted models: the hub's client has read its settings by now."""


@pytest.fixture
def start(trained):
    return trained / "exp/epoch-10.pt"


def tiny_model(folder, kind="Wav2Vec2", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "conv_dim": (4,) * 7, "num_conv_pos_embeddings": 8}
    sizes |= {"vocab_size": len(VOCABULARY), "pad_token_id": len(VOCABULARY) - 1}
    sizes |= {"num_conv_pos_embedding_groups": 2, "initializer_range": 0.3}
    config = getattr(transformers, f"{kind}Config")(**sizes, **settings)
    model = getattr(transformers, f"{kind}ForCTC")(config).eval()
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({s: i for i, s in enumerate(VOCABULARY)}))
    (folder / "tokenizer_config.json").write_text('{"unk_token": "[UNK]"}')
    return model


def test_a_new_vocabulary_keeps_shared_rows_and_frozen_layers_stay(work, start):
    flags = ["--init-from", start, "--tokenizer", "char", "--freeze-layers", 1]
    assert train_here(work, *flags, "--freeze", "decoder.layers", "--max-steps", 2) == 0
    before, after = load_checkpoint(start), last_checkpoint(work / "exp")
    assert after["step"] == 2 and after["model_config"] == before["model_config"]
    same = {k for k, tensor in after["model"].items() if torch.equal(tensor, before["model"][k])}
    frozen = (
        "encoder.feature_norm.",
        "encoder.subsampling.",
        "encoder.layers.0.",
        "decoder.layers.",
    )
    assert same == {name for name in after["model"] if name.startswith(frozen)}
    old, new = (tokenizer_from_state(state["tokenizer"]).symbols for state in (before, after))
    for name in ("output.weight", "decoder.embedding.weight", "decoder.output.bias"):
        rows = before["model"][name][[old.index(symbol) for symbol in new]]
        assert len(new) < len(old) and (after["model"][name] - rows).abs().max() < 0.01


@pytest.mark.parametrize("model", ["sc_ctc", "hc_ctc"])
def test_tokens_in_another_order_and_case_give_the_same_model(model):
    sizes = {"attention_dim": 8, "nhead": 2, "feedforward_dim": 8, "num_encoder_layers": 2}
    sizes |= {"subsampling_channels": 2, "inter_layers": (1,)}
    tasks = []
    for letters in ("abcde", "EDCBA"):  # as many tokens as the model is wide
        tokenizer = CharTokenizer(["<blk>", "<sos/eos>", "<unk>", *letters])
        inner = [tokenizer] * (model == "hc_ctc")
        tasks.append(make_asr_task([tokenizer, *inner], model=model, **sizes).eval())
    transfer_weights(*tasks)
    batch = torch.randn(1, 30, 80), torch.tensor([30])
    old, new = (task.model(*batch).log_probs for task in tasks)
    torch.testing.assert_close(new, old[..., [0, 1, 2, 7, 6, 5, 4, 3]])


def test_optimiser_and_step_are_kept_by_choice_and_a_rerun_resumes(work, start, tmp_path):
    step = load_checkpoint(start)["step"]
    flags = ["--init-from", start, "--init-vocabulary", "checkpoint", "--save-every-n", 1]
    flags += ["--init-optimizer", "true", "--init-step", "true", "--max-steps", step + 2]
    assert train_here(work, *flags) == 0
    state = last_checkpoint(work / "exp")
    assert state["step"] == state["optimizer"]["state"][0]["step"] == step + 2
    (tmp_path / "again").mkdir()
    shutil.copy(work / f"exp/checkpoint-{step + 1}.pt", tmp_path / "again")
    assert train_here(work, *flags, "--exp-dir", tmp_path / "again") == 0
    assert same_weights(work / "exp", tmp_path / "again")
    assert [r["step"] for r in read_records(tmp_path / "again/cuts-rank-0.jsonl")] == [step + 2]
    other = train_here(work, *flags, "--init-from", start.with_name("epoch-9.pt"))
    assert "the starting model (changed)" in other


def test_refusals(work, start, tmp_path):
    weights = export_model(start, tmp_path, ["safetensors"])[-1]
    for flags, message in [
        ([weights, "--init-optimizer", "true"], "has no optimiser state"),
        ([weights, "--init-step", "true"], "has no step count"),
        ([start, "--init-step", "true", "--max-steps", 3], "Raise --max-steps"),
        ([start, "--init-optimizer", "true", "--tokenizer", "char"], "only the same tokens"),
        ([start, "--attention-dim", 64], "--attention-dim cannot change"),
        ([start, "--freeze", "joiner"], "matches nothing. The model has: subsampling layers.0"),
        ([start, "--freeze-layers", 3], "has 2 encoder layers"),
        ([start, "--freeze", "*"], "nothing to train"),
        ([work / "exp/epoch-1.pt"], "another --exp-dir"),
        ([tmp_path / "gone.pt"], "no such checkpoint"),
    ]:
        assert message in train_here(work, "--init-from", *flags)
    assert "only with --init-from" in train_here(work, "--freeze-layers", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Wav2Vec2", {}),
        ("Wav2Vec2", {"feat_extract_norm": "layer", "do_stable_layer_norm": True}),
        ("Hubert", {}),
        ("WavLM", {}),
    ],
)
@torch.no_grad()
def test_a_batch_gives_what_transformers_gives_for_each_alone(kind, settings, tmp_path):
    theirs, rng = tiny_model(tmp_path / "model", kind, **settings), np.random.default_rng(0)
    path = local_checkpoint(tmp_path / "model")
    ours = AcousticModel(
        load_asr_task(load_checkpoint(path), path), path, torch.device("cpu"), PrecisionConfig()
    )
    sizes = [9000, 400, 719, 720, 879, 880, 1039, 1040, *rng.integers(400, 9000, 8)]
    recordings = [rng.normal(0.1, 0.1, size).astype(np.float32) for size in sizes]
    outputs = ours.encode(ours.batch([*recordings, recordings[0][:3]]))
    assert outputs.slice(len(sizes))["log_probs"].isfinite().all()
    extract = transformers.Wav2Vec2FeatureExtractor()
    for row, samples in enumerate(recordings):
        logits = theirs(**extract(samples, sampling_rate=16000, return_tensors="pt")).logits
        wanted = logits.log_softmax(dim=-1)[..., [22, 21, *range(21)]]
        found = outputs.slice(row)["log_probs"][..., [0, *range(2, 24)]]
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)
    export_model(path, tmp_path / "exported", ["onnx"])


@pytest.mark.slow
def test_a_hugging_face_folder_decodes_fine_tunes_and_exports(work, corpus, tmp_path):
    tiny_model(folder := tmp_path / "model")
    sets = ["--test-sets", "test-clean", "--num-workers", 0, "--checkpoint", folder]
    assert decode_here(work, *sets) == 0
    assert decode_here(work, *sets, "--method", "1best", "--lm-scale", 0.5) == 0
    for result in read_records(work / "exp/results.jsonl"):
        lines = (work / "exp" / result["recogs"]).read_text().splitlines()
        heard = "".join(line.partition("hyp=")[2] for line in lines)
        assert heard.isupper()  # by the recipe's text rule

    assert "does not apply" in train_here(work, "--init-from", folder, "--enable-spec-aug", "true")
    assert train_here(work, "--init-from", folder, "--freeze-layers", 1, "--max-steps", 2) == 0
    before, after = load_checkpoint(local_checkpoint(folder)), last_checkpoint(work / "exp")
    assert after["tokenizer"]["symbols"][3:] == [*"▁ABCDEGHIKLMNOPRSTUVWY"]
    moved = {
        k for k, tensor in after["model"].items() if not torch.equal(tensor, before["model"][k])
    }
    assert {name.removeprefix("encoder.")[:16] for name in moved} == {
        "encoder.layers.1",
        "output.weight",
        "output.bias",
    }

    shutil.rmtree(folder)
    shutil.rmtree(tmp_path / "cache")
    checkpoint, clip = work / "exp/checkpoint-2.pt", next(corpus.rglob("*.flac"))
    tokens, model = map(str, export_model(checkpoint, tmp_path / "exported", ["onnx"]))
    sherpa = sherpa_onnx.OfflineRecognizer.from_omnilingual_asr_ctc(model, tokens)
    stream = sherpa.create_stream()
    stream.accept_waveform(16000, read_audio(clip, 16000))
    sherpa.decode_stream(stream)
    text = Recognizer(checkpoint).transcribe(clip).text
    assert text and stream.result.text.replace("<unk>", "⁇").split() == text.split()


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match="holds a bert model"):
        local_checkpoint(tmp_path)


@pytest.mark.slow
def test_the_real_wav2vec2_by_name(real_data):
    clips = sorted(real_data.glob("LJSpeech-1.1/wavs/LJ001-000[28].*"))
    transcripts = Recognizer("facebook/wav2vec2-base-960h").transcribe_all(clips)
    wanted = ["IN BEING COMPARATIVELY MODERN", "HAS NEVER BEEN SURPASSED"]
    assert [transcript.text for transcript in transcripts] == wanted
