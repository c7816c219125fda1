"""The lattice that a CTC search leaves, and its best paths."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nunatak.decoding.beam.hypotheses import Records, trace_back


class Path(NamedTuple):
    """A way through the lattice: the traceback from `link`, and then `tokens`."""

    cost: float  # minus the total score
    place: int  # in the final beam, of the hypothesis that ends as it does
    link: int
    tokens: tuple[int, ...]
    am_score: float
    lm_score: float


class Lattice(NamedTuple):
    """The final beam, its traceback, and the prefixes that lost in recombination."""

    beam: Records  # scored as whole utterances
    links: Records
    losers: Records
    frames: int

    def best_paths(self, limit: int) -> Iterator[Path]:
        """Up to `limit` paths, best first, each with all of its tokens."""
        costs = -(self.beam["am"] + self.beam["bonus"])
        ranked, entries = np.argsort(costs, kind="stable"), np.empty(self.frames, self.links.dtype)
        waiting: list[Path] = []
        for rank in range(limit):
            if rank < len(ranked):
                place = int(ranked[rank])
                final = self.beam[place]
                scores = float(final["am"]), float(final["lm_score"])
                heapq.heappush(
                    waiting, Path(float(costs[place]), place, int(final["link"]), (), *scores)
                )
            if not waiting:
                return
            path = heapq.heappop(waiting)
            steps = entries[trace_back(self.links, path.link, entries)[0] :]
            path = path._replace(tokens=(*steps["token"].tolist(), *path.tokens))
            yield path
            for other in self._other_beginnings(path, steps, limit - rank) if len(steps) else ():
                heapq.heappush(waiting, other)

    def _other_beginnings(self, path: Path, steps: Records, limit: int) -> Iterator[Path]:
        """A loser can replace the path up to a step, if it lost before the path went on."""
        losers = self.losers
        links = np.append(steps["previous"][1:], path.link)  # each step's own, in rising order
        left_at = np.append(steps["frame"][1:], self.frames)
        step = links.searchsorted(losers["winner"]).clip(max=len(steps) - 1)
        fits = (links[step] == losers["winner"]) & (losers["frame"] <= left_at[step])
        rows = np.flatnonzero(fits)[np.argsort(losers["total_gap"][fits], kind="stable")[:limit]]
        for at, loser in zip(step[rows].tolist(), losers[rows].tolist(), strict=True):
            link, _, _, total_gap, am_gap, lm_gap = loser
            scores = path.am_score - am_gap, path.lm_score - lm_gap
            yield Path(path.cost + total_gap, path.place, link, path.tokens[at + 1 :], *scores)
