"""Which items go into which batch: a pure function of their lengths, the seed and the epoch.

The plan does not depend on the number of ranks or workers. Ranks take its batches in turn, so a
position in an epoch is one number, and a run can resume with any world size.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

_MAX_CANDIDATE_EDGES = 512  # bounds the search for bucket edges, which is quadratic in them


Item = TypeVar("Item")


class _Lazy(Sequence[Item]):
    """Builds each element on access, since building a million would take seconds."""

    def __init__(self, keys: Sequence[int] | np.ndarray, make: Callable[[int], Item]) -> None:
        self._keys, self._make = keys, make

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, place: Any) -> Any:
        keys: Any = self._keys[place]
        return _Lazy(keys, self._make) if isinstance(place, slice) else self._make(keys)


class Shape(NamedTuple):
    """The size of a padded batch: its rows, and the frames or tokens in each."""

    rows: int
    length: int

    @property
    def size(self) -> int:
        return self.rows * self.length


class BatchRequest(NamedTuple):
    """One batch to load. Rows beyond its items are fillers of weight zero."""

    shape: Shape
    items: np.ndarray  # indices into the dataset
    speeds: np.ndarray  # speed perturbation factor of each item
    epoch: int = 0  # seeds the augmentation


FILLER_BATCH = BatchRequest(Shape(1, 8), np.zeros(0, int), np.zeros(0))


@dataclass(frozen=True)
class PlanSettings:
    """Everything that a plan depends on, beside the items' lengths and the epoch."""

    max_size: int  # limit on a batch's rows * length, so padding included
    num_buckets: int = 16
    speeds: tuple[float, ...] = (1.0,)
    seed: int = 0
    shuffle: bool = True
    max_rows: int | None = None
    sampler: str = "plan"

    def state(self) -> dict[str, Any]:
        """The stored form, in which the limit is called `max_frames`."""
        values = asdict(self)
        return {"max_frames": values.pop("max_size"), **values}

    @classmethod
    def from_state(cls, max_frames: int, **others: Any) -> "PlanSettings":
        return cls(max_frames, **others)


def frames_at_speed(frames: np.ndarray, speeds: np.ndarray | float) -> np.ndarray:
    return np.maximum(1, np.rint(frames / speeds)).astype(np.int32)


