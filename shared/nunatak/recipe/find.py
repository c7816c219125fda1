"""Finds recipes, in a checkout or inside the installed package."""

import inspect
import os
import re
import sys
from pathlib import Path
from typing import Any

import nunatak
from nunatak.data.corpus import DataModule
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError
from nunatak.runtime.user_code import import_file

DEFAULT_RECIPE = "librispeech"


def tree_root() -> Path:
    """Return the folder that holds `egs/`, `local/` and the shell helpers."""
    package = Path(nunatak.__file__).parent.resolve()  # A recipe is known by its real path.
    return package / "_tree" if (package / "_tree").is_dir() else package.parents[1]


def find_recipe(name: str) -> Path:
    """Return a recipe's folder, given its name or its path."""
    shipped = {
        path.parent.parent.name: path.parent for path in tree_root().glob("egs/*/*/train.py")
    }
    if name in shipped:
        return shipped[name]
    folder = Path(name).expanduser()
    for script in [folder / "train.py", *sorted(folder.glob("*/train.py"))]:
        if script.is_file():
            return script.parent.resolve()
    raise UserError(
        f"there is no recipe {name!r}. Use one of {', '.join(sorted(shipped))}, or a folder that "
        "holds prepare.sh, train.py, and decode.py or synthesize.py."
    )


def recipe_name(folder: Path) -> str:
    """Return the name of a shipped recipe, or the path of any other. `find_recipe` takes both."""
    folder = folder.resolve()
    return folder.parent.name if folder.parents[1] == tree_root() / "egs" else str(folder)


def recipe_of(work: WorkDir) -> Path | None:
    """Return the recipe whose prepare.sh wrote this work folder, if one did."""
    name = work.remembered().get("recipe")
    return find_recipe(name) if name else None


def load_datamodule(recipe: Path) -> type[Any]:
    """Import the recipe's `*_datamodule.py`, and return its subclass of DataModule."""
    paths = sorted(recipe.glob("[!.]*_datamodule.py"))
    if len(paths) > 1:
        script = (recipe / "train.py").read_bytes()
        paths = [path for path in paths if re.search(rb"\b%b\b" % path.stem.encode(), script)]
    if len(paths) != 1:
        raise UserError(
            f"{recipe} needs one data module that train.py imports, such as asr_datamodule.py. "
            "See docs/changing-a-recipe.md."
        )
    module = import_file(paths[0].resolve())
    for _, found in inspect.getmembers(module, inspect.isclass):
        if issubclass(found, DataModule) and found.__module__ == module.__name__:
            return found
    raise UserError(f"{paths[0]} defines no data module class. See docs/changing-a-recipe.md.")


def load_build(recipe: Path) -> Any:
    """Import the recipe's train.py, and return its `build` function."""
    return import_file((recipe / "train.py").resolve()).build


def recipe_folder(module: type) -> Path:
    return Path(inspect.getfile(module)).resolve().parent


def script_environment() -> dict[str, str]:
    """Return an environment in which a recipe's prepare.sh uses this library and this Python."""
    roots = dict.fromkeys(("NUNATAK_ROOT", "NUNATAK_RUN_ROOT"), str(tree_root()))
    return {**os.environ, **roots, "NUNATAK_PYTHON": sys.executable}
