"""Both language models take the fast paths."""

import pytest

from nunatak.files import read_records
from support.fast_paths import count_replays
from support.lm_training import train_lm, write_text


@pytest.mark.slow
@pytest.mark.simulated_gpu
@pytest.mark.parametrize("kind", ["rnn", "transformer"])
def test_an_lm_passes_the_trial_finds_its_batch_size_and_replays_graphs(work, kind):
    text, replays = write_text(work / "text.txt"), count_replays()
    assert train_lm(work, "--lm-text", text, "--lm-type", kind, "--max-tokens", "auto") == 0
    log = (work / "exp-lm/log/log-train-rank-0.txt").read_text()
    assert "Training with --cuda-graphs, --overlap-copies. In the trial" in log
    assert "--max-tokens auto is" in log
    first, *_, last = read_records(work / "exp-lm/metrics.jsonl")
    assert len(replays) >= last["step"] and last["valid_loss"] < first["loss"]