class Plan:
    """One epoch's batches, in order."""

    def __init__(
        self, batches: Sequence[tuple[Shape, np.ndarray]], speeds: np.ndarray, epoch: int
    ) -> None:
        self._batches, self._speeds, self._epoch = batches, speeds, epoch

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, position: int) -> BatchRequest:
        shape, items = self._batches[position]
        return BatchRequest(shape, items, self._speeds[items], self._epoch)

    def deal(self, start: int, rank: int, world_size: int, per_rank: int) -> Sequence[BatchRequest]:
        """One rank's batches from `start` on, with fillers so that all ranks take equal steps."""
        per_step = world_size * per_rank
        end = start + -(-(len(self) - start) // per_step) * per_step
        positions = range(start + rank, end, world_size)
        return _Lazy(positions, lambda place: self[place] if place < len(self) else FILLER_BATCH)


class Planner:
    """Chooses the batch shapes for a corpus, and makes the plan of any epoch.

    Item i is unusable if it is shorter than `min_lengths[i]`, as audio can be for its transcript,
    or longer than the batch or than `max_lengths`, which is the model's limit.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        min_lengths: np.ndarray,
        settings: PlanSettings,
        max_lengths: np.ndarray | float = np.inf,
    ) -> None:
        self.settings = settings
        self._lengths, self._min_lengths = lengths, min_lengths
        self._max_lengths = np.minimum(max_lengths, settings.max_size)
        self.over_limit = lengths > max_lengths
        self.too_short = (lengths < min_lengths) & ~self.over_limit
        self.too_long = (lengths > self._max_lengths) & ~self.too_short
        self.usable = ~(self.too_short | self.too_long)
        perturbed = [self._apply(speed)[1][self.usable] for speed in settings.speeds]
        edges = _bucket_edges(np.concatenate(perturbed), settings.num_buckets)
        most_rows = min(int(self.usable.sum()), settings.max_rows or len(lengths))
        self.shapes = [Shape(min(settings.max_size // e, most_rows), e) for e in edges]

    def _apply(self, speeds: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Speeds and lengths. An item that a factor would make unusable keeps its own speed."""
        lengths = frames_at_speed(self._lengths, speeds)
        fits = (lengths >= self._min_lengths) & (lengths <= self._max_lengths)
        return np.where(fits, speeds, 1.0), np.where(fits, lengths, self._lengths)

    def plan(self, epoch: int, done: np.ndarray | None = None) -> Plan:
        """Batches that hold each usable item once, less those that `done` marks."""
        rng = np.random.default_rng([self.settings.seed, epoch])
        speeds, lengths = self._apply(rng.choice(self.settings.speeds, len(self._lengths)))
        items = np.flatnonzero(self.usable if done is None else self.usable & ~done)
        return Plan(self.batches(items, lengths, rng), speeds, epoch)

    def batches(
        self, items: np.ndarray, lengths: np.ndarray, rng: np.random.Generator
    ) -> Sequence[tuple[Shape, np.ndarray]]:
        """Group and order `items`. `lengths` has every item's length in this epoch."""
        if self.settings.shuffle:
            items = rng.permutation(items)
        buckets = np.searchsorted([shape.length for shape in self.shapes], lengths[items])
        groups, firsts = [], [0]  # each shape's items, and the number of its first batch
        carried = items[:0]
        for bucket, shape in enumerate(self.shapes):
            members = np.concatenate([carried, items[buckets == bucket]])
            spare = len(members) % shape.rows
            # The remainder moves up a bucket, where it is padded less than fillers would pad it.
            is_last = bucket + 1 == len(self.shapes)
            moves_up = not is_last and spare < self.shapes[bucket + 1].rows
            if moves_up and spare:
                longest = np.argsort(lengths[members], kind="stable")[-spare:]
                carried, members = members[longest], np.delete(members, longest)
            else:
                carried = items[:0]
            groups.append(members)
            firsts.append(firsts[-1] - (-len(members) // shape.rows))

        def batch(number: int) -> tuple[Shape, np.ndarray]:
            bucket = bisect_right(firsts, number) - 1
            shape = self.shapes[bucket]
            return shape, groups[bucket][(number - firsts[bucket]) * shape.rows :][: shape.rows]

        total = firsts[-1]
        return _Lazy(rng.permutation(total) if self.settings.shuffle else range(total), batch)


def _bucket_edges(lengths: np.ndarray, count: int) -> list[int]:
    """Up to `count` padded lengths that minimise padding, by dynamic programming."""
    if len(lengths) == 0:
        return []
    edges, counts = np.unique(lengths, return_counts=True)
    below = np.cumsum(counts)
    if len(edges) > _MAX_CANDIDATE_EDGES:
        keep = np.linspace(0, len(edges) - 1, _MAX_CANDIDATE_EDGES).round().astype(int)
        edges, below = edges[keep], below[keep]
    # extra[i, j]: total size of the items above edge i, up to edge j, when padded to edge j
    extra = (below[None, :] - below[:, None]) * edges[None, :].astype(float)
    extra[np.tril_indices(len(edges))] = np.inf
    cost = below * edges.astype(float)
    choices = []
    for _ in range(min(count, len(edges)) - 1):
        total = cost[:, None] + extra
        choices.append(total.argmin(axis=0))
        cost = total.min(axis=0)
    chosen = [len(edges) - 1]
    for previous in reversed(choices):
        chosen.append(previous[chosen[-1]])
    return [int(edges[i]) for i in reversed(chosen)]


def sorted_batches(
    lengths: np.ndarray, max_size: int, max_rows: int | None = None
) -> list[BatchRequest]:
    """Every item once, longest first, for scoring. One over the limit gets a batch of its own."""
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        longest = max(1, int(lengths[order[start]]))
        items = order[start : start + (max_rows or max(1, max_size // longest))]
        batches.append(BatchRequest(Shape(len(items), longest), items, np.ones(len(items))))
        start += len(items)
    return batches
