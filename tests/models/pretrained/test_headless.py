"""wav2vec 2.0, HuBERT and WavLM without a head, and weights in pytorch_model.bin."""

import os

import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from helpers import last_checkpoint, train_here
from nunatak.audio.features import Waveform
from nunatak.errors import UserError
from nunatak.models.asr.assembly import SkipInit, rebuild_encoder
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.runtime.checkpoints.file import load_checkpoint
from support.small_models import load_asr_task
from support.wav2vec2_models import save_encoder

XLS_R = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
NO_DROPOUT = dict.fromkeys(("hidden_dropout", "activation_dropout", "attention_dropout"), 0.0)
pytestmark = pytest.mark.usefixtures("private_cache")


def as_pickle(folder, content):
    (folder / "model.safetensors").unlink(missing_ok=True)
    torch.save(content, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)


@pytest.mark.parametrize(
    ("kind", "head", "settings"),
    [
        ("Wav2Vec2", "ForPreTraining", XLS_R),
        ("Hubert", "Model", {}),
        ("Hubert", "Model", {"conv_pos_batch_norm": True}),
        ("WavLM", "Model", {}),
    ],
)
@torch.no_grad()
def test_a_training_batch_gives_what_transformers_gives_for_each_alone(
    tmp_path, kind, head, settings
):
    theirs = save_encoder(folder := tmp_path / "model", kind, head, **settings, **NO_DROPOUT)
    old_names = {  # as in the published files
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): tensor
        for name, tensor in theirs.state_dict().items()
    }
    as_pickle(folder, old_names)
    state = load_checkpoint(path := local_checkpoint(folder))
    with pytest.raises(UserError, match="needs fine-tuning first"):
        load_asr_task(state, path)
    ours = rebuild_encoder(state, path, None).train()
    ours.load_state_dict(state["model"])
    rng = np.random.default_rng(0)
    recordings = [rng.normal(0, 0.1, size).astype(np.float32) for size in (6000, 1500)]
    rows = [torch.from_numpy(Waveform().extract(samples)) for samples in recordings]
    hidden, lengths = ours(pad_sequence(rows, True), torch.tensor([*map(len, rows)]))
    extract = transformers.Wav2Vec2FeatureExtractor()
    for row, samples in enumerate(recordings):
        wanted = theirs.base_model(**extract(samples, sampling_rate=16000, return_tensors="pt"))[0]
        torch.testing.assert_close(hidden[row, : lengths[row]], wanted[0], atol=1e-3, rtol=0)
    assert all(torch.equal(t, state["model"][name]) for name, t in ours.named_buffers())


def test_an_encoder_trains_under_new_heads(work, tmp_path):
    theirs = save_encoder(tmp_path / "model", "Hubert", conv_pos_batch_norm=True).state_dict()
    flags = ["--init-from", tmp_path / "model", "--att-rate", 0.3, "--max-steps", 2]
    assert train_here(work, *flags) == 0
    state = last_checkpoint(work / "exp")
    assert list(load_asr_task(state, work).model.heads) == ["ctc", "attention"]
    assert state["tokenizer"]["type"] == "char" and state["settings"]["head_lr_scale"] == 30
    for name, moves in {"running_mean": False, "weight": True}.items():
        name = f"encoder.pos_conv_embed.batch_norm.{name}"
        change = (state["model"][f"encoder.{name}"] - theirs[name]).abs().max()
        assert change < 0.01 and bool(change) == moves


def test_a_pickle_cannot_run_code_and_must_fit(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    weights = save_encoder(folder := tmp_path / "model").state_dict()
    del weights["encoder.layer_norm.bias"]
    for content, message in [
        ({"weight": Code()}, "could run code"),
        ({"model": weights}, "no state dict"),
        (weights, r"do not fit config\.json.*encoder\.layer_norm\.bias"),
    ]:
        as_pickle(folder, content)
        with pytest.raises(UserError, match=message):
            local_checkpoint(folder)
    assert not (tmp_path / "ran").exists()
    os.truncate(folder / "pytorch_model.bin", 5000)
    with pytest.raises(UserError, match="damaged"):
        local_checkpoint(folder)


def test_a_model_that_will_be_loaded_draws_no_random_numbers():
    before = torch.get_rng_state()
    with SkipInit():
        torch.nn.Linear(4, 4), torch.nn.Conv1d(4, 4, 3), torch.nn.Embedding(4, 4)
        buffer = torch.nn.init.constant_(torch.empty(3), 7)
    assert torch.equal(torch.get_rng_state(), before) and buffer.tolist() == [7, 7, 7]
