"""What each rank does around a recipe's `build`: seed it, check what it built, and train."""

import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from nunatak.config import Flags, Settings, flag, options_of
from nunatak.data.run import Run
from nunatak.errors import UserError
from nunatak.models.asr.assembly import SkipInit
from nunatak.models.pretrained.hub_files import hub_name
from nunatak.recipe import asr_flags
from nunatak.recipe.finetune import load_starting_model, needs_weights
from nunatak.recipe.scripts import make_run
from nunatak.recipe.task_spec import task_of
from nunatak.runtime.ranks.group import Group
from nunatak.tasks.asr.flags import OPTIONAL_PARTS
from nunatak.training.checkpointing.resume import kept_optimizer
from nunatak.training.config import InitConfig
from nunatak.training.loop import Trainer
from nunatak.training.optim.config import OptimizerConfig, ScheduleConfig

logger = logging.getLogger(__name__)

Build = Callable[[Run], Trainer]


def _with(run: Run, values: Flags) -> Run:
    return replace(run, settings=Settings(run.settings.groups, *run.settings.layers, values))


def _rebuild(
    same_run: Callable[[Group], Run], build: Build, options: Sequence[type], group: Group
) -> Trainer:
    return build_trainer(same_run(group), build, options)


def build_trainer(run: Run, build: Build, options: Sequence[type] = ()) -> Trainer:
    """Call `build`, and refuse a flag for any part that the recipe has replaced with its own."""
    task = task_of(type(run.data_module))
    run = _with(run, task.corpus_values(run))
    alone = _with(run, {"num_workers": 0}).settings
    same_run = functools.partial(make_run, type(run.data_module), alone, run.flags)
    run = replace(run, rebuild=functools.partial(_rebuild, same_run, build, options))
    if (init := run[InitConfig]).init_from:
        start = load_starting_model(
            init.init_from, init.init_modules, lazily=not needs_weights(run)
        )
        run = replace(run, starting_model=start)
        run.options_read.update(options_of(asr_flags.MODEL_GROUPS))  # They were checked against it.
    torch.manual_seed(run.seed)
    with nullcontext() if needs_weights(run) else SkipInit():
        trainer = build(run)
    groups = [*task.groups, OptimizerConfig, ScheduleConfig, *options]
    given = run.flags.keys() & options_of(groups)
    if unread := sorted(given - run.options_read - {*OPTIONAL_PARTS}):
        raise UserError(
            f"{flag(unread[0])} has no effect, because {run.recipe / 'train.py'} builds nothing "
            "that reads it. Leave it out."
        )
    return trainer


def train(run: Run, build: Build, options: Sequence[type]) -> int:
    """A resumed run keeps its optimiser and the commit of its Hub model.

    Perhaps only rank 0 sees exp/, so it broadcasts those.
    """
    start = run.settings[InitConfig].init_from
    if pinned := run.group.broadcast(start and hub_name(start)):
        run = _with(run, {"init_from": Path(pinned).absolute()})
    kept = kept_optimizer(run.settings, run.folders.exp) if run.group.is_leader else {}
    kept = run.group.broadcast(kept)
    trainer = build_trainer(_with(run, kept), build, options)
    if kept and trainer.checkpoints.would_restart():
        del trainer
        trainer = build_trainer(run, build, options)
    elif kept:
        logger.info(f"The run keeps the optimiser that it began with, {kept['optimizer']}.")
    status = trainer.run()
    if not status and run.group.is_leader:
        task_of(type(run.data_module)).after_training(trainer)
    return status
