"""Tasks, batches and steppers that compare the fast paths with the eager step, on CPU and GPU."""

from dataclasses import replace

import numpy as np
import torch

from nunatak.data.batching.batch import Example, collate
from nunatak.data.batching.plan import Shape
from nunatak.dist import Placement
from nunatak.models.heads.config import LossConfig
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.group import Group
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.training.optim.config import OptimizerConfig
from nunatak.training.optim.optimizers import make_optimizer
from nunatak.training.speed import choice
from nunatak.training.speed.paths import COMPILE, GRAPHS, FastPaths
from nunatak.training.stepper import Stepper
from support.small_models import make_asr_task

SHAPES = [Shape(6, 52), Shape(3, 100)]
SMALL = {"attention_dim": 32, "nhead": 2, "feedforward_dim": 48, "num_encoder_layers": 2}
SMALL |= {"num_decoder_layers": 1, "cnn_module_kernel": 7, "subsampling_channels": 4}
SMALL |= {"rnn_dim": 8, "num_rnn_layers": 1, "num_cnn_blocks": 1, "cnn_channels": 4, "dropout": 0}


def make_task(cr_ctc=False, join_seconds=0, rnnt_type="regular", **model):
    torch.manual_seed(0)
    tokenizer = CharTokenizer([*SPECIAL_SYMBOLS, *"ABCDEFG"])
    tokenizers = [tokenizer] * (2 if model.get("model") == "hc_ctc" else 1)
    loss = LossConfig(cr_ctc=cr_ctc, join_seconds=join_seconds, rnnt_type=rnnt_type)
    return make_asr_task(tokenizers, loss=loss, **SMALL | model)


def make_batch(shape, seed, cuts=None, tokens=None, inner_levels=0):
    """By default one row is a filler, and the transcripts are shorter than a graph's."""
    rng, shape = np.random.default_rng(seed), Shape(*shape)
    examples = []
    for row in range(max(1, shape.rows - 1) if cuts is None else cuts):
        size = (rng.integers(shape.length - 10, shape.length + 1), 80)
        features = rng.normal(size=size).astype(np.float32)
        ids = rng.integers(3, 10, tokens or rng.integers(1, 4)).tolist()
        examples.append(Example(features, str(row), "A", 1.0, ids, inter_tokens=[ids]))
    batch = collate(examples, shape, 80, inner_levels=inner_levels)
    return replace(batch, second_view=batch.features.flip(2))


def make_stepper(
    task,
    device="cpu",
    precision="fp32",
    cuda_graphs=False,
    compile=False,
    kernels=(),
    optimizer="sgd",
    batches=None,
):
    """A stepper that takes the paths with no trial. A graph brings the loss's kernel with it.

    The optimiser is SGD unless a test names one, because Adam magnifies rounding.
    """
    graph_paths = [*choice.loss_kernels(task), GRAPHS] if cuda_graphs else []
    taken = [*kernels, *graph_paths, *([COMPILE] if compile else [])]
    stepper = Stepper(
        task,
        make_optimizer(task, OptimizerConfig(optimizer=optimizer, lr=1)),
        Group(Placement(), torch.device(device)),
        precision=PrecisionConfig(precision),
        paths=FastPaths(taken=tuple(taken)),
        grad_clip=5,
    )
    levels = len(task.tokenizers) - 1
    stepper.speed_up(batches or [make_batch(s, 0, tokens=9, inner_levels=levels) for s in SHAPES])
    return stepper


def take_steps(task, steps, lr=0.05, **options):
    """Each step's losses, gradient norm and gradients."""
    stepper, results = make_stepper(task, **options), []

    def keep(*_):
        trained = {name: p for name, p in task.named_parameters() if p.requires_grad}
        results.append({name: p.grad.to("cpu", copy=True) for name, p in trained.items()})

    stepper.updater.optimizer.register_step_pre_hook(keep)
    for number, batches in enumerate(steps):
        counts = {k: sum(task.counts(batch)[k] for batch in batches) for k in task.loss_weights}
        figures = stepper.step(batches, [(number, n) for n in range(len(batches))], counts, lr)
        results[-1]["figures"] = figures.cpu()
    return results


def assert_near(steps, plain_steps, share):
    """Kernels differ in how they round, so the gradient is compared as a whole."""
    for step, plain in zip(steps, plain_steps, strict=True):
        torch.testing.assert_close(step["figures"], plain["figures"], rtol=share, atol=0)
        names = sorted(plain.keys() - {"figures"})
        got, wanted = (torch.cat([s[name].flatten() for name in names]) for s in (step, plain))
        assert (got - wanted).norm() < share * wanted.norm()


def count_replays():
    """Return a list that grows with each replay of a graph, for the rest of the process."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(replay(graph))
    return replays
