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
from nunatak.decoding.ctc.attention_rescoring import add_attention_scores, rerank
from nunatak.decoding.evaluate import EncodedBatch, SetDecoder, duration
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.methods import Scales
from nunatak.decoding.model import Outputs
from nunatak.logs import FILE_ONLY, progress_bar
from nunatak.text.scoring import Metric, count_errors, scoring_units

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

    def add(self, encoded: EncodedBatch) -> None:
        tensors = [t for t in (encoded.outputs.log_probs, encoded.outputs.hidden) if t is not None]
        for tensor in tensors:
            np.save(self._file, tensor.float().cpu().numpy())
        self._batches.append(
            (encoded.ids, encoded.references, encoded.outputs.lengths, len(tensors))
        )
        self.utterances += len(encoded.ids)

    def __iter__(self) -> Iterator[EncodedBatch]:
        self._file.seek(0)
        for ids, references, lengths, count in self._batches:
            log_probs, *hidden = (
                torch.from_numpy(np.load(self._file)).to(self._device) for _ in range(count)
            )
            yield EncodedBatch(ids, references, Outputs(log_probs, lengths, *hidden))


def tune(
    sets: SetDecoder, dev: Mapping[str, CutIndex], metric: Metric, max_seconds: float
) -> Scales:
    """The scales with the fewest errors on dev, or on cuts spread evenly over a long one."""
    decoder, lockstep = sets.decoder, sets.lockstep
    share = min(1.0, max_seconds / sum(map(duration, dev.values())))

    def wrong(encoded: EncodedBatch, lists: list[list[Hypothesis]]) -> int:
        return sum(
            count_errors(
                scoring_units(reference, metric),
                scoring_units(sets.normalize(found[0].text), metric),
            )
            for reference, found in zip(encoded.references, lists, strict=True)
        )

    def first_pass(encoded: EncodedBatch, points: list[Scales]) -> Iterator[int]:
        for scales in points:
            yield wrong(encoded, decoder.search(encoded.outputs, scales, encoded.references))

    def second_pass(encoded: EncodedBatch, points: list[Scales]) -> Iterator[int]:
        lists = decoder.search(encoded.outputs, points[0], None)
        lists = add_attention_scores(decoder.model, encoded.outputs, lists)
        for scales in points:
            yield wrong(encoded, [rerank(found, scales["attention_scale"]) for found in lists])

    def counter(errors_of: Callable[[EncodedBatch, list[Scales]], Iterator[int]]) -> CountErrors:
        def count(points: list[Scales]) -> list[float]:
            errors = np.zeros(len(points))
            with lockstep.apart():
                for encoded in cache:
                    for i, number in enumerate(errors_of(encoded, points)):
                        errors[i] += number
                        bar.update(len(encoded.ids))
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
                for encoded in sets.encode(f"{name}, for tuning", cuts, rows.astype(int)):
                    cache.add(encoded)
        last = [name for name in decoder.open_scales if name == "attention_scale"]
        first = [name for name in decoder.open_scales if name not in last]
        with progress_bar("tuning", None, " cuts", shown=lockstep.group.is_leader) as bar:
            scales = search_grid(decoder.scales, first, counter(first_pass))
            return search_grid(scales, last, counter(second_pass))
