"""Running the model over this rank's share of a set."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from statistics import mode
from typing import NamedTuple

import numpy as np

from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.data.batching.config import LoaderConfig
from nunatak.data.batching.dataset import SpeechDataset
from nunatak.data.batching.loader import BatchLoader
from nunatak.data.batching.plan import sorted_batches
from nunatak.data.index import CutIndex
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.model import Outputs
from nunatak.decoding.search import Lists, Search
from nunatak.errors import UserError
from nunatak.logs import progress_bar
from nunatak.runtime.ranks.group import Group
from nunatak.text.scoring import Metric, count_errors, scoring_units
from nunatak.text.spoken import describe_spoken_form, spoken_form

# The maximum number of output values in one call of a search that pools batches.
_POOLED_VALUES = {"cpu": 1 << 25, "cuda": 1 << 28}


class EncodedBatch(NamedTuple):
    """The model's outputs for some utterances, with their ids and reference texts."""

    ids: list[str]
    references: list[str]
    outputs: Outputs


class Decoded(NamedTuple):
    """One utterance's reference text and its hypotheses, best first."""

    id: str
    reference: str
    hypotheses: list[Hypothesis]


def duration(cuts: CutIndex) -> float:
    """The cuts' total length, in seconds."""
    return float(cuts.frames.sum()) / FRAMES_PER_SECOND


@dataclass(frozen=True)
class SetDecoder:
    """Runs a model and its search over sets of cuts, which the ranks share between them."""

    search: Search
    group: Group
    loader: LoaderConfig
    batch_size: int | None = None
    on_the_fly: bool = False
    normalize: Callable[[str], str] = str  # the recipe's text rule, for references and hypotheses

    def decode(self, name: str, cuts: CutIndex, metric: Metric = "wer") -> list[Decoded]:
        """Decode every cut once. Every rank gets all the results, in the order of their ids."""
        keep = self.search.method.nbest or 1
        decoded: list[Decoded] = []
        with self.group.apart():
            batches = self.encode(name, cuts, np.arange(len(cuts)))
            started = ((b.ids, b.references, self.search.submit(b.outputs)) for b in batches)
            # A batch's lists are read only after the model has run on the next batch.
            for (ids, references, lists), _ in pairwise(chain(started, [((), (), ())])):
                ranked = self.ranked(list(lists), list(references), metric)
                decoded += map(Decoded, ids, references, (found[:keep] for found in ranked))
        shares = self.group.gather(decoded)
        return sorted((row for share in shares for row in share), key=lambda row: row[:2])

    def units(
        self, reference: str, hypothesis: Hypothesis, metric: Metric
    ) -> tuple[list[str], list[str]]:
        """A normalised reference and a hypothesis, as they are scored."""
        if not self.search.model.tokenizer.is_written:
            texts = [reference, self.normalize(hypothesis.text)]
        else:
            spoken = (spoken_form(t, hypothesis.language) for t in (reference, hypothesis.text))
            texts = list(map(self.normalize, spoken))
        return scoring_units(texts[0], metric), scoring_units(texts[1], metric)

    def text_rule(self, decoded: Iterable[Decoded]) -> str | None:
        """What `units` did beyond the recipe's rule."""
        if not self.search.model.tokenizer.is_written:
            return None
        languages = [found for row in decoded if (found := row.hypotheses[0].language)]
        return describe_spoken_form(mode(languages) if languages else None)

    def ranked(self, lists: Lists, references: list[str], metric: Metric) -> Lists:
        """For an oracle method, sort each list by its errors against the reference."""
        if not self.search.method.is_oracle:
            return lists

        def errors(reference: str, hypothesis: Hypothesis) -> int:
            return count_errors(*self.units(reference, hypothesis, metric))

        pairs = zip(lists, references, strict=True)
        return [sorted(found, key=partial(errors, reference)) for found, reference in pairs]

    def encode(self, label: str, cuts: CutIndex, rows: np.ndarray) -> Iterator[EncodedBatch]:
        """The outputs for this rank's share of `rows`, longest first, in batches for the search."""
        batches = self._encode(label, cuts, rows)
        return (
            self._pool(batches)
            if self.search.pooled_utterances and not self.batch_size
            else batches
        )

    def _encode(self, label: str, cuts: CutIndex, rows: np.ndarray) -> Iterator[EncodedBatch]:
        group, model = self.group, self.search.model
        dataset = SpeechDataset(cuts, model.task.features, on_the_fly=self.on_the_fly)
        rows = rows[np.argsort(-cuts.frames[rows], kind="stable")][group.rank :: group.world_size]
        if not len(rows):
            return
        max_frames = round(self.loader.max_duration * FRAMES_PER_SECOND)
        requests = [
            request._replace(items=rows[request.items])
            for request in sorted_batches(cuts.frames[rows], max_frames, self.batch_size)
        ]
        batches = BatchLoader(dataset, self.loader.num_workers, group.device).load(requests)
        with progress_bar(label, len(rows), " cuts", shown=group.is_leader) as bar:
            for _ in requests:
                with self.group.watch("loading data"):
                    batch = next(batches)
                if batch.unreadable:  # a score without it would be wrong
                    raise UserError(batch.unreadable[0])
                outputs = model.encode(batch, self.search.reads)
                # Another toolkit may have prepared the cuts, by another rule.
                references = list(map(self.normalize, batch.texts))
                yield EncodedBatch(ids=batch.ids, references=references, outputs=outputs)
                bar.update(len(batch.ids))

    def _pool(self, batches: Iterable[EncodedBatch]) -> Iterator[EncodedBatch]:
        def joined() -> EncodedBatch:
            whole = EncodedBatch(
                ids=[name for encoded in pool for name in encoded.ids],
                references=[text for encoded in pool for text in encoded.references],
                outputs=Outputs.join([encoded.outputs for encoded in pool]),
            )
            pool.clear()
            return whole

        pool: list[EncodedBatch] = []
        room = 0
        for encoded in batches:
            if pool and len(encoded.ids) > room:
                yield joined()
            if not pool:  # this batch has the pool's longest utterance
                values = sum(tensor[0].numel() for tensor in encoded.outputs.tensors.values())
                room = min(
                    _POOLED_VALUES[self.search.model.device.type] // values,
                    self.search.pooled_utterances,
                )
            pool.append(encoded)
            room -= len(encoded.ids)
        if pool:
            yield joined()
