"""Keeping a large language model's tables in the user's cache, so that it is parsed only once.

An entry is an `.npz` file of plain arrays, so loading it runs no code.
The zip format's checksums reveal damage. Processes that race each write the whole entry, and the
last one stays.
"""

import logging
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nunatak.errors import describe
from nunatak.files import atomic_write, cache_folder, content_hash, digest, file_state, try_writing
from nunatak.text.tokenizer import Tokenizer

MIN_CACHED_BYTES = 1_000_000  # A smaller file is parsed in a fraction of a second.

# zipfile and numpy raise any of these, depending on which bytes of an entry are damaged.
_DAMAGE = (zipfile.BadZipFile, OSError, EOFError, ValueError, KeyError, RuntimeError)

Tables = TypeVar("Tables")  # a named tuple of named tuples, which hold arrays and numbers

logger = logging.getLogger(__name__)


def cached_tables(
    empty: Tables, arpa_path: Path, tokenizer: Tokenizer, build: Callable[[], Tables]
) -> Tables:
    """Return what `build` does, from the cache if the file and the tokenizer are unchanged."""
    size, _ = file_state(arpa_path) or (0, 0)
    if size < MIN_CACHED_BYTES:
        return build()
    # The name leaves out the content, so that a retrained model replaces its old entry.
    path = cache_folder("lm") / f"{digest(arpa_path.resolve(), tokenizer.state())}.npz"
    key = digest(content_hash(arpa_path), _code_hashes())
    if tables := _load(empty, path, key):
        return tables
    logger.info("Parsing %s. Later runs will load it from %s.", arpa_path, path)
    with _recorded_warnings() as records:
        tables = build()
    warnings = np.array([record.getMessage() for record in records], str)
    with try_writing(path), atomic_write(path) as file:
        np.savez(file, key=key, warnings=warnings, **_pack(tables))
    return tables


def _code_hashes() -> list[str]:
    """The code that makes the tables is part of the key, so an upgrade or an edit renews them."""
    library = Path(__file__).parents[2]
    paths = sorted([*library.glob("decoding/lm/*.py"), *library.glob("text/*.py")])
    return [content_hash(path) for path in paths]


def _load(empty: Tables, path: Path, key: str) -> Tables | None:
    if file_state(path) is None:
        return None
    try:
        with np.load(path, allow_pickle=False) as entry:
            if entry["key"] != key:
                return None
            if entry.zip.testzip():
                raise ValueError("a checksum is wrong")
            warnings, tables = entry["warnings"], _unpack(empty, entry)
    except _DAMAGE as error:
        logger.warning("%s is damaged (%s), so it is made again.", path, describe(error))
        return None
    for message in warnings:
        logger.warning("%s", message)
    return tables


def _pack(tables: Any) -> dict[str, Any]:
    return {name: value for table in tables for name, value in _fields(table).items()}


def _unpack(empty: Any, entry: Any) -> Any:
    def read(name: str) -> Any:
        value = entry[name]
        return value if value.ndim else value.item()

    return empty._make(table._make(map(read, _fields(table))) for table in empty)


def _fields(table: Any) -> dict[str, Any]:
    return {f"{type(table).__name__}.{name}": value for name, value in table._asdict().items()}


@contextmanager
def _recorded_warnings() -> Iterator[list[logging.LogRecord]]:
    """Warnings about the file are kept with its tables, so that every load repeats them."""
    handler, source = BufferingHandler(capacity=10**9), logging.getLogger("nunatak.decoding.lm")
    handler.setLevel(logging.WARNING)
    source.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        source.removeHandler(handler)
