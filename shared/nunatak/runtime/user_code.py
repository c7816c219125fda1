"""Importing a user's own code: a recipe's files, and classes named as `file.py:Class`.

A checkpoint names its classes, but it never decides what is imported. Code runs only if it lies in
the recipe that the user runs, or if the user names it.
"""

import functools
import importlib
import importlib.util
import inspect
import os
import re
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from nunatak.errors import UserError, describe
from nunatak.files import digest


class _FilesBeside:
    """An import hook that lets a file import its neighbours, as it could if it ran as a script."""

    _folders: ClassVar[dict[str, Path]] = {}  # This says where each such neighbour was found.

    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        # Every recipe has an asr_datamodule, so those of other recipes must be forgotten.
        for name, folder in list(self._folders.items()):
            if folder != self._folder:
                sys.modules.pop(name, None)
                del self._folders[name]

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        spec = None if "." in name else PathFinder.find_spec(name, [str(self._folder)])
        if spec is None or spec.origin is None:  # A plain folder, such as data/, is no module.
            return None
        self._folders[name] = self._folder
        return spec


def _module_name(path: Path) -> str:
    return f"{path.stem}_{digest(path)}"


def imported_files(folder: Path) -> list[Path]:
    """The folder's files that `import_file` has run. A new process needs them to unpickle."""
    return [path for path in sorted(folder.glob("*.py")) if _module_name(path) in sys.modules]


@functools.cache
def import_file(path: Path) -> ModuleType:
    """Run the Python file at an absolute path, once, and return it as a module."""
    spec = importlib.util.spec_from_file_location(_module_name(path), path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.meta_path.insert(0, hook := _FilesBeside(path))
    try:
        spec.loader.exec_module(module)
    finally:
        sys.meta_path.remove(hook)
    return module


TRUST_VARIABLE = "NUNATAK_TRUST_MODEL"
_trusted: ContextVar[str] = ContextVar("trusted", default="")


@contextmanager
def trusting(name: str | None) -> Iterator[None]:
    """Within the block, a checkpoint may load the class that the user gave as --trust-model."""
    token = _trusted.set(name or "")
    try:
        yield
    finally:
        _trusted.reset(token)


def is_import_path(name: str) -> bool:
    return ":" in name


def with_absolute_file(name: str) -> str:
    """The name that finds the same class from any current folder."""
    place, _, class_name = name.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{class_name}" if place.endswith(".py") else name


def class_path(kind: type) -> str:
    """How a checkpoint names a user's class. It omits the folder, so that a recipe can be moved."""
    return f"{Path(inspect.getfile(kind)).name}:{kind.__name__}"


def trusted_name(stored: str, checkpoint: Path, recipe: Path | None) -> str:
    """Where to import a class that a checkpoint names from: the user's choice, or the recipe."""
    place, _, class_name = stored.rpartition(":")
    named = _trusted.get() or os.environ.get(TRUST_VARIABLE, "")
    if is_import_path(named) and named.rpartition(":")[2] == class_name:
        return with_absolute_file(named)
    if recipe and place.endswith(".py") and (file := recipe / Path(place).name).is_file():
        definition = rf"^class {re.escape(class_name)}\b"
        if re.search(definition.encode(), file.read_bytes(), re.MULTILINE):
            return with_absolute_file(f"{file}:{class_name}")
    other = f" (now it names {named!r})" if named else ""
    raise UserError(
        f"{checkpoint} is of the class {stored!r}, and loading it would run that code. If you "
        "trust the code, name the folder that defines it with --recipe, or set "
        f"{TRUST_VARIABLE}={shlex.quote(stored)}{other} with the path that it has here."
    )


def import_class(name: str, base: type) -> Any:
    """The subclass of `base` that the user named as `file.py:Class` or `package.module:Class`."""
    place, _, class_name = name.rpartition(":")
    try:
        is_file = place.endswith(".py")
        if is_file and not Path(place).is_file():
            raise UserError(f"{Path(place).resolve()}: there is no such file. Check the path.")
        module = import_file(Path(place).resolve()) if is_file else importlib.import_module(place)
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise UserError(
                f"{name}: there is no module {place}. Install it, add its folder to "
                f"PYTHONPATH, or name its file, as in path/to/model.py:{class_name}."
            ) from None
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if isinstance(error, SyntaxError) else f"{frame.filename}:{frame.lineno}: "
        raise UserError(
            f"{name} cannot be imported: {where}{type(error).__name__}: "
            f"{describe(error)}. Fix that, and run again."
        ) from None
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(
            f"{place} has no subclass of nunatak.{base.__name__} named {class_name!r}. "
            "See docs/reference/models.md."
        )
    return found
