"""The starting model is validated before the first step, and competes for the best checkpoint."""

import signal

import pytest
import torch

from forked import Ranks
from helpers import RECIPE, decode_here, last_checkpoint, same_weights, train_here
from nunatak.errors import EXIT_UNFINISHED
from nunatak.files import read_records
from nunatak.inference.export.folder import export_model
from nunatak.recipe.find import load_build
from nunatak.runtime.checkpoints.average import averaged_weights
from nunatak.runtime.checkpoints.baseline import is_baseline, read_outcome
from nunatak.runtime.checkpoints.config import WeightsConfig
from nunatak.runtime.checkpoints.file import BEST_NAMES, load_checkpoint
from nunatak.runtime.checkpoints.select import choose_checkpoint
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.base import Start
from nunatak.training.average import RunningAverage
from support import faults

SAME_TOKENS = ["--init-vocabulary", "checkpoint"]
HARMFUL = ["--lr", 0.3, "--max-steps", 3]


@pytest.fixture
def start(trained):
    return trained / "exp/epoch-10.pt"


def is_starting_model(path, start):
    found, wanted = (AsrTask.from_checkpoint(each) for each in (path, start))
    weights = found.model.state_dict()
    return found.tokenizer.symbols == wanted.tokenizer.symbols and all(
        torch.equal(tensor, weights[name]) for name, tensor in wanted.model.state_dict().items()
    )


@pytest.mark.parametrize("tokens", [SAME_TOKENS, ["--tokenizer", "char"]], ids=["same", "new"])
def test_harmful_fine_tuning_hands_back_the_starting_model(work, start, tokens, capfd):
    exp = work / "exp"
    assert train_here(work, "--init-from", start, *tokens, *HARMFUL) == 0
    first, *_, last = read_records(exp / "metrics.jsonl")
    assert first["step"] == 0 and first["valid_wer"] < 50 < last["valid_wer"]
    verdict = f"The starting model stays the best, with a dev WER of {first['valid_wer']:.2f}%"
    assert verdict in capfd.readouterr().err and verdict in (exp / "report.html").read_text()
    assert is_starting_model(exp / "best-valid-error.pt", start)
    # Losses on other tokens cannot be compared.
    assert is_baseline(load_checkpoint(exp / "best-valid-loss.pt")) == (tokens == SAME_TOKENS)

    sets = ["--test-sets", "dev-clean-2", "--num-workers", 0, "--use-averaged-model", "true"]
    assert decode_here(work, *sets) == 0
    assert "is the starting model" in capfd.readouterr().err
    assert verdict in (exp / "report.html").read_text()
    result = read_records(exp / "results.jsonl")[-1]
    assert result["error_rate"] == pytest.approx(first["valid_wer"], abs=0.01)
    best = choose_checkpoint(exp, WeightsConfig())
    assert is_starting_model(export_model(best, exp / "export", ["safetensors"])[-1], start)
    assert choose_checkpoint(exp, WeightsConfig(iter=3)).name == "iter-3-avg-1.pt"
    assert verdict in capfd.readouterr().err


def test_a_better_model_replaces_it_and_training_keeps_its_bits(work, trained, capfd):
    def without_baseline(run):
        trainer = load_build(RECIPE)(run)
        assert trainer.task.start == Start()
        trainer._baseline = None
        return trainer

    flags = ["--init-from", trained / "exp/epoch-1.pt", *SAME_TOKENS, "--max-steps", 6]
    flags += ["--schedule", "plateau", "--plateau-patience", 0, "--valid-interval", 1]
    assert train_here(work, *flags) == 0
    outcome = read_outcome(work / "exp")
    assert outcome.has_improved and "% before fine-tuning, and" in capfd.readouterr().err
    assert load_checkpoint(work / "exp/best-valid-error.pt")["step"] == outcome.step > 0
    # Each validation is now worse than the baseline, which must not make the plateau decay.
    flags += ["--init-from", trained / "exp/epoch-10.pt", "--lr", 0.1, "--max-steps", 3]
    assert train_here(work, *flags, "--exp-dir", work / "with") == 0
    assert train_here(work, *flags, "--exp-dir", work / "without", build=without_baseline) == 0
    assert read_outcome(work / "with") and not read_outcome(work / "without")
    assert same_weights(work / "with", work / "without")


