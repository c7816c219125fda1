"""N-best rescoring, on top of any search."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.search import Lists, Scales, Search, Source
from nunatak.errors import UserError

if TYPE_CHECKING:
    from nunatak.decoding.model import Outputs


class Rescorer(ABC):
    """A second-pass model. A method brings it in `Method.rescorers`."""

    STAGE = 100  # the `stage` of its scale, which is tuned after those of the first pass
    name: str  # The method's scale NAME_scale weights it, and n-best files record NAME_score.
    reads: tuple[str, ...] = ()  # the model outputs that it needs
    scale_name: str | None = None  # in place of NAME_scale
    source: Source | None = None

    @abstractmethod
    def __call__(self, outputs: Outputs, lists: Lists) -> list[list[float]]:
        """The log-probability of each hypothesis of each utterance."""


class Rescored(Search):
    """A first-pass search whose lists are reranked by its score plus the rescorers' scaled ones."""

    def __init__(self, first: Search, rescorers: Sequence[Rescorer]) -> None:
        stages = {name: each.stage for name, each in first.method.scales().items()}
        self._weights = {each.name: each.scale_name or f"{each.name}_scale" for each in rescorers}
        for weight in self._weights.values():
            if stages.get(weight) != Rescorer.STAGE:
                raise UserError(
                    f"--method {first.method.name} has no weight for its rescorer. Declare "
                    f"{weight} with nunatak.scale(..., stage=nunatak.Rescorer.STAGE)."
                )
        self.model, self.method, self.scales = first.model, first.method, first.scales
        self.backend, self.lm_files = first.backend, first.lm_files
        self.sources = {**first.sources, **{r.name: r.source for r in rescorers if r.source}}
        self.align, self.find_seam = first.align, first.find_seam
        self.pooled_utterances, self.window_seconds = first.pooled_utterances, first.window_seconds
        self.reads = (*first.reads, *(name for each in rescorers for name in each.reads))
        # A first pass deletes a scale that has no effect.
        self._rescorers = [each for each in rescorers if self._weights[each.name] in self.scales]
        self._first = first

    def search(self, outputs: Outputs, scales: Scales) -> Lists:
        return next(self.at_scales(outputs, [scales]))

    def at_scales(self, outputs: Outputs, points: Sequence[Scales]) -> Iterator[Lists]:
        """Rescoring is slow, so the first pass is tuned without it, and all points share it."""
        rescorers = [each for each in self._rescorers if self._weights[each.name] in points[0]]
        if not rescorers:
            yield from self._first.at_scales(outputs, points)
            return
        lists = self._first.search(outputs, points[0])
        for each in rescorers:
            rows = zip(lists, each(outputs, lists), strict=True)
            lists = [_with_scores(found, each.name, scores) for found, scores in rows]
        for scales in points:
            weights = {each.name: scales[self._weights[each.name]] for each in rescorers}
            yield [_rerank(found, weights) for found in lists]

    def close(self) -> None:
        self._first.close()


def _with_scores(hypotheses: list[Hypothesis], name: str, scores: list[float]) -> list[Hypothesis]:
    pairs = zip(hypotheses, scores, strict=True)
    return [replace(h, rescores={**h.rescores, name: score}) for h, score in pairs]


def _rerank(hypotheses: list[Hypothesis], weights: Mapping[str, float]) -> list[Hypothesis]:
    rescored = (
        replace(h, score=h.score + sum(weight * h.rescores[k] for k, weight in weights.items()))
        for h in hypotheses
    )
    return sorted(rescored, key=lambda hypothesis: -hypothesis.score)
