"""The text task of docs/reference/new-task.md takes the fast paths that speech takes."""

import re

import pytest

from nunatak.files import read_records
from support.fast_paths import count_replays
from support.text_task import SMALL, train, write_recipe


@pytest.mark.slow
@pytest.mark.simulated_gpu
def test_it_passes_the_trial_finds_its_batch_size_and_replays_graphs(tmp_path, monkeypatch):
    recipe, replays = write_recipe(tmp_path / "LM", monkeypatch), count_replays()
    assert train(recipe, *SMALL, "--max-chars", "auto") == 0
    log = (recipe / "exp/log/log-train-rank-0.txt").read_text()
    assert "Training with --cuda-graphs, --overlap-copies. In the trial" in log
    assert re.search(r"--max-chars auto is \d+ chars", log)
    first, *_, last = read_records(recipe / "exp/metrics.jsonl")
    assert len(replays) >= last["step"] and last["valid_loss"] < first["loss"]
