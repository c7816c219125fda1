"""The running average of the weights, and the choice of the weights that are decoded."""

import shutil

import pytest
import torch

from helpers import decode_here, last_checkpoint, train_here
from nunatak.files import read_records
from nunatak.runtime.checkpoints.average import averaged_weights
from nunatak.runtime.checkpoints.file import load_checkpoint, save_checkpoint
from nunatak.training.average import RunningAverage

EVERY_STEP = ["--average-period", 1, "--save-every-n", 1, "--keep-last-k", 99, "--num-epochs", 3]
NAME = "output.weight"


@pytest.fixture(scope="module")
def exp(build_once, prepared):
    def build(folder):
        assert train_here(shutil.copytree(prepared, folder), *EVERY_STEP) == 0

    return build_once("average", build) / "exp"


def mean_over_epochs(exp, first, last):
    start, end = (load_checkpoint(exp / f"epoch-{n}.pt")["step"] for n in (first - 1, last))
    steps = [load_checkpoint(exp / f"checkpoint-{n}.pt") for n in range(start + 1, end + 1)]
    return torch.stack([state["model"][NAME] for state in steps]).mean(dim=0)


def test_an_epochs_average_is_the_mean_over_its_steps(exp):
    found = averaged_weights(load_checkpoint(exp / "epoch-2.pt"))[NAME]
    torch.testing.assert_close(found, mean_over_epochs(exp, 2, 2))


def test_avg_joins_the_averages_of_several_epochs(exp, work):
    shutil.copytree(exp, work / "exp")
    flags = ["--epoch", 3, "--avg", 2, "--num-workers", 0, "--test-sets", "test-clean"]
    for choice in ("true", "false"):
        assert decode_here(work, *flags, "--use-averaged-model", choice) == 0
    found = averaged_weights(load_checkpoint(work / "exp/epoch-3-avg-2.pt"))[NAME]
    torch.testing.assert_close(found, mean_over_epochs(exp, 2, 3))
    averaged, plain = read_records(work / "exp/results.jsonl")
    assert averaged["recogs"] != plain["recogs"]


def test_a_resumed_run_has_the_same_average(exp, work):
    (work / "exp").mkdir()
    last = last_checkpoint(exp)
    shutil.copy(exp / f"checkpoint-{last['step'] - 2}.pt", work / "exp")
    assert train_here(work, *EVERY_STEP) == 0
    found, wanted = last_checkpoint(work / "exp")["average"], last["average"]
    assert found["count"] == wanted["count"] > 2
    torch.testing.assert_close(found["weights"], wanted["weights"], rtol=0, atol=0)


def test_the_average_leaves_training_alone(exp, work):
    assert train_here(work, *EVERY_STEP, "--average-period", 0) == 0
    state = last_checkpoint(work / "exp")
    assert torch.equal(state["model"][NAME], last_checkpoint(exp)["model"][NAME])
    assert "holds no running average" in decode_here(work, "--use-averaged-model", "true")


def test_the_best_file_has_the_lowest_dev_error_rate_of_either_weights(trained):
    scores = {
        (record[f"{kind}_wer"], record[f"{kind}_loss"]): (record["step"], kind != "valid")
        for record in read_records(trained / "exp/metrics.jsonl")
        for kind in ("valid", "valid_averaged")
        if f"{kind}_wer" in record
    }
    best = load_checkpoint(trained / "exp/best-valid-error.pt")
    assert (best["step"], best["prefers_average"]) == scores[min(scores)]
    assert {averaged for _, averaged in scores.values()} == {False, True}


@pytest.mark.slow
def test_decoding_follows_dev_unless_it_is_told(trained_copy):
    path = trained_copy / "exp/best-valid-error.pt"
    state = load_checkpoint(path)
    state["average"]["weights"][NAME] = torch.zeros_like(state["model"][NAME])

    def is_good(prefers_average, *flags):
        save_checkpoint(path, state | {"prefers_average": prefers_average})
        assert decode_here(trained_copy, "--num-workers", 0, *flags) == 0
        return read_records(trained_copy / "exp/results.jsonl")[-1]["error_rate"] < 50

    assert is_good(False) and is_good(True, "--use-averaged-model", "false")
    assert not is_good(True) and not is_good(False, "--use-averaged-model", "true")


def test_tied_weights_take_the_mean_and_get_their_own_back():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    model[1].weight = model[0].weight
    average = RunningAverage(model)
    for value in (1.0, 3.0):
        torch.nn.init.constant_(model[0].weight, value)
        average.add()
    with average.applied():
        assert model[1].weight.item() == 2
    assert model[1].weight.item() == 3
