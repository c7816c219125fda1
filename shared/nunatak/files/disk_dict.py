"""A sorted dictionary for more items than fit in memory."""

import pickle
import sqlite3
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

from nunatak.errors import UserError

Value = TypeVar("Value")

_CACHE_KB = 8000  # A dictionary smaller than this never touches the disk.


def _encoded(key: str) -> bytes:
    """UTF-8 sorts as Python's strings do. A file name may hold surrogates."""
    return key.encode(errors="surrogatepass")


class DiskDict(MutableMapping[str, Value]):
    """Its items lie in a nameless file in $TMPDIR or /var/tmp, which goes with the object.

    It iterates in the order of its keys.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # Any may collect it.
        self._run(f"pragma cache_size = -{_CACHE_KB}")
        self._run("pragma journal_mode = off")
        self._run("create table items (key blob primary key, value blob)")

    def __del__(self) -> None:
        self._database.close()

    def _run(self, statement: str, *arguments: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, arguments)
        except sqlite3.OperationalError as error:
            raise UserError(
                f"a temporary file cannot be written ({error}). Set TMPDIR to a folder with 2 GB "
                "free for each million utterances, and run the same command."
            ) from None

    def __setitem__(self, key: str, value: Value) -> None:
        self._run("insert or replace into items values (?, ?)", _encoded(key), pickle.dumps(value))

    def __getitem__(self, key: str) -> Value:
        for (value,) in self._run("select value from items where key = ?", _encoded(key)):
            return pickle.loads(value)
        raise KeyError(key)

    def __delitem__(self, key: str) -> None:
        if not self._run("delete from items where key = ?", _encoded(key)).rowcount:
            raise KeyError(key)

    def __len__(self) -> int:
        return self._run("select count(*) from items").fetchone()[0]

    def __iter__(self) -> Iterator[str]:
        for (key,) in self._run("select key from items order by key"):
            yield key.decode(errors="surrogatepass")

    def stream(self, prefix: str = "") -> Iterator[Value]:
        """The values of the keys that begin so, much faster than `values` gives them."""
        query = "select value from items where key >= ? and key < ? order by key"
        for (value,) in self._run(query, _encoded(prefix), _encoded(prefix) + b"\xff"):
            yield pickle.loads(value)
