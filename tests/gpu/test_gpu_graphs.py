"""Replayed graphs against the plain step on the same device."""

from dataclasses import replace

import pytest
import torch

from helpers import same_weights, train_here
from nunatak.data.batching.plan import FILLER_BATCH
from nunatak.training.speed import choice, cuda_graphs
from support.fast_paths import (
    SHAPES,
    count_replays,
    make_batch,
    make_stepper,
    make_task,
    take_steps,
)
from support.small_models import (
    CAUSAL_ZIPFORMER,
    FASTCONFORMER,
    LIVE,
    TRANSDUCER,
    ZIPFORMER,
    case_name,
)

# A real GPU sums in another order each time. test_gpu_step.py compares its steps more loosely.
pytestmark = pytest.mark.simulated_gpu
GRAPHS = {"device": "cuda", "cuda_graphs": True}


def assert_same_steps(fast, plain):
    torch.testing.assert_close(fast, plain, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"att_rate": 0.3},
        {"model": "sc_ctc", "cr_ctc": True},
        {"model": "deepspeech2"},
        FASTCONFORMER,
        TRANSDUCER,
        LIVE,
    ],
    ids=case_name,
)
def test_replay_gives_the_plain_losses_and_gradients(model):
    first, second = ([make_batch(shape, seed) for shape in SHAPES] for seed in (1, 2))
    steps = [[first[1], first[0]], [second[0]], [second[1], make_batch(FILLER_BATCH.shape, 3, 0)]]
    replays = count_replays()
    fast = take_steps(make_task(**model), steps, **GRAPHS)
    assert len(replays) == 4  # the filler has no graph
    assert_same_steps(fast, take_steps(make_task(**model), steps, device="cuda"))


def test_transcript_wider_than_the_graph_runs_plainly():
    batch, replays = make_batch(SHAPES[1], 1), count_replays()
    steps = [[replace(batch, tokens=torch.nn.functional.pad(batch.tokens, (0, 40)))]]
    fast = take_steps(make_task(att_rate=0.3), steps, **GRAPHS)
    assert not replays
    assert_same_steps(fast, take_steps(make_task(att_rate=0.3), steps))


def test_replayed_dropout_follows_the_seed_of_the_batch():
    steps = [[make_batch(SHAPES[0], 1)]] * 2
    fast = take_steps(make_task(dropout=0.3), steps, lr=0, **GRAPHS)
    assert fast[0]["figures"][0] != fast[1]["figures"][0]
    assert_same_steps(fast, take_steps(make_task(dropout=0.3), steps, lr=0))


@pytest.mark.slow
def test_a_zipformers_replay_draws_anew_and_follows_its_schedules():
    """The graph is captured at step 0, and must still give the regularisers of a later step."""
    options = CAUSAL_ZIPFORMER | {"chunk_size": (4, 8, -1), "regularizer_steps": 4, "dropout": 0.1}
    options |= TRANSDUCER | {"balancers": True}
    batch, figures, replays = make_batch(SHAPES[0], 1), {}, count_replays()
    for has_graphs in (True, False):
        task = make_task(**options)
        stepper, figures[has_graphs] = make_stepper(task, "cuda", cuda_graphs=has_graphs), []
        for step, seed in ((0, 1), (0, 2), (9, 2)):
            task.step.fill_(step)
            figures[has_graphs].append(stepper.step([batch], [(seed,)], task.counts(batch), 0))
    assert len(replays) == len({float(each[0]) for each in figures[True]}) == 3
    assert_same_steps(*([each.cpu() for each in figures[key]] for key in figures))


def test_replay_under_bf16_sees_the_new_weights():
    steps, how = [[make_batch(SHAPES[0], 1)]] * 2, {"precision": "bf16", "kernels": ["ctc"]}
    fast = take_steps(make_task(), steps, **how, **GRAPHS)
    assert_same_steps(fast, take_steps(make_task(), steps, **how, device="cuda"))


@pytest.mark.parametrize("optimizer", ["muon", "scaled-adam"])
def test_a_replayed_optimiser_follows_rates_skips_and_changed_settings(optimizer):
    """Ranks with and without this graph must keep the same weights, to the last bit."""
    batch, weights, replays = make_batch(SHAPES[0], 1), [], count_replays()
    spoiled = replace(batch, features=batch.features * torch.nan)
    for replays_optimizer in (True, False):
        task = make_task()
        stepper = make_stepper(task, **GRAPHS, optimizer=optimizer)
        if not replays_optimizer:
            stepper.updater.optimizer.use_graph(None)
        for number, each in enumerate([batch, spoiled, batch, batch, batch, batch], 1):
            if number == 6:
                stepper.updater.optimizer.param_groups[0] |= {"momentum": 0.5, "eps": 0.1}
            stepper.step([each], [(number,)], task.counts(batch), 0.01 / number)
        weights.append(task.cpu().state_dict())
    assert len(replays) == 2 * 6 + 5
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert not torch.equal(
        *(w["model.output.weight"] for w in (weights[0], make_task().state_dict()))
    )


@pytest.mark.slow
def test_the_pool_hardly_outgrows_the_peak(monkeypatch):
    sizes, share = {}, cuda_graphs.POOL_OVER_PEAK
    batches = [make_batch(shape, 0) for shape in [(9, 140), (8, 160), (7, 190), (6, 230)]]
    for first_block in (share, 0):
        monkeypatch.setattr(cuda_graphs, "POOL_OVER_PEAK", first_block)
        stepper = make_stepper(make_task(**ZIPFORMER), **GRAPHS, batches=batches)
        sizes[first_block] = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        stepper.drop_graphs("the test is over")
    assert sizes[share] < 0.9 * sizes[0], sizes


@pytest.mark.slow
def test_resume_with_graphs_is_exact(work, monkeypatch):
    monkeypatch.setattr(choice, "_try_paths", lambda wanted, *_: wanted.taken[:-1])
    flags = ["--att-rate", 0.3, "--max-steps", 6, "--valid-interval", 2, "--optimizer", "muon"]
    replays = count_replays()
    assert train_here(work, *flags, "--exp-dir", work / "unbroken", "--save-every-n", 3) == 0
    assert len(replays) >= 2 * 6
    (work / "exp").mkdir()
    (work / "unbroken/checkpoint-3.pt").rename(work / "exp/checkpoint-3.pt")
    assert train_here(work, *flags) == 0
    assert same_weights(work / "exp", work / "unbroken")
