"""For testing fast paths against the plain step, on the CPU and on a GPU."""

import functools
import time
from dataclasses import replace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import faults
from nunatak.batching.batch import Example, collate
from nunatak.batching.plan import Shape
from nunatak.dist import Placement
from nunatak.optim.config import OptimizerConfig
from nunatak.optim.optimizers import make_optimizer
from nunatak.precision import PrecisionConfig
from nunatak.ranks.group import Group
from nunatak.tasks.config import LossConfig
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, CharTokenizer
from nunatak.training import memory
from nunatak.training.speed import choice
from nunatak.training.speed import cuda_graphs as graphs
from nunatak.training.speed.paths import COMPILE, GRAPHS, FastPaths
from nunatak.training.speed.trial import Verdict
from nunatak.training.stepper import Stepper
from small_models import make_asr_task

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
        size = (rng.integers(shape.frames - 10, shape.frames + 1), 80)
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
    stepper.speed_up(make_batch(shape, 0, tokens=9) for shape in SHAPES)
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


class _Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats the same kernels on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, kernel, _types, arguments=(), options=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(kernel.tags):
            raise RuntimeError(f"a capture cannot read a tensor on the host, as {kernel} does")
        result = kernel(*arguments, **(options or {}))
        if not (kernel.is_view or torch.Tag.inplace_view in kernel.tags):
            call = (arguments, options or {}, result)
            self.calls.append((kernel, *tree_map_only(torch.Tensor, lambda x: x.data, call)))
        return result

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for kernel, arguments, options, result in self.calls:
                new = kernel(*arguments, **options)
                for place, values in zip(tree_leaves(result), tree_leaves(new), strict=True):
                    if isinstance(place, torch.Tensor) and place.data_ptr() != values.data_ptr():
                        place.copy_(values)


class TapeRecorder:
    def __init__(self, log=None):
        self.replays, self._log = 0, log

    def __call__(self, works):
        return [self._record(work) for work in works]

    def _record(self, work):
        with _Tape() as tape:
            work()
        return functools.partial(self._replay, tape)

    def _replay(self, tape):
        tape.replay()
        self.replays += 1
        if self._log:
            self._log.write_text(str(self.replays))


class NoTrial:
    """Passes every path at once, for tests of the paths themselves. test_trial.py has the rest."""

    def __init__(self, *_):
        pass

    def judge(self, paths, **_):
        return Verdict(speed=1.0)


def _use_tapes(log, delay):
    choice.Verdicts = NoTrial
    graphs.recorder_for = lambda _: lambda works: time.sleep(delay) or TapeRecorder(log)(works)


def with_tapes(log, delay):
    return functools.partial(_use_tapes, log, delay)


def _limit_memory(*others):
    memory.fails_cleanly, memory.FEWEST_STEPS = lambda _: True, 1
    for fault in others:
        fault()


def with_memory(frames, *others):
    """A device that refuses larger batches, as a GPU does."""
    return functools.partial(_limit_memory, faults.small_memory(frames), *others)
