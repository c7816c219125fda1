"""What the preparation steps in `local/` share.

A recipe whose preparation has flags of its own, such as a language, declares them in its data
module as the dataclass `PrepareOptions`, and its prepare.sh exports them in NUNATAK_RECIPE_FLAGS.
Each step then finds their values in the module's `prepare_options`.
"""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nunatak.config import option, parse_flags
from nunatak.data.corpus import DataModule
from nunatak.data.workdir import WorkDir
from nunatak.errors import report_errors
from nunatak.files import locked
from nunatak.logs import log_to_terminal
from nunatak.recipe.find import find_recipe, load_datamodule

Options = TypeVar("Options")
Module = TypeVar("Module", bound=DataModule)


@dataclass(frozen=True)
class StepPlace:
    """The recipe and its work folder."""

    recipe: str = option(".", "Use this recipe, given by its name or its folder.")
    work_dir: Path = option(Path(), "Write data/ into this folder.")


def module_for_preparation(module: type[Module]) -> Module:
    instance = module()
    if group := getattr(module, "PrepareOptions", None):
        flags = shlex.split(os.environ.get("NUNATAK_RECIPE_FLAGS", ""))
        vars(instance)["prepare_options"] = parse_flags([group], None, flags)[group]
    return instance


def run_step(
    step: Callable[[Module, WorkDir, Options], None],
    options: type[Options],
    description: str | None,
) -> None:
    """Parse the step's flags and run it, alone in its work folder."""
    with report_errors():
        log_to_terminal()
        settings = parse_flags([StepPlace, options], description)
        module = module_for_preparation(load_datamodule(find_recipe(settings[StepPlace].recipe)))
        work = WorkDir(settings[StepPlace].work_dir.absolute())
        busy = f"{work.data} is being prepared by another process. Wait for it to finish."
        with locked(work.data / ".lock", wait_seconds=4, busy=busy):
            step(module, work, settings[options])
