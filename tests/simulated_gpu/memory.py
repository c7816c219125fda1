"""A model of torch's caching allocator, with its rules for large blocks applied to all sizes.

Outside a graph only the live bytes count, since torch gives cached blocks back when it runs short.
A graph's pool gives nothing back, so there it matters how the blocks fit together.
"""

import weakref

import torch


class Pool:
    """A block is cut from the smallest gap that holds it. If none does, the pool grows."""

    def __init__(self):
        self.size = 0
        self._gaps = {}  # start offset -> end offset
        self._next_segment = 0

    def growth_for(self, size):
        return 0 if any(end - start >= size for start, end in self._gaps.items()) else size

    def take(self, size):
        if self.growth_for(size):
            self._gaps[self._next_segment] = self._next_segment + size
            self._next_segment += size + 1  # Segments never touch, so their gaps never join.
            self.size += size
        _, start = min((end - at, at) for at, end in self._gaps.items() if end - at >= size)
        if (end := self._gaps.pop(start)) > start + size:
            self._gaps[start + size] = end
        return start

    def give_back(self, start, size):
        end = self._gaps.pop(start + size, start + size)
        before = (at for at, its_end in list(self._gaps.items()) if its_end == start)
        self._gaps[next(before, start)] = end


class Block:
    """A storage holds its block, which is therefore freed with it."""

    def __init__(self, memory, size, pool):
        self._memory, self._size, self._pool = memory, size, pool
        self._start = pool.take(size) if pool else None
        self._count(size)

    def __del__(self):
        self._count(-self._size)
        if self._pool:
            self._pool.give_back(self._start, self._size)

    def _count(self, size):
        memory = self._memory
        memory.allocated += size
        memory.outside_pools += 0 if self._pool else size
        memory.peak = max(memory.peak, memory.allocated)


class Memory:
    def __init__(self):
        self.allocated = self.outside_pools = self.peak = 0
        self._pools = weakref.WeakSet()  # A pool lives as long as one of its graphs or blocks.

    def new_pool(self):
        self._pools.add(pool := Pool())
        return pool

    @property
    def reserved(self):
        return self.outside_pools + sum(pool.size for pool in self._pools)

    def allocate(self, size, pool, capacity):
        size = max(512, -(-size // 512) * 512)
        if self.reserved + (pool.growth_for(size) if pool else size) > capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        return Block(self, size, pool)
