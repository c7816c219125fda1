"""What each rank does around a recipe's `build`: seed it, check what it built, and train."""

import functools
import logging
import math
from collections.abc import Callable, Sequence

import torch

from nunatak.config import Settings, flag, options_of
from nunatak.data.run import Run
from nunatak.errors import UserError
from nunatak.recipe import asr_flags, tts_flags
from nunatak.recipe.finetune import load_starting_model
from nunatak.recipe.scripts import make_run
from nunatak.runtime.ranks.group import Group
from nunatak.tasks.asr.flags import OPTIONAL_PARTS
from nunatak.tasks.asr.task import AsrTask
from nunatak.training.config import InitConfig
from nunatak.training.loop import Trainer

logger = logging.getLogger(__name__)

Build = Callable[[Run], Trainer]
_SMALL_CORPUS_HOURS = 50
_HIGH_ERROR_RATE = 30  # This is in per cent.


def _rebuild(
    same_run: Callable[[Group], Run], build: Build, options: Sequence[type], group: Group
) -> Trainer:
    return build_trainer(same_run(group), build, options)


def build_trainer(run: Run, build: Build, options: Sequence[type] = ()) -> Trainer:
    """Call `build`, and refuse a flag for any part that the recipe has replaced with its own."""
    alone = Settings(run.settings.groups, *run.settings.layers, {"num_workers": 0})
    same_run = functools.partial(make_run, type(run.data_module), alone, run.flags)
    run.rebuild = functools.partial(_rebuild, same_run, build, options)
    if init_from := run[InitConfig].init_from:
        run.starting_model = load_starting_model(init_from)
        run.options_read.update(options_of(asr_flags.MODEL_GROUPS))  # They were checked against it.
    torch.manual_seed(run.seed)
    trainer = build(run)
    groups = [*asr_flags.RECIPE_GROUPS, *tts_flags.RECIPE_GROUPS, *options]
    if unread := sorted(
        (run.flags.keys() & options_of(groups)) - run.options_read - {*OPTIONAL_PARTS}
    ):
        raise UserError(
            f"{flag(unread[0])} has no effect, because {run.recipe / 'train.py'} builds nothing "
            "that reads it. Leave it out."
        )
    return trainer


def train(run: Run, build: Build, options: Sequence[type]) -> int:
    trainer = build_trainer(run, build, options)
    status = trainer.run()
    if not status and isinstance(trainer.task, AsrTask) and not run[InitConfig].init_from:
        _suggest_fine_tuning(trainer)
    return status


def _suggest_fine_tuning(trainer: Trainer) -> None:
    hours = trainer.data.num_frames / trainer.data.frames_per_second / 3600
    if hours < _SMALL_CORPUS_HOURS and _HIGH_ERROR_RATE < trainer.best_valid_error < math.inf:
        logger.info(
            f"The best {trainer.task.metric.upper()} on dev is {trainer.best_valid_error:.0f} %, "
            f"and {hours:.2g} hours of speech are few to learn from scratch. Try starting from a "
            "multilingual encoder: give train.py --init-from openai/whisper-tiny and a new "
            "--exp-dir. See docs/fine-tuning.md."
        )
