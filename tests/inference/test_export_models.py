"""Every kind of model as ONNX and as safetensors."""

import numpy as np
import onnxruntime
import pytest
import torch

from nunatak.cli import export
from nunatak.errors import UserError
from nunatak.inference.export.folder import export_model
from nunatak.models.config import MODELS
from nunatak.models.encoders.conformer import Conformer
from nunatak.models.encoders.zipformer.past import Past
from nunatak.runtime.checkpoints.file import DamagedCheckpoint, load_checkpoint, save_checkpoint
from nunatak.text.tokenizer.characters import CharTokenizer
from support.small_models import (
    CAUSAL_ZIPFORMER,
    FASTCONFORMER,
    TRANSDUCER,
    ZIPFORMER,
    case_name,
    load_asr_task,
    make_asr_task,
)

SMALL = {
    "attention_dim": 16,
    "nhead": 2,
    "feedforward_dim": 16,
    "num_encoder_layers": 2,
    "subsampling_channels": 4,
    "inter_layers": (1,),
    "rnn_dim": 8,
    "num_rnn_layers": 1,
    "num_cnn_blocks": 1,
    "cnn_channels": 4,
}


def saved(path, **config):
    torch.manual_seed(0)
    inner = [CharTokenizer.train(["a b"])] * (config.get("model") == "hc_ctc")
    task = make_asr_task([CharTokenizer.train(["ab cd"]), *inner], **SMALL | config).eval()
    save_checkpoint(path, {**task.description(), "model": task.model.state_dict(), "optimizer": {}})
    return task


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [{"model": name} for name in MODELS]
    + [{"model": "deepspeech2", "rnn_cell": "lstm"}, {"subsampling_factor": 6, "att_rate": 0.3}]
    + [ZIPFORMER | {"model": "sc_ctc", "att_rate": 0.3}, CAUSAL_ZIPFORMER, FASTCONFORMER],
    ids=case_name,
)
@torch.no_grad()
def test_a_padded_batch_gives_what_torch_gives_for_each_alone(config, tmp_path):
    task = saved(tmp_path / "in.pt", **config)
    export_model(tmp_path / "in.pt", tmp_path, ["onnx", "safetensors"])
    reloaded = load_asr_task(load_checkpoint(tmp_path / "model.safetensors"), tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for lengths in ([1], [70, 1, 17, 2, 33]):
        x = torch.randn(len(lengths), max(lengths), 80)
        found, counts = session.run(None, {"x": x.numpy(), "x_lens": np.array(lengths)})
        for row, length in enumerate(lengths):
            alone = x[None, row, :length], torch.tensor([length])
            wanted = task.model(*alone).log_probs[0]
            np.testing.assert_allclose(found[row, : counts[row]], wanted, atol=1e-4)
            assert torch.equal(reloaded.model(*alone).log_probs[0], wanted)


def test_a_transducer_alone_has_three_files(tmp_path):
    head = saved(tmp_path / "in.pt", **TRANSDUCER, context_size=1).model.transducer
    written = export_model(tmp_path / "in.pt", tmp_path, ["onnx"])
    assert [path.stem for path in written] == ["tokens", "decoder", "encoder", "joiner"]
    [found] = onnxruntime.InferenceSession(tmp_path / "decoder.onnx").run(None, {"y": [[4]]})
    np.testing.assert_allclose(found, head.predict(torch.tensor([[4]])).detach(), atol=1e-5)
    with pytest.raises(UserError, match="is not causal, so it cannot stream"):
        export_model(tmp_path / "in.pt", tmp_path, ["onnx"], chunk_limits=(16, None))


@pytest.mark.slow
def test_a_live_step_that_loses_its_caches_is_refused(tmp_path, monkeypatch):
    saved(tmp_path / "in.pt", **CAUSAL_ZIPFORMER)
    next_state = Past.next_state
    monkeypatch.setattr(Past, "next_state", lambda *arguments: 0 * next_state(*arguments))
    with pytest.raises(UserError, match="differ from torch's"):
        export_model(tmp_path / "in.pt", tmp_path / "out", ["onnx"], chunk_limits=(8, 8))
    assert not (tmp_path / "out").exists()


def test_a_model_that_tracing_gets_wrong_is_refused(tmp_path, monkeypatch):
    forward = Conformer.forward

    def branching(self, features, lengths):
        return forward(self, features * (2 if features.size(1) > 100 else 1), lengths)

    saved(tmp_path / "in.pt")
    monkeypatch.setattr(Conformer, "forward", branching)
    with pytest.raises(UserError, match="differ from torch's"):
        export_model(tmp_path / "in.pt", tmp_path / "out", ["onnx"])
    assert not (tmp_path / "out").exists()


def test_safetensors_hold_only_weights_and_show_damage(tmp_path):
    saved(tmp_path / "in.pt")
    path = export_model(tmp_path / "in.pt", tmp_path, ["safetensors"])[-1]
    assert "optimizer" not in load_checkpoint(path)
    data = path.read_bytes()
    for damaged in (data[:-9], data[:40], data[:-1] + bytes([data[-1] ^ 1])):
        path.write_bytes(damaged)
        with pytest.raises(DamagedCheckpoint):
            load_checkpoint(path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format safetensors --int8 true", "Add onnx"),
        ("--format safetensors --chunk-size 16", "Add onnx"),
        ("--format safetensors,huggingface", "one at a time"),
        ("--output model.onnx", "must be a folder"),
        ("--checkpoint gone.pt", "no such checkpoint"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(UserError, match=message):
        export.main(flags.split())
