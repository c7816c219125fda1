"""Compiles a function with numba, and caches the machine code in the user's cache folder."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from nunatak.files import cache_folder, content_hash, digest

Function = TypeVar("Function", bound=Callable[..., Any])
_config: Any = numba.config  # Its attributes are made at run time.

# numba notices an edit only in a function's own file, and not in what it calls from another. So
# each version of the sources has its own folder.
_DECODING = Path(__file__).parents[1]
_SOURCES = sorted([*_DECODING.glob("beam/*.py"), *_DECODING.glob("lm/*.py")])
_VERSION = digest([content_hash(path) for path in _SOURCES], _config.BOUNDSCHECK)
# The loops allocate nothing, so they need no reference counts, which cost more than a call does.
_njit: Any = partial(cast(Any, numba.njit), error_model="numpy", _nrt=False)


def inlined(function: Function) -> Function:
    """Compile a function into its callers."""
    return _njit(function, forceinline=True, no_cpython_wrapper=True)


def compiled(function: Function, *, nogil: bool = False) -> Function:
    """Compile a function that Python calls. It checks no array bounds."""
    dispatcher = _njit(function, nogil=nogil)
    others, _config.CACHE_DIR = _config.CACHE_DIR, str(cache_folder("numba") / _VERSION)
    with suppress(RuntimeError):  # With no folder to write to, each process compiles for itself.
        dispatcher.enable_caching()
    _config.CACHE_DIR = others
    return dispatcher


def parallel(function: Function) -> Function:
    """`compiled`, but it releases the GIL. For a short call, taking that back costs too much."""
    return compiled(function, nogil=True)
