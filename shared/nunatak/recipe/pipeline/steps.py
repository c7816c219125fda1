"""What the preparation steps in `local/` share.

A recipe declares its preparation flags once, as the dataclass `PrepareOptions` of its data module.
Each step finds their values in the data module's `prepare_options`.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nunatak.config import option, options_of, parse_flags
from nunatak.data.corpus import DataModule
from nunatak.data.workdir import WorkDir, read_options
from nunatak.errors import report_errors
from nunatak.files import locked
from nunatak.logs import log_to_terminal
from nunatak.recipe.find import find_recipe, load_datamodule

Options = TypeVar("Options")
Module = TypeVar("Module", bound=DataModule)


@dataclass(frozen=True)
class StepPlace:
    """The recipe and its work folder."""

    recipe: str = option(".", "Recipe name or folder.")
    work_dir: Path = option(Path(), "Folder for data/.")


def module_for_preparation(module: type[Module]) -> Module:
    """Make the data module, with the values that prepare.sh has for its `PrepareOptions`."""
    instance = module()
    if group := getattr(module, "PrepareOptions", None):
        texts = {name: os.environ.get(f"NUNATAK_OPTION_{name}", "") for name in options_of([group])}
        vars(instance)["prepare_options"] = read_options(group, texts)
    return instance


def run_step(
    step: Callable[[Module, WorkDir, Options], None],
    options: type[Options],
    description: str | None,
) -> None:
    """Parse the step's flags and run it, holding the work folder's lock."""
    with report_errors():
        log_to_terminal()
        settings = parse_flags([StepPlace, options], description)
        module = module_for_preparation(load_datamodule(find_recipe(settings[StepPlace].recipe)))
        work = WorkDir(settings[StepPlace].work_dir.absolute())
        busy = f"{work.data} is being prepared by another process. Wait for it to finish."
        with locked(work.data / ".lock", wait_seconds=4, busy=busy):
            step(module, work, settings[options])
