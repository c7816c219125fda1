"""A list for more items than fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

from nunatak.files.disk_dict import DiskDict

Item = TypeVar("Item")

BLOCK = 2000  # items that go to disk together. A shorter list never leaves memory.


class DiskList(Sequence[Item]):
    """It can only grow at its end. Reading is quick in order, and slow at random."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._stored, self._last = 0, list[Item]()  # the number of full blocks, and the rest
        self._recent: tuple[int, list[Item]] = -1, []
        self.extend(items)

    @cached_property
    def _blocks(self) -> DiskDict[list[Item]]:
        return DiskDict()

    def append(self, item: Item) -> None:
        self._last.append(item)
        if len(self._last) == BLOCK:
            self._blocks[str(self._stored)] = self._last
            self._stored, self._last = self._stored + 1, []

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            self.append(item)

    def _block(self, number: int) -> list[Item]:
        if number == self._stored:
            return self._last
        if number != self._recent[0]:
            self._recent = number, self._blocks[str(number)]
        return self._recent[1]

    def __len__(self) -> int:
        return self._stored * BLOCK + len(self._last)

    def __iter__(self) -> Iterator[Item]:
        for number in range(self._stored + 1):
            yield from self._block(number)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        number, place = divmod(range(len(self))[index], BLOCK)
        return self._block(number)[place]
