"""Running the model over this rank's share of a set."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nunatak.audio.fbank import FRAMES_PER_SECOND
from nunatak.batching.loader import BatchLoader
from nunatak.batching.plan import BatchRequest, sorted_batches
from nunatak.batching.train_data import LoaderConfig
from nunatak.data.index import CutIndex
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.lockstep import Lockstep
from nunatak.decoding.methods import Decoder
from nunatak.decoding.model import Outputs
from nunatak.errors import UserError
from nunatak.logs import progress_bar

# A frame of the beam search costs as much for one utterance as for dozens, so it takes several of
# the model's batches at once, up to this many values and prefixes.
_POOLED_VALUES = {"cpu": 1 << 25, "cuda": 1 << 28}
_POOLED_PREFIXES = 1 << 14


class EncodedBatch(NamedTuple):
    ids: list[str]
    references: list[str]
    outputs: Outputs


class Decoded(NamedTuple):
    id: str
    reference: str
    hypotheses: list[Hypothesis]


def duration(cuts: CutIndex) -> float:
    """In seconds."""
    return float(cuts.frames.sum()) / FRAMES_PER_SECOND


@dataclass(frozen=True)
class SetDecoder:
    decoder: Decoder
    loader: LoaderConfig
    batch_size: int | None
    lockstep: Lockstep
    normalize: Callable[[str], str] = str  # applied to a hypothesis before it is scored

    def decode(self, name: str, cuts: CutIndex) -> list[Decoded]:
        """Every cut once, by id, on every rank."""
        keep = self.decoder.config.nbest or 1
        decoded: list[Decoded] = []
        with self.lockstep.apart():
            for encoded in self.encode(name, cuts, np.arange(len(cuts))):
                lists = (
                    found[:keep] for found in self.decoder(encoded.outputs, encoded.references)
                )
                decoded += map(Decoded, encoded.ids, encoded.references, lists)
        shares = self.lockstep.group.gather(decoded)
        return sorted((row for share in shares for row in share), key=lambda row: row[:2])

    def encode(self, label: str, cuts: CutIndex, rows: np.ndarray) -> Iterator[EncodedBatch]:
        """The outputs for this rank's share of `rows`, longest first, in batches for the search."""
        batches = self._encode(label, cuts, rows)
        return self._pool(batches) if self.decoder.uses_beam and not self.batch_size else batches

    def _encode(self, label: str, cuts: CutIndex, rows: np.ndarray) -> Iterator[EncodedBatch]:
        group, model = self.lockstep.group, self.decoder.model
        dataset = model.dataset(cuts, self.loader.computes_features)
        rows = rows[np.argsort(-cuts.frames[rows], kind="stable")][group.rank :: group.world_size]
        if not len(rows):
            return
        max_frames = round(self.loader.max_duration * FRAMES_PER_SECOND)
        requests = [
            BatchRequest(request.shape, rows[request.cuts], request.speeds)
            for request in sorted_batches(cuts.frames[rows], max_frames, self.batch_size)
        ]
        batches = BatchLoader(dataset, self.loader.num_workers, group.device).load(requests)
        with progress_bar(label, len(rows), " cuts", shown=group.is_leader) as bar:
            for _ in requests:
                with self.lockstep.watch("loading data"):
                    batch = next(batches)
                if batch.unreadable:  # a score without it would be wrong
                    raise UserError(batch.unreadable[0])
                outputs = model.encode(batch, keep_hidden=self.decoder.uses_attention)
                yield EncodedBatch(batch.ids, batch.texts, outputs)
                bar.update(len(batch.ids))

    def _pool(self, batches: Iterable[EncodedBatch]) -> Iterator[EncodedBatch]:
        def joined() -> EncodedBatch:
            whole = EncodedBatch(
                [name for encoded in pool for name in encoded.ids],
                [text for encoded in pool for text in encoded.references],
                Outputs.join([encoded.outputs for encoded in pool]),
            )
            pool.clear()
            return whole

        pool: list[EncodedBatch] = []
        room = 0
        for encoded in batches:
            if pool and len(encoded.ids) > room:
                yield joined()
            if not pool:  # this batch has the pool's longest utterance
                tensors = encoded.outputs.log_probs, encoded.outputs.hidden
                values = sum(tensor[0].numel() for tensor in tensors if tensor is not None)
                room = min(
                    _POOLED_VALUES[self.decoder.model.device.type] // values,
                    _POOLED_PREFIXES // self.decoder.beam_size,
                )
            pool.append(encoded)
            room -= len(encoded.ids)
        if pool:
            yield joined()
