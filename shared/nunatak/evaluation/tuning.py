"""Tunes a search's unset scales on dev by grid search, over cached model outputs."""

import functools
import itertools
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch
from tqdm import tqdm

from nunatak.config import flag
from nunatak.data.index import CutIndex
from nunatak.decoding.model import Outputs
from nunatak.decoding.search import Scales
from nunatak.evaluation.sets import EncodedBatch, SetDecoder, duration
from nunatak.files import writing_to
from nunatak.logs import FILE_ONLY, progress_bar
from nunatak.text.scoring import Metric, count_errors

logger = logging.getLogger(__name__)

CountErrors = Callable[[list[Scales]], list[float]]


def as_flags(scales: Scales) -> str:
    return " ".join(f"{flag(name)} {value:g}" for name, value in scales.items())


def search_grid(start: Scales, grids: Mapping[str, Sequence[float]], count: CountErrors) -> Scales:
    """Sweep the first of `grids`, then descend in all. Ties go to the point nearest `start`."""
    names = list(grids)
    origin = tuple(grids[name].index(start[name]) for name in names)
    errors: dict[tuple[int, ...], float] = {}

    def scales(point: tuple[int, ...]) -> Scales:
        return {**start, **{name: grids[name][i] for name, i in zip(names, point, strict=True)}}

    def best_after(points: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        if new := [point for point in points if point not in errors]:
            errors.update(zip(new, count([scales(point) for point in new]), strict=True))
        return min(errors, key=lambda p: (errors[p], np.abs(np.subtract(p, origin)).sum(), p))

    if not names or not errors[best_after([origin])]:
        return start
    best = best_after([(i, *origin[1:]) for i in range(len(grids[names[0]]))])
    while True:
        spans = (
            range(max(i - 1, 0), min(i + 2, len(grids[name])))
            for name, i in zip(names, best, strict=True)
        )
        best, before = best_after(list(itertools.product(*spans))), best
        if best == before:
            return scales(best)


class _Cache:
    """Keeps the model's outputs in a temporary file, so that memory holds only one batch."""

    def __init__(self, file: IO[bytes], device: torch.device) -> None:
        self._file, self._device = file, device
        self._batches: list[tuple[EncodedBatch, list[str]]] = []

    def add(self, encoded: EncodedBatch) -> None:
        with writing_to(Path(tempfile.gettempdir())):
            for tensor in encoded.outputs.tensors.values():
                np.save(self._file, tensor.float().cpu().numpy())
        emptied = encoded._replace(outputs=Outputs(tensors={}, lengths=encoded.outputs.lengths))
        self._batches.append((emptied, list(encoded.outputs.tensors)))

    def __iter__(self) -> Iterator[EncodedBatch]:
        self._file.seek(0)
        for encoded, names in self._batches:
            tensors = {k: torch.from_numpy(np.load(self._file)).to(self._device) for k in names}
            yield encoded._replace(
                outputs=Outputs(tensors=tensors, lengths=encoded.outputs.lengths)
            )


def _count_errors(
    sets: SetDecoder, cache: _Cache, metric: Metric, bar: tqdm, points: list[Scales]
) -> list[float]:
    """Count the errors on the cached utterances of all ranks, at each of several scales."""
    errors = [0.0] * len(points)
    with sets.group.apart():
        for encoded in cache:
            for i, lists in enumerate(sets.search.at_scales(encoded.outputs, points)):
                lists = sets.ranked(lists, encoded.references, metric)
                for reference, found in zip(encoded.references, lists, strict=True):
                    errors[i] += count_errors(*sets.units(reference, found[0], metric))
                bar.update(len(lists))
    totals = sets.group.sum(errors)
    for scales, total in zip(points, totals, strict=True):
        logger.info("%s: %d errors on dev", as_flags(scales), total, extra=FILE_ONLY)
    return totals


def tune(
    sets: SetDecoder, dev: Mapping[str, CutIndex], metric: Metric, max_seconds: float
) -> Scales:
    """Return the scales with the fewest errors on dev, or on cuts spread evenly over a long one."""
    search, share = sets.search, min(1.0, max_seconds / sum(map(duration, dev.values())))
    with tempfile.TemporaryFile(buffering=0) as file:
        cache = _Cache(file, search.model.device)
        with sets.group.apart():
            for name, cuts in dev.items():
                rows = np.linspace(0, len(cuts) - 1, max(1, round(share * len(cuts)))).round()
                for encoded in sets.encode(f"{name}, for tuning", cuts, rows.astype(int)):
                    cache.add(encoded)
        with progress_bar("tuning", None, " cuts", shown=sets.group.is_leader) as bar:
            count = functools.partial(_count_errors, sets, cache, metric, bar)
            scales: Scales = {}
            declared = search.method.scales()
            for _, names in itertools.groupby(search.scales, lambda name: declared[name].stage):
                stage = {name: search.scales[name] for name in names}
                grids = {name: declared[name].grid for name in stage if name in search.open_scales}
                scales = search_grid({**scales, **stage}, grids, count)
            return scales
