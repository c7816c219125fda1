"""Keeping a large language model's tables in the user's cache, so that it is parsed only once.

An entry is an `.npz` file of plain arrays, one of which holds JSON, so loading it runs no code.
The zip format's checksums reveal damage. Processes that race each write the whole entry, and the
last one stays.
"""

import json
import logging
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np

from nunatak.decoding.lm.ngram import NgramTable
from nunatak.decoding.lm.word_trie import Spelling, WordTrie
from nunatak.errors import describe
from nunatak.files import atomic_write, cache_folder, content_hash, digest, file_state, try_writing
from nunatak.text.tokenizer import Tokenizer

MIN_CACHED_BYTES = 1_000_000  # A smaller file is parsed in a fraction of a second.

_CLASSES = {kind.__name__: kind for kind in (NgramTable, WordTrie, Spelling)}
# zipfile and numpy raise any of these, depending on which bytes of an entry are damaged.
_DAMAGE = (zipfile.BadZipFile, OSError, EOFError, ValueError, KeyError, RuntimeError)

Attributes = dict[str, Any]  # The values are arrays, JSON values and objects of `_CLASSES`.

logger = logging.getLogger(__name__)


def cached_tables(
    arpa_path: Path, tokenizer: Tokenizer, build: Callable[[], Attributes]
) -> Attributes:
    """Return what `build` does, from the cache if the file and the tokenizer are unchanged."""
    size, _ = file_state(arpa_path) or (0, 0)
    if size < MIN_CACHED_BYTES:
        return build()
    # The name leaves out the content, so that a retrained model replaces its old entry.
    path = cache_folder("lm") / f"{digest(arpa_path.resolve(), tokenizer.state())}.npz"
    key = digest(content_hash(arpa_path), _code_hashes())
    if tables := _load(path, key):
        return tables
    logger.info("Parsing %s. Later runs will load it from %s.", arpa_path, path)
    with _recorded_warnings() as records:
        tables = build()
    arrays: dict[str, Any] = {}
    contents = {
        "key": key,
        "warnings": [record.getMessage() for record in records],
        "tables": _pack(tables, arrays),
    }
    with try_writing(path), atomic_write(path) as file:
        np.savez(file, contents=np.frombuffer(json.dumps(contents).encode(), np.uint8), **arrays)
    return tables


def _code_hashes() -> list[str]:
    """The code that makes the tables is part of the key, so an upgrade or an edit renews them."""
    library = Path(__file__).parents[2]
    paths = sorted([*library.glob("decoding/lm/*.py"), *library.glob("text/*.py")])
    return [content_hash(path) for path in paths]


def _load(path: Path, key: str) -> Attributes | None:
    if file_state(path) is None:
        return None
    try:
        with zipfile.ZipFile(path) as entry:
            if entry.testzip():
                raise ValueError("a checksum is wrong")
        with np.load(path, allow_pickle=False) as arrays:
            contents = json.loads(arrays["contents"].tobytes())
            if contents["key"] != key:
                return None
            tables = _unpack(contents["tables"], arrays)
    except _DAMAGE as error:
        logger.warning("%s is damaged (%s), so it is made again.", path, describe(error))
        return None
    for message in contents["warnings"]:
        logger.warning("%s", message)
    return tables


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


def _pack(attributes: Attributes, arrays: dict[str, Any]) -> dict[str, tuple[str, Any]]:
    """Turn each attribute into its kind and a JSON value. An array is moved into `arrays`."""
    packed: dict[str, tuple[str, Any]] = {}
    for name, value in attributes.items():
        if isinstance(value, np.ndarray):
            packed[name] = "array", str(len(arrays))
            arrays[str(len(arrays))] = value
        elif type(value) in _CLASSES.values():
            packed[name] = type(value).__name__, _pack(dict(vars(value)), arrays)
        else:
            packed[name] = "json", value
    return packed


def _unpack(packed: dict[str, tuple[str, Any]], arrays: Any) -> Attributes:
    attributes = {}
    for name, (kind, value) in packed.items():
        if kind == "array":
            attributes[name] = arrays[value]
        elif kind == "json":
            attributes[name] = value
        else:
            attributes[name] = object.__new__(_CLASSES[kind])
            vars(attributes[name]).update(_unpack(value, arrays))
    return attributes
