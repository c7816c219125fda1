"""The `main` function of each of a recipe's scripts.

torch takes seconds to import, so each function reads its flags before it imports the rest.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from nunatak.config import Flags, Settings
from nunatak.data.corpus import AsrDataModule, DataModule
from nunatak.data.run import Folders, Run
from nunatak.data.tts_corpus import TtsDataModule
from nunatak.decoding.choice import recipe_methods
from nunatak.decoding.config import Method
from nunatak.errors import report_errors
from nunatak.inference.synthesis.config import SynthesisConfig, TextConfig
from nunatak.logs import log_to_terminal
from nunatak.recipe import asr_flags, tts_flags
from nunatak.recipe.decode_flags import decode_script
from nunatak.recipe.find import recipe_folder
from nunatak.recipe.task_spec import task_of
from nunatak.runtime.checkpoints.config import WeightsConfig
from nunatak.runtime.config_files import UnknownKey
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.runtime.startup import heavy_imports

if TYPE_CHECKING:
    from nunatak.runtime.ranks.group import Group
    from nunatak.training.loop import Trainer


def parse_train_flags(
    module: type[DataModule],
    description: str | None,
    argv: Sequence[str] | None,
    options: Sequence[type] = (),
) -> tuple[Settings, Flags]:
    task = task_of(module)
    script, others = task.train, task.evaluation.groups if task.evaluation else ()
    parse = functools.partial(script.parse, module, description, argv, own_groups=options)
    try:
        settings, flags = parse(other_groups=others)
    except UnknownKey:  # It may be for a method of decode.py, which is not imported without need.
        settings, flags = parse(other_groups=[*others, *recipe_methods(recipe_folder(module))])
    for group in {*script.groups, *options} - {*asr_flags.MODEL_GROUPS}:
        settings[group]  # Building a group checks its values, before any process starts.
    return settings, flags


def make_run(module: type[DataModule], settings: Settings, flags: Flags, group: "Group") -> Run:
    return Run(
        settings=settings,
        flags=flags,
        data_module=module(settings[module.Options]),
        recipe=recipe_folder(module),
        group=group,
    )


def _on_rank(
    work: Callable[[Run], int],
    module: type[DataModule],
    settings: Settings,
    flags: Flags,
    group: "Group",
) -> int:
    return work(make_run(module, settings, flags, group))


def train_main(
    module: type[DataModule],
    description: str | None = None,
    argv: Sequence[str] | None = None,
    *,
    build: "Callable[[Run], Trainer]",
    options: Sequence[type] = (),
) -> None:
    """Train on the module's corpus as the command line says, then exit.

    Every rank calls `build` to assemble the run. `options` lists the recipe's own dataclasses
    of flags, whose values `build` reads as `run[TheDataclass]`.
    """
    with report_errors():
        log_to_terminal()
        settings, flags = parse_train_flags(module, description, argv, options)
        sys.exit(launch_training(module, settings, flags, build, options))


def launch_training(
    module: type[DataModule],
    settings: Settings,
    flags: Flags,
    build: "Callable[[Run], Trainer]",
    options: Sequence[type] = (),
) -> int:
    """Start or join the ranks, train, and return the exit status."""
    with heavy_imports():
        from nunatak.recipe.train import train
        from nunatak.runtime.ranks.launch import launch

    work = functools.partial(train, build=build, options=options)
    on_rank = functools.partial(_on_rank, work, module, settings, flags)
    return launch(on_rank, settings[LaunchConfig], stops_cleanly=True)


def decode_main(
    module: type[AsrDataModule],
    description: str | None = None,
    argv: Sequence[str] | None = None,
    *,
    train_options: Sequence[type] = (),
    methods: Sequence[type[Method]] = (),
) -> None:
    """Decode the module's corpus as the command line says, then exit.

    `train_options` are train.py's own options, which a config for both scripts may hold.
    `methods` are the recipe's own decoding methods, which --method then offers.
    """
    with report_errors():
        log_to_terminal()
        others = [*train_options, *asr_flags.TRAIN_GROUPS]
        script = decode_script(methods)
        settings, flags = script.parse(module, description, argv, other_groups=others)
        with heavy_imports():
            from nunatak.evaluation.evaluate import evaluate
            from nunatak.recipe.icefall.repeated_flags import check_repeated_flags
            from nunatak.runtime.ranks.launch import launch

        check = functools.partial(check_repeated_flags, flags)
        work = functools.partial(evaluate, methods=methods, check_model=check)
        on_rank = functools.partial(_on_rank, work, module, settings, flags)
        sys.exit(launch(on_rank, settings[LaunchConfig]))


def synthesize_main(
    module: type[TtsDataModule],
    description: str | None = None,
    argv: Sequence[str] | None = None,
    *,
    train_options: Sequence[type] = (),
) -> None:
    """Synthesise the text that the command line gives, or else the corpus's held-out sentences."""
    with report_errors():
        log_to_terminal()
        others = [*train_options, *tts_flags.TRAIN_GROUPS]
        settings, _ = tts_flags.SYNTHESIS_SCRIPT.parse(
            module, description, argv, other_groups=others
        )
        with heavy_imports():
            from nunatak.inference.synthesis.held_out import speak_held_out
            from nunatak.inference.synthesis.user_text import lines_to_speak, speak_lines
            from nunatak.inference.synthesis.voice import Voice
            from nunatak.models.pretrained.huggingface import local_checkpoint
            from nunatak.runtime.checkpoints.select import choose_checkpoint

        text, recipe = settings[TextConfig], recipe_folder(module)
        if not text.is_given:
            return speak_held_out(module(settings[module.Options]), settings, recipe)
        lines = lines_to_speak(text)
        path = local_checkpoint(choose_checkpoint(settings[Folders].exp, settings[WeightsConfig]))
        speak_lines(lines, Voice(path, settings[SynthesisConfig], recipe), text)
