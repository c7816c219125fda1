"""--iter N --avg K, on a run that saves every step, so that each mean can be checked."""

import pytest
import torch

from nunatak.errors import UserError
from nunatak.runtime.checkpoints.average import averaged_weights
from nunatak.runtime.checkpoints.config import WeightsConfig
from nunatak.runtime.checkpoints.file import load_checkpoint, numbered_checkpoints
from nunatak.runtime.checkpoints.select import choose_checkpoint
from support.lm_training import train_lm, write_text


def test_it_averages_the_last_files_or_every_step_that_they_span(work):
    flags = ["--num-epochs", 4, "--save-every-n", 1, "--keep-last-k", 99, "--average-period", 1]
    flags += ["--save-every-n-epochs", 1]
    assert train_lm(work, "--lm-text", write_text(work / "text.txt"), *flags) == 0
    exp, files = work / "exp-lm", numbered_checkpoints(work / "exp-lm", "checkpoint")
    bias = {step: load_checkpoint(path)["model"]["output_bias"] for step, path in files.items()}
    for step in (step for step in files if step % 3):
        files[step].unlink()

    def chosen(step, count):
        return load_checkpoint(choose_checkpoint(exp, WeightsConfig(iter=step, avg=count)))

    def assert_mean(weights, steps):
        mean = torch.stack([bias[step] for step in steps]).mean(dim=0)
        torch.testing.assert_close(weights["output_bias"], mean, atol=3e-4, rtol=0)

    for count in (1, 2, 3):
        state = chosen(13, count)
        assert_mean(state["model"], range(12, 12 - 3 * count, -3))
        assert_mean(averaged_weights(state), range(12, 12 - 3 * count, -1))
    assert "average" not in chosen(13, 4)  # No checkpoint comes before those four.
    (exp / "epoch-1.pt").unlink()
    assert "average" not in chosen(13, 3)
    with pytest.raises(UserError, match=r"needs 5 checkpoint-STEP.* has 4"):
        chosen(13, 5)
    with pytest.raises(UserError, match="--iter and --epoch"):
        WeightsConfig(iter=3, epoch=1)
