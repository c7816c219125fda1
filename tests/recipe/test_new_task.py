"""docs/reference/new-task.md: a text task in a recipe's folder, with no edit to the library."""

import math
import shutil
import sys

import pytest
import torch

from forked import Ranks
from helpers import cuts_by_epoch, last_checkpoint, run, same_weights
from nunatak.data.batching.plan import sorted_batches
from nunatak.errors import UserError
from nunatak.files import read_records
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.tasks.base import Task
from nunatak.tasks.loading import load_task
from support.text_task import PAGE, SMALL, train, write_recipe

FLAGS = [*SMALL, "--max-chars", 150, "--save-every-n", 3, "--log-cut-ids", "true"]


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(write_recipe(tmp_path / "LM", monkeypatch))
    return tmp_path / "LM"


def test_its_help_has_its_own_flags_and_none_for_audio(recipe):
    output = run(sys.executable, "-X", "importtime", recipe / "train.py", "--help")
    assert "--hidden-dim" in output and "(default: 0.01)" in output and " torch\n" not in output
    assert "unknown flag --max-duration" in train(recipe, "--max-duration", 10)
    assert "--lang-dir has no effect with the task char-lm" in train(recipe, "--lang-dir", "x")


def test_it_trains_reports_loads_and_resumes_exactly(recipe):
    exp, again = recipe / "exp", recipe / "again"
    assert train(recipe, *FLAGS) == 0
    first, last = (r for r in read_records(exp / "metrics.jsonl") if "valid_loss" in r)
    assert last["valid_perplexity"] == pytest.approx(math.exp(last["valid_loss"]))
    assert last["valid_perplexity"] < first["valid_perplexity"]
    assert last["valid_lines"] == 9 and last["chars_per_s"] > 0
    page = (exp / "report.html").read_text()
    assert 'alt="Validation perplexity' in page and 'alt="Chars per second' in page
    log = (exp / "log/log-train-rank-0.txt").read_text().replace(str(recipe), "")
    assert "61 lines" in log and "audio" not in log and "cuts" not in log

    names = {}
    exec(PAGE.split("```python\n")[-1].partition("```")[0], names)
    task, dev = names["task"], sys.modules["char_lm"].Lines(recipe / "data/dev.txt")
    batch = dev[sorted_batches(dev.lengths, 1000)[0]]
    best = min(last["valid_loss"], last.get("valid_averaged_loss", math.inf))
    assert task(batch)["nll"].item() / batch.size == pytest.approx(best, rel=1e-4)
    path = exp / "best-valid-error.pt"
    with pytest.raises(UserError, match="would run that code"):
        load_task(load_checkpoint(path), path, Task)

    again.mkdir()
    shutil.copy(exp / "epoch-1.pt", again)
    assert "--hidden-dim 8 (was 16)" in train(
        recipe, *FLAGS[2:], "--hidden-dim", 8, "--exp-dir", again
    )
    assert train(recipe, *FLAGS, "--exp-dir", again) == 0
    assert same_weights(exp, again)


@pytest.mark.slow
def test_two_ranks_share_each_epoch_and_match_one_rank_that_accumulates(recipe):
    flags = [*FLAGS, "--config", "small", "--optimizer", "sgd", "--keep-last-k", 9]
    Ranks(recipe, *flags, recipe=recipe).succeed()
    for ids in cuts_by_epoch(recipe / "exp").values():
        assert sorted(ids) == sorted(f"line-{number}" for number in range(61))
    (one := recipe / "one").mkdir()
    shutil.copy(recipe / "exp/checkpoint-3.pt", one)  # within the first epoch
    assert train(recipe, *flags, "--exp-dir", one, "--accum-grad", 2) == 0
    torch.testing.assert_close(*(last_checkpoint(exp)["model"] for exp in (one, recipe / "exp")))


def test_a_data_module_must_name_a_task(recipe):
    path = recipe / "text_datamodule.py"
    path.write_text(path.read_text().partition("    task = ")[0] + '    task = "lm"\n')
    assert "TextDataModule.task is 'lm'. Set it to a nunatak.TaskSpec" in train(recipe)


def test_lines_that_fit_no_batch_and_an_empty_file_are_refused(recipe):
    assert "too long for --max-chars 20. Split them, or raise it to 2" in train(
        recipe, *SMALL, "--max-chars", 20
    )
    (recipe / "data/train.txt").write_text("\n")
    assert "an epoch would have no lines" in train(recipe, *SMALL)