def test_a_new_main_head_has_no_baseline(work, start):
    flags = ["--use-transducer", "true", "--decoder-dim", 8, "--joiner-dim", 8, "--max-steps", 1]
    assert train_here(work, "--init-from", start, *flags) == 0
    assert [record["step"] for record in read_records(work / "exp/metrics.jsonl")] == [1]


@pytest.mark.slow
def test_two_ranks_validate_it_once_across_stops_and_kills(work, start):
    flags = ["--init-from", start, *SAME_TOKENS, *HARMFUL, "--save-every-n", 2]
    Ranks(work, *flags, "--exp-dir", work / "unbroken").succeed()
    stopped = Ranks(work, *flags, faults={0: faults.signal_in_validation(signal.SIGTERM)})
    assert stopped.wait() == [EXIT_UNFINISHED] * 2 and not any(work.glob("exp/*.pt"))
    validations = []
    for fault in (
        faults.killed_while_saving("best-valid-error.pt", "renamed"),
        faults.signal_at_step(2, signal.SIGKILL),
        faults.signal_at_step(3, signal.SIGKILL),
    ):
        ranks = Ranks(work, *flags, faults={0: fault})
        assert ranks.wait([0]) == [-9]
        validations.append(ranks.output(0).count("Validating the starting model"))
    output = Ranks(work, *flags).succeed()
    assert validations == [1, 0, 0] and "Resuming" in output and "Validating the" not in output
    ours, unbroken = (read_records(work / exp / "metrics.jsonl") for exp in ("exp", "unbroken"))
    assert ours[0] == unbroken[0] and [record["step"] for record in ours] == [0, 1, 2, 3]
    assert same_weights(work / "exp", work / "unbroken")
    assert all(is_starting_model(work / "exp" / name, start) for name in BEST_NAMES)


def test_a_rewind_that_sets_the_best_aside_brings_it_back(work, trained):
    start = trained / "exp/epoch-1.pt"
    flags = ["--init-from", start, *SAME_TOKENS, "--valid-every-n-epochs", 2, "--max-duration", 30]
    assert train_here(work, *flags) == 0
    assert not is_baseline(load_checkpoint(work / "exp/best-valid-loss.pt"))
    assert train_here(work, *flags, "--start-epoch", 2, "--lr", 1) == 0
    assert is_starting_model(work / "exp/best-valid-loss.pt", start)


def test_another_runs_baseline_neither_blocks_nor_outlives_it(work, start, trained):
    assert train_here(work, "--init-from", start, *SAME_TOKENS, *HARMFUL) == 0
    (work / "exp/checkpoint-3.pt").unlink()
    assert train_here(work, "--max-steps", 1) == 0
    assert [record["step"] for record in read_records(work / "exp/metrics.jsonl")] == [1]
    assert last_checkpoint(work / "exp")["baseline"] is None
    assert not any(is_baseline(load_checkpoint(work / "exp" / name)) for name in BEST_NAMES)


def test_a_buffer_that_training_flips_is_unflipped_in_the_baseline(work, start):
    def build(run):
        trainer = load_build(RECIPE)(run)
        model = trainer.task.model
        model.register_buffer("is_tuned", torch.tensor(False))

        def flip(encoder, _inputs):
            model.is_tuned |= encoder.training

        model.encoder.register_forward_pre_hook(flip)
        return trainer

    assert train_here(work, "--init-from", start, *SAME_TOKENS, *HARMFUL, build=build) == 0
    assert not load_checkpoint(work / "exp/best-valid-error.pt")["model"]["is_tuned"]
    assert averaged_weights(last_checkpoint(work / "exp"))["is_tuned"].item() is True


def test_the_running_average_copies_integer_buffers():
    model = torch.nn.BatchNorm1d(2)
    average = RunningAverage(model)
    for _ in range(3):
        model(torch.randn(4, 2))
        average.add()
    state = {"model": model.state_dict(), "average": average.state_dict()}
    assert averaged_weights(state)["num_batches_tracked"] == 3
    assert not torch.equal(averaged_weights(state)["running_mean"], model.running_mean)
