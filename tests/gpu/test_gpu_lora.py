"""LoRA and the starting model's validation, with the fast paths."""

import pytest

from helpers import decode_here, last_checkpoint, train_here
from nunatak.files import read_records
from nunatak.tasks.asr.task import AsrTask
from support.fast_paths import count_replays
from support.whispers import save_whisper

pytestmark = [pytest.mark.slow, pytest.mark.simulated_gpu]

LORA = ["--use-lora", "true", "--max-steps", 3, "--num-buckets", 1]


def assert_adapters_trained(exp):
    assert "--cuda-graphs" in (exp / "log/log-train-rank-0.txt").read_text()
    weights = last_checkpoint(exp)["model"]
    assert all(tensor.any() for name, tensor in weights.items() if ".lora_b." in name)


def test_adapters_and_new_heads_pass_the_trial_and_train_from_graphs(work, trained):
    flags = ["--init-from", trained / "exp/epoch-10.pt", *LORA]
    replays = count_replays()
    assert train_here(work, *flags, "--tokenizer", "char", "--optimizer", "muon") == 0
    assert len(replays) >= 2 * 3  # each batch, and each of Muon's updates
    assert_adapters_trained(work / "exp")
    assert read_records(work / "exp/metrics.jsonl")[0]["valid_wer"] < 50
    AsrTask.from_checkpoint(work / "exp/best-valid-error.pt")


def test_whispers_adapters_train_from_graphs_and_decode(work, tmp_path, private_cache):
    model, replays = save_whisper(tmp_path / "model", max_tokens=64), count_replays()
    assert train_here(work, "--init-from", model, *LORA) == 0
    assert len(replays) >= 3
    assert_adapters_trained(work / "exp")
    assert last_checkpoint(work / "exp")["model"]["encoder.trained_frames"] > 0
    assert decode_here(work, "--test-sets", "dev-clean-2", "--num-workers", 0, "--iter", 3) == 0
