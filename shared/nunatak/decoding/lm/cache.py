"""Keeping a large language model's tables in the user's cache, so that it is parsed only once.

An entry is a torch file of plain tensors, so loading it runs no code. It is memory-mapped, so the
ranks of a node share one copy.
"""

import logging
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from nunatak.errors import describe
from nunatak.files import (
    atomic_write,
    cache_folder,
    content_hash,
    digest,
    file_state,
    locked,
    try_writing,
)
from nunatak.text.tokenizer import Tokenizer

MIN_CACHED_BYTES = 1_000_000  # A smaller file is parsed in a fraction of a second.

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
    path = cache_folder("lm") / f"{digest(arpa_path.resolve(), tokenizer.state())}.pt"
    key, seen = digest(content_hash(arpa_path), _code_hashes()), file_state(path)
    if tables := _load(empty, path, key):
        return tables
    with ExitStack() as stack:
        # One rank parses. On NFS, a second writer would also pull the entry from under a mapping.
        with suppress(OSError):  # The write below warns of a folder that cannot be written.
            stack.enter_context(locked(path.with_suffix(".lock"), wait_seconds=math.inf, busy=""))
        if file_state(path) != seen and (tables := _load(empty, path, key)):
            return tables
        logger.info("Parsing %s. Later runs will load it from %s.", arpa_path, path)
        with _recorded_warnings() as records:
            tables = build()
        warnings = [record.getMessage() for record in records]
        with try_writing(path), atomic_write(path) as file:
            torch.save({"key": key, "warnings": warnings, "tables": _pack(tables)}, file)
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
        # The compiled search checks no bounds, and torch.load no checksums.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        entry = torch.load(path, weights_only=True, mmap=True)
        if entry["key"] != key:
            return None
        warnings, tables = entry["warnings"], _unpack(empty, entry["tables"])
    except Exception as error:  # Damage can show as almost any error.
        logger.warning("%s is damaged (%s), so it is made again.", path, describe(error))
        return None
    for message in warnings:
        logger.warning("%s", message)
    return tables


def _pack(value: Any) -> Any:
    if isinstance(value, np.ndarray):  # torch has no records, so they are stored as bytes.
        return torch.from_numpy(value.view(np.uint8) if value.dtype.names else value)
    return list(map(_pack, value)) if isinstance(value, tuple) else value


def _unpack(empty: Any, packed: Any) -> Any:
    if isinstance(empty, np.ndarray):
        return packed.numpy().view(empty.dtype)
    return empty._make(map(_unpack, empty, packed)) if hasattr(empty, "_make") else packed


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
