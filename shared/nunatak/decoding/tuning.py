"""Choosing the scales that the user left open, on dev, from outputs that are computed once."""

import itertools
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO

import numpy as np
import torch

from nunatak.config import flag
from nunatak.data.index import CutIndex
from nunatak.data.text import Metric, scoring_units
from nunatak.decoding.acoustic import Outputs
from nunatak.decoding.attention import add_attention_scores, rerank
from nunatak.decoding.decoder import Scales
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.sets import Heard, SetDecoder, duration
from nunatak.logs import FILE_ONLY, progress_bar
from nunatak.tasks.ctc import count_errors

logger = logging.getLogger(__name__)

GRIDS = {  # each holds its default
    "lm_scale": (0.0, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0),
    "length_bonus": (-4.0, -3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0),
    "attention_scale": (0.0, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0),
}
CountErrors = Callable[[list[Scales]], list[float]]


def as_flags(scales: Scales) -> str:
    return " ".join(f"{flag(name)} {value:g}" for name, value in scales.items())


def search_grid(start: Scales, names: Sequence[str], count: CountErrors) -> Scales:
    """Try every value of the first of `names`, then walk downhill in all of them.

    Of equally good points the nearest to `start` wins.
    """
    origin = tuple(GRIDS[name].index(start[name]) for name in names)
    errors: dict[tuple[int, ...], float] = {}

    def scales(point: tuple[int, ...]) -> Scales:
        return {**start, **{name: GRIDS[name][i] for name, i in zip(names, point, strict=True)}}

    def best_after(points: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        if new := [point for point in points if point not in errors]:
            errors.update(zip(new, count([scales(point) for point in new]), strict=True))
        return min(errors, key=lambda p: (errors[p], np.abs(np.subtract(p, origin)).sum(), p))

    if not names or not errors[best_after([origin])]:
        return start
    best = best_after([(i, *origin[1:]) for i in range(len(GRIDS[names[0]]))])
    while True:
        spans = (
            range(max(i - 1, 0), min(i + 2, len(GRIDS[name])))
            for name, i in zip(names, best, strict=True)
        )
        best, before = best_after(list(itertools.product(*spans))), best
        if best == before:
            return scales(best)


class _Cache:
    """Outputs in a temporary file, so that memory holds one batch."""

    def __init__(self, file: IO[bytes], device: torch.device) -> None:
        self._file, self._device = file, device
        self._batches: list[tuple[list[str], list[str], torch.Tensor, int]] = []
        self.utterances = 0

    def add(self, heard: Heard) -> None:
        tensors = [t for t in (heard.outputs.log_probs, heard.outputs.hidden) if t is not None]
        for tensor in tensors:
            np.save(self._file, tensor.float().cpu().numpy())
        self._batches.append((heard.ids, heard.references, heard.outputs.lengths, len(tensors)))
        self.utterances += len(heard.ids)

    def __iter__(self) -> Iterator[Heard]:
        self._file.seek(0)
        for ids, references, lengths, count in self._batches:
            log_probs, *hidden = (
                torch.from_numpy(np.load(self._file)).to(self._device) for _ in range(count)
            )
            yield Heard(ids, references, Outputs(log_probs, lengths, *hidden))


def tune(
    sets: SetDecoder, dev: Mapping[str, CutIndex], metric: Metric, max_seconds: float
) -> Scales:
    """The scales with the fewest errors on dev, or on cuts spread evenly over a long one."""
    decoder, lockstep = sets.decoder, sets.lockstep
    share = min(1.0, max_seconds / sum(map(duration, dev.values())))

    def wrong(heard: Heard, lists: list[list[Hypothesis]]) -> int:
        return sum(
            count_errors(
                scoring_units(reference, metric),
                scoring_units(sets.normalize(found[0].text), metric),
            )
            for reference, found in zip(heard.references, lists, strict=True)
        )

    def first_pass(heard: Heard, points: list[Scales]) -> Iterator[int]:
        for scales in points:
            yield wrong(heard, decoder.search(heard.outputs, scales, heard.references))

    def second_pass(heard: Heard, points: list[Scales]) -> Iterator[int]:
        lists = decoder.search(heard.outputs, points[0], None)
        lists = add_attention_scores(decoder.model, heard.outputs, lists)
        for scales in points:
            yield wrong(heard, [rerank(found, scales["attention_scale"]) for found in lists])

    def counter(errors_of: Callable[[Heard, list[Scales]], Iterator[int]]) -> CountErrors:
        def count(points: list[Scales]) -> list[float]:
            errors = np.zeros(len(points))
            with lockstep.apart():
                for heard in cache:
                    for i, number in enumerate(errors_of(heard, points)):
                        errors[i] += number
                        bar.update(len(heard.ids))
            totals = lockstep.group.sum(errors.tolist())
            for scales, total in zip(points, totals, strict=True):
                logger.info("%s: %d errors on dev", as_flags(scales), total, extra=FILE_ONLY)
            return totals

        return count

    with tempfile.TemporaryFile() as file:
        cache = _Cache(file, decoder.model.device)
        with lockstep.apart():
            for name, cuts in dev.items():
                rows = np.linspace(0, len(cuts) - 1, max(1, round(share * len(cuts)))).round()
                for heard in sets.hear(f"{name}, for tuning", cuts, rows.astype(int)):
                    cache.add(heard)
        last = [name for name in decoder.open_scales if name == "attention_scale"]
        first = [name for name in decoder.open_scales if name not in last]
        with progress_bar("tuning", None, " cuts", shown=lockstep.group.is_leader) as bar:
            scales = search_grid(decoder.scales, first, counter(first_pass))
            return search_grid(scales, last, counter(second_pass))
