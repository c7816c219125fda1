#!/usr/bin/env python3
"""Count the operators, host syncs and bytes moved of a training step and of each search.

Counts do not depend on the machine, so they can guide tuning on the simulated GPU:

    tests/simulated_gpu/run tools/benchmarks/operators.py --configs medium --top 20

Views count as no operator. Bytes are the sum of all operands and results, so they ignore caches.
Steps are counted uncompiled, on one cut and on two, and scaled to the batch: bytes grow linearly.
"""

import functools
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nunatak.audio.io import read_audio
from nunatak.config import Parser, Settings, option
from nunatak.data.batching.config import LoaderConfig
from nunatak.decoding.choice import choose_methods, open_search
from nunatak.decoding.config import SearchFolders
from nunatak.decoding.model import AcousticModel
from nunatak.dist import Placement, pick_device
from nunatak.errors import UserError, report_errors
from nunatak.files import cache_folder
from nunatak.models import kernels
from nunatak.recipe.synthetic_step import random_batch, settings_of, untrained_task
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.group import Group
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.loading import load_task
from nunatak.training.optim.config import OptimizerConfig
from nunatak.training.optim.optimizers import make_optimizer
from nunatak.training.speed.paths import GRAPHS, FastPaths
from nunatak.training.stepper import Stepper

VOCABULARY = 500
METHODS = {
    "ctc": ("ctc-decoding", "ctc-beam-search"),
    "transducer": ("greedy_search", "modified_beam_search"),
}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(frozen=True)
class Options:
    """Benchmark."""

    configs: tuple[str, ...] = option((), "Configs whose training step is counted.")
    use_transducer: bool = option(False, "Use RNN-T in place of CTC.")
    optimizers: tuple[str, ...] = option((), "Optimisers to count (default: the config's).")
    cut_seconds: float = option(12.0, "Cut duration, in seconds.", at_least=1)
    top: int = option(0, "Also list the N operators that move the most bytes.", at_least=0)
    checkpoint: Path | None = option(None, "Checkpoint whose decoding methods are counted.")
    audio_dir: Path | None = option(None, "Folder of recordings, decoded as one batch.")


def _bytes(tensor: Tensor) -> int:
    """An axis that is only broadcast is read once."""
    sizes = [size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step]
    return torch.Size(sizes).numel() * tensor.element_size()


class Counts(TorchDispatchMode):
    """What `work` asks of the GPU."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__()
        self.operators, self.bytes = 0, Counter[str]()
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught, self:
            warnings.simplefilter("always")
            work()
        torch.cuda.set_sync_debug_mode("default")
        self.syncs = sum("synchronizing" in str(warning.message) for warning in caught)

    def __torch_dispatch__(
        self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
            with self:  # inference_mode sends these whole, and not as the kernels that they launch.
                return operator._op_dk(_COMPOSITE, *args, **kwargs or {})
        results, name = operator(*args, **kwargs or {}), operator._opname
        tensors = [t for t in tree_leaves((args, kwargs, results)) if isinstance(t, Tensor)]
        is_free = operator.is_view or name == "_unsafe_view" or "empty" in name
        if not is_free and any(tensor.is_cuda for tensor in tensors):
            self.operators += 1
            self.bytes[name] += sum(map(_bytes, tensors))
        return results


def _print(name: str, counts: Counts, size: float) -> None:
    print(f"{name:<52}{counts.operators:>10,}{counts.syncs:>7}{size / 1e9:>10.3f}", flush=True)


def count_step(config: str, options: Options, group: Group) -> None:
    settings = settings_of(config, use_transducer=options.use_transducer)
    task = untrained_task(settings, VOCABULARY)
    batches = [random_batch(task, rows, options.cut_seconds).pin_memory() for rows in (1, 2)]
    short = random_batch(task, 1, 1).pin_memory()

    def start(name: Any, *paths: str) -> Stepper:
        optimizer = make_optimizer(task, OptimizerConfig(optimizer=name))
        taken = FastPaths(taken=(*kernels.offered(task), *paths))
        stepper = Stepper(
            task, optimizer, group, precision=PrecisionConfig(), grad_clip=5, paths=taken
        )
        stepper.warm_up(short)
        stepper.speed_up([short])
        return stepper

    def passes(stepper: Stepper) -> Iterator[Counts]:
        for batch in batches:
            stepper.zero_gradients()
            yield Counts(
                functools.partial(stepper.backward, batch, task.counts(batch), syncs=False)
            )

    one, two = passes(start("sgd"))
    seconds = settings[LoaderConfig].max_duration
    rows = seconds / options.cut_seconds
    sizes = Counter({k: v + round((rows - 2) * (v - one.bytes[k])) for k, v in two.bytes.items()})
    _print(f"{config}: forward and backward, {seconds:g} s", two, sizes.total())
    for name, size in sizes.most_common(options.top):
        print(f"    {name:<65}{size / 1e9:>10.3f}")
    for name in options.optimizers or [settings[OptimizerConfig].optimizer]:
        stepper = start(name)
        stepper.backward(short, task.counts(short), syncs=False)
        plain = Counts(stepper.skip_step)
        _print(f"{config}: {name}", plain, plain.bytes.total())
        step = functools.partial(start(name, GRAPHS).step, [short], [(0,)], task.counts(short), 0)
        graphs = Counts(step)
        _print(f"{config}: whole step with {name}, outside graphs", graphs, graphs.bytes.total())


def count_searches(checkpoint: Path, audio_dir: Path, device: torch.device) -> None:
    task = load_task(load_checkpoint(checkpoint), checkpoint, AsrTask).eval()
    model = AcousticModel(task, checkpoint, device, PrecisionConfig())
    batch = model.batch(
        [read_audio(path, model.sample_rate) for path in sorted(audio_dir.iterdir())]
    )
    for method in (name for head in task.model.heads for name in METHODS.get(head, ())):
        chosen = choose_methods({"method": method}, ["method"])
        search = open_search(model, chosen, SearchFolders(None, cache_folder("graphs")))
        outputs = model.encode(batch, search.reads)
        counts = Counts(functools.partial(search, outputs))
        _print(f"{method}, {int(outputs.lengths.max())} frames", counts, counts.bytes.total())


def main(argv: Sequence[str]) -> None:
    parser = Parser([Options], __doc__)
    options = Settings([Options], parser.read(argv))[Options]
    is_half_given = bool(options.checkpoint) != bool(options.audio_dir)
    if is_half_given or not (options.configs or options.checkpoint):
        raise UserError("give --configs, or --checkpoint with --audio-dir, or all three.")
    group = Group(Placement(), pick_device(Placement(), "cuda"))
    print(f"{torch.cuda.get_device_name():<52}{'operators':>10}{'syncs':>7}{'GB':>10}")
    for config in options.configs:
        count_step(config, options, group)
    if options.checkpoint and options.audio_dir:
        count_searches(options.checkpoint, options.audio_dir, group.device)


if __name__ == "__main__":
    with report_errors():
        main(sys.argv[1:])
