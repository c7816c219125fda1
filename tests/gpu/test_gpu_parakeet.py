"""A pretrained Parakeet on the GPU: decoding, and fine-tuning on the fast paths."""

import numpy as np
import pytest
import torch

from helpers import ROOT, last_checkpoint, run, train_flags
from nunatak import Recognizer
from nunatak.inference.export.folder import export_model
from support.parakeet_models import save_parakeet


@pytest.mark.parametrize(("precision", "share"), [("fp32", 1e-3), ("bf16", 0.3), ("fp16", 0.05)])
def test_a_padded_batch_decodes_as_on_the_cpu(tmp_path, precision, share):
    save_parakeet(tmp_path / "model")
    rng = np.random.default_rng(0)
    recordings = [rng.normal(0, 0.1, size).astype(np.float32) for size in (20000, 3000)]
    found, wanted = (
        (model := Recognizer(tmp_path / "model", device=device, precision=precision)._search.model)
        .encode(model.batch(recordings))
        .slice(1)["log_probs"][0, :, 3:]
        for device, precision in (("cuda", precision), ("cpu", "fp32"))
    )
    assert torch.cuda.max_memory_allocated()
    assert (found.cpu() - wanted).norm() < share * (wanted - wanted.mean(dim=0)).norm()


@pytest.mark.slow
def test_fine_tuning_replays_graphs_and_exports(work, tmp_path):
    save_parakeet(tmp_path / "model")
    flags = ["--init-from", tmp_path / "model", "--max-steps", 3, "--device-features", "true"]
    output = run(ROOT / "egs/librispeech/ASR/train.py", *train_flags(work, *flags))
    assert "on cuda" in output and "Captured graphs" in output
    assert "Training without" not in output
    assert all(t.isfinite().all() for t in last_checkpoint(work / "exp")["model"].values())
    export_model(work / "exp/checkpoint-3.pt", tmp_path / "out", ["huggingface"])
    assert Recognizer(tmp_path / "out").transcribe(np.zeros(8000, np.float32), 16000).duration
