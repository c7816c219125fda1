"""The code behind a run or a result: its commit, a hash of each source file, and versions.

A record has `commit` and `nunatak_commit`, and the mappings `code` and `versions`.
"""

import functools
import logging
import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from nunatak.files import content_hash, digest

logger = logging.getLogger(__name__)

_LIBRARY = "nunatak"  # In `code`, this stands for all of the library's files.
_LIBRARY_FOLDER = Path(__file__).resolve().parents[2]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_PACKAGES = ("nunatak", "torch", "triton", "k2", "lhotse", "numpy", "sentencepiece", "kaldialign")
_HASH_DIGITS = 12


def _is_installed(folder: Path) -> bool:
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
    return in_packages or folder.is_relative_to(_STANDARD_LIBRARY)


def users_code(recipe: Path | None, classes: Iterable[type] = ()) -> dict[str, str]:
    """A hash of each imported file that is the recipe's or the user's own.

    The modules of `classes` count even if they are installed. No name depends on where the recipe
    or the file lies, so both can be moved.
    """
    named = {kind.__module__ for kind in classes if not kind.__module__.startswith("torch.")}
    recipe, hashes = recipe and recipe.resolve(), {}
    for name, module in list(sys.modules.items()):
        # getattr would make a lazy module import itself.
        folder, file = os.path.split(getattr(module, "__dict__", {}).get("__file__") or "")
        if not file.endswith(".py") or not (name in named or _is_users(folder, recipe)):
            continue
        path = Path(folder).resolve() / file
        if recipe and path.is_relative_to(recipe):
            key = str(path.relative_to(recipe))
        else:  # A file that was imported by its path has a module name made from that path.
            key = f"module {name if '.' in name or file == '__init__.py' else path.stem}"
        if path.is_file() and not _is_library(path):
            hashes[key] = content_hash(path)[:_HASH_DIGITS]
    return dict(sorted(hashes.items()))


@functools.cache
def _is_users(folder: str, recipe: Path | None) -> bool:
    path = Path(folder).resolve()
    if recipe and path.is_relative_to(recipe):  # A virtual environment may lie in there too.
        return not _is_installed(path.relative_to(recipe))
    return not (_is_installed(path) or _is_library(path))


@functools.cache
def _library_hash() -> str:
    files = {str(path.relative_to(_LIBRARY_FOLDER)): path for path in _LIBRARY_FOLDER.rglob("*.py")}
    hashes = {name: content_hash(path) for name, path in files.items() if _is_library(path)}
    return digest(hashes)[:_HASH_DIGITS]


def _is_library(path: Path) -> bool:
    """An installed package also carries the shipped recipes, under _tree/."""
    return path.is_relative_to(_LIBRARY_FOLDER) and _LIBRARY_FOLDER / "_tree" not in path.parents


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


@functools.cache
def _commit(folder: Path) -> str | None:
    if _is_installed(folder):  # The environment may lie inside an unrelated repository.
        return None
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", str(folder), "rev-parse", "--verify", "HEAD"]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).strip()
    return None


def provenance(recipe: Path, classes: Iterable[type] = ()) -> dict[str, Any]:
    """The record of this process. `classes` are those of the model's modules."""
    return {
        "commit": _commit(recipe),
        "nunatak_commit": _commit(_LIBRARY_FOLDER),
        "code": {_LIBRARY: _library_hash(), **users_code(recipe, classes)},
        "versions": dict(_versions()),
    }


def changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The old and the new value of each key that both have, where they differ."""
    return {k: [before[k], now[k]] for k in now if k in before and before[k] != now[k]}


def code_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The files and packages that differ between two records.

    Training and decoding import different files, so only the shared ones are compared. A file that
    is new or gone shows as a change in the file that imports it.
    """
    files, versions = (changed(before.get(k, {}), now.get(k, {})) for k in ("code", "versions"))
    named = {f"code of {name}": values for name, values in files.items()}
    return named | {f"version of {name}": values for name, values in versions.items()}


def warn_of_other_code(checkpoint: Path, changes: Mapping[str, list[Any]]) -> None:
    if changes:
        what = ", ".join(f"{name} (was {old}, now {new})" for name, (old, new) in changes.items())
        logger.warning(f"The code differs from that which trained {checkpoint}: {what}.")


def trained_with(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The record of the code that took a checkpoint's last step. An imported model has none."""
    return state["history"][-1] if state.get("history") else {}
