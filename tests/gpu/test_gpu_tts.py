"""Text-to-speech on a GPU. See tools/gpu_checks.sh."""

import numpy as np
import pytest
import torch

from nunatak.inference.synthesis.config import SynthesisConfig
from nunatak.inference.synthesis.voice import Voice
from support.fast_paths import SHAPES, make_batch, take_steps
from support.tts_helpers import make_tts_task, save_task


@pytest.mark.parametrize(
    ("how", "share"),
    [({}, 1e-3), ({"precision": "auto"}, 0.1), ({"cuda_graphs": True}, 1e-3)],
    ids=str,
)
def test_step_follows_the_cpu(how, share, caplog):
    steps = [[make_batch(shape, 1)] for shape in SHAPES]
    there, here = (
        take_steps(make_tts_task(), steps, device="cuda", **how),
        take_steps(make_tts_task(), steps),
    )
    assert "Training without" not in caplog.text
    torch.testing.assert_close(there[-1]["figures"], here[-1]["figures"], rtol=share, atol=0)


def test_preview_and_synthesis(tmp_path):
    task = make_tts_task(prenet_dropout=0.5).eval().cuda()
    with torch.no_grad():
        preview = task.preview(make_batch(SHAPES[0], 1, tokens=1).to(torch.device("cuda")))
    assert np.isfinite(preview["audio"].samples).all()
    path, frames = save_task(task, tmp_path / "model.pt"), []
    for device in ("cuda", "cpu"):
        voice = Voice(
            path, SynthesisConfig(gate_threshold=1, use_prenet_dropout=True, device=device)
        )
        spoken = voice.speak([voice.tokens(text, "") for text in ("a fox", "the lazy dog")])
        frames.append(np.concatenate([speech.mel for _, speech in spoken]))
    np.testing.assert_allclose(*frames, atol=1e-2)
