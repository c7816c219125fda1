"""What the preparation steps in `local/` share.

A recipe declares its own flags for preparation once, as the dataclass `PrepareOptions` of its data
module. prepare.sh runs this file to learn them, and each step finds their values in the data
module's `prepare_options`.
"""

import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nunatak.config import option, options_of, parse_flags
from nunatak.data.corpus import DataModule, NoOptions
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

    recipe: str = option(".", "Use this recipe, given by its name or its folder.")
    work_dir: Path = option(Path(), "Write data/ into this folder.")


def module_for_preparation(module: type[Module]) -> Module:
    """Make the data module, with the values that prepare.sh has for its `PrepareOptions`."""
    instance = module()
    if group := getattr(module, "PrepareOptions", None):
        if flags := os.environ.get("NUNATAK_RECIPE_FLAGS"):  # The first release's recipes set this.
            options = parse_flags([group], None, shlex.split(flags))[group]
        else:
            texts = {n: os.environ.get(f"NUNATAK_OPTION_{n}", "") for n in options_of([group])}
            options = read_options(group, texts)
        vars(instance)["prepare_options"] = options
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


def _describe_options(recipe: Path) -> None:
    """Print a line for each of the recipe's options, for `data_module_options` in stages.sh."""
    group = getattr(load_datamodule(recipe), "PrepareOptions", NoOptions)
    for name, entry in options_of([group]).items():
        values = entry.default if isinstance(entry.default, tuple) else [entry.default]
        default = "" if entry.default is None else ",".join(map(str, values))
        kind = "list" if entry.is_list else entry.kind.__name__
        choices = f" Use one of: {', '.join(entry.choices)}." if entry.choices else ""
        default = default.lower() if entry.kind is bool else default
        print(name, kind, default, entry.metadata["help"] + choices, sep="\x1f")


if __name__ == "__main__":
    with report_errors():
        _describe_options(Path(sys.argv[1]))
