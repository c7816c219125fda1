"""A whole Whisper on the GPU: its searches and word times, and fine-tuning on the fast paths."""

import numpy as np
import pytest
import torch

from helpers import decode_here, last_checkpoint, train_here
from nunatak import Recognizer
from nunatak.inference.export.folder import export_model
from support.fast_paths import count_replays
from support.whispers import CLIPS, as_tuned, talker

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.usefixtures("private_cache")]


@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize("method", ["whisper-greedy-search", "whisper-beam-search"])
def test_it_gives_the_text_and_times_of_the_cpu(tmp_path, is_tuned, method):
    model = talker(tmp_path / "model")
    model = as_tuned(model, ["de"]) if is_tuned else model

    def words(device, precision):
        recognizer = Recognizer(model, device=device, precision=precision, method=method)
        long = np.concatenate([CLIPS[1], np.zeros(25 * 16000, np.float32), CLIPS[0]])
        found = recognizer.transcribe_all([*CLIPS, long], 16000)
        return [[(word.text, word.start, word.end) for word in each.words] for each in found]

    assert words("cuda", "fp32") == words("cpu", "fp32")
    assert torch.cuda.max_memory_allocated()
    assert all(words("cuda", "bf16" if is_tuned else "fp16"))


@pytest.mark.slow
@pytest.mark.parametrize("modules", ["all", "encoder"])
def test_fine_tuning_replays_graphs_decodes_and_exports(work, tmp_path, modules):
    flags = ["--init-from", talker(tmp_path / "model", max_tokens=64), "--init-modules", modules]
    replays = count_replays()
    flags += ["--max-steps", 3, "--num-buckets", 1, "--device-features", "true"]
    assert train_here(work, *flags) == 0
    assert len(replays) >= 3
    assert all(t.isfinite().all() for t in last_checkpoint(work / "exp")["model"].values())
    assert decode_here(work, "--test-sets", "dev-clean-2", "--num-workers", 0, "--iter", 3) == 0
    assert export_model(work / "exp/checkpoint-3.pt", tmp_path / "out", ["safetensors"])
