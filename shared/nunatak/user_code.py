"""Importing the Python files of a recipe, which lie in a plain folder and not in a package."""

import functools
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from nunatak.files import digest


class _FilesBeside:
    """An import hook that lets a file import its neighbours, as it could if it ran as a script."""

    def __init__(self, path: Path) -> None:
        self._folder = str(path.parent)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return None if "." in name else PathFinder.find_spec(name, [self._folder])


@functools.cache
def import_file(path: Path) -> ModuleType:
    """Run the Python file at an absolute path, once, and return it as a module."""
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{digest(path)}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.meta_path.append(hook := _FilesBeside(path))
    try:
        spec.loader.exec_module(module)
    finally:
        sys.meta_path.remove(hook)
    return module
