"""LoRA and the starting model's validation, with the fast paths."""

import pytest

from helpers import last_checkpoint, train_here
from nunatak.files import read_records
from nunatak.tasks.asr.task import AsrTask
from support.fast_paths import count_replays


@pytest.mark.slow
@pytest.mark.simulated_gpu
def test_adapters_pass_the_trial_and_train_from_graphs(work, trained):
    flags = ["--init-from", trained / "exp/epoch-10.pt", "--use-lora", "true", "--max-steps", 3]
    flags += ["--tokenizer", "char", "--optimizer", "muon", "--max-duration", "auto"]
    replays = count_replays()
    assert train_here(work, *flags, "--num-buckets", 1) == 0
    assert "--cuda-graphs" in (work / "exp/log/log-train-rank-0.txt").read_text()
    assert len(replays) >= 2 * 3  # each batch, and each of Muon's updates
    weights = last_checkpoint(work / "exp")["model"]
    assert all(tensor.any() for name, tensor in weights.items() if ".lora_b." in name)
    assert read_records(work / "exp/metrics.jsonl")[0]["valid_wer"] < 50
    AsrTask.from_checkpoint(work / "exp/best-valid-error.pt")
