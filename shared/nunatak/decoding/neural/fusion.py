"""Shallow fusion of a neural LM, and LODR, for the CTC and RNN-T beam searches.

Each hypothesis has a slot in a table of what its next token would add to its score, which the
compiled search reads. After a frame in which hypotheses took a token, one batched step of the LM
fills new slots for them all.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from nunatak.decoding.beam import lodr
from nunatak.decoding.beam.hypotheses import Records
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.methods import BeamMethod
from nunatak.decoding.neural.loading import is_huggingface, load_lm
from nunatak.decoding.neural.lodr import load_lodr
from nunatak.decoding.search import Scales, Search
from nunatak.errors import UserError
from nunatak.models.lm.base import LmState, NeuralLm

_STATE_VALUES = {"cpu": 1 << 27, "cuda": 1 << 30}  # for the utterances that are searched together
_FIRST_ROOM = 16  # tokens that a Transformer's state holds at first; it doubles when it is full


@dataclass(frozen=True)
class NeuralFusion:
    """The LMs and their weights. It holds no search state."""

    lm: NeuralLm
    lodr_lm: LanguageModel | None = None
    scale: float = 0.0
    lodr_scale: float = 0.0  # negative
    token_bonus: float = 0.0

    def at(self, scales: Scales) -> "NeuralFusion | None":
        """With these weights. None while tuning is at an earlier stage."""
        if "neural_lm_scale" not in scales:
            return None
        return replace(
            self,
            scale=scales["neural_lm_scale"],
            lodr_scale=scales.get("lodr_lm_scale", 0.0),
            token_bonus=scales["neural_length_bonus"],
        )

    def groups(self, utterances: int, places: int, frames: int) -> Iterator[slice]:
        """Divide a batch, so that the slots fit in memory even if each frame adds a token."""
        values = sum(part.numel() for part in self.lm.start_state(1, frames))
        values += 3 * self.lm.tokenizer.vocab_size
        size = max(1, _STATE_VALUES[self.lm.device.type] // (places * values))
        return (slice(first, first + size) for first in range(0, utterances, size))

    def slots(self, count: int) -> "Slots":
        return Slots(self, count)


class Slots:
    """The LMs' state for all hypotheses of some utterances. Slot 0 starts as the empty one's."""

    @torch.inference_mode()
    def __init__(self, fusion: NeuralFusion, count: int) -> None:
        self._fusion, self._lm, self._room = fusion, fusion.lm, _FIRST_ROOM
        self._states = self._lm.start_state(count, self._room)
        self._lengths, self._lodr_states = np.zeros((2, count), np.int64)
        columns = self._lm.tokenizer.vocab_size + 1  # The last one is the sentence's end.
        self.gains = np.zeros((count, columns), np.float32)  # weighted, for the compiled search
        # Unweighted, for the neural LM and for LODR: the next token's scores, and the sums so far.
        self._next, self._sums = np.zeros((2, count, columns), np.float32), np.zeros((2, count))
        if fusion.lodr_lm:
            self._lodr_states[0] = fusion.lodr_lm.tables.ngrams.start_state
        first = np.zeros(1, np.int64)
        self._step(first, first, first + self._lm.sos_id)

    @torch.inference_mode()
    def read(self, beams: Records, sizes: NDArray[np.integer]) -> None:
        """Give a slot to each hypothesis of (utterances, places) that has just taken a token."""
        is_live = np.arange(beams.shape[1]) < sizes[:, None]
        is_new = is_live & beams["is_unread"]
        if not is_new.any():
            return
        parents = beams["neural_slot"][is_new].astype(np.int64)
        tokens = beams["label"][is_new].astype(np.int64) >> 1
        is_free = np.ones(len(self.gains), bool)
        is_free[beams["neural_slot"][is_live & ~is_new]] = False
        slots = np.flatnonzero(is_free)[: len(parents)]  # A parent's is read before it is reused.
        beams["neural_slot"][is_new], beams["is_unread"][is_new] = slots, False
        self._sums[:, slots] = self._sums[:, parents] + self._next[:, parents, tokens]
        self._lengths[slots] = self._lengths[parents] + 1
        if self._lengths[slots].max() > self._room:
            self._grow()
        if self._fusion.lodr_lm:
            states = self._lodr_states[parents]
            lodr.advance(self._fusion.lodr_lm.tables, states, tokens)
            self._lodr_states[slots] = states
        self._step(parents, slots, tokens)

    def scores(self, slot: int) -> dict[str, float]:
        """The unweighted scores of a whole sentence, under the names of the rescorers."""
        neural, ngram = (self._sums[:, slot] + self._next[:, slot, -1]).tolist()
        return {"neural_lm": neural} | ({"lodr_lm": ngram} if self._fusion.lodr_lm else {})

    def _step(self, parents: np.ndarray, slots: np.ndarray, tokens: np.ndarray) -> None:
        fusion, lm = self._fusion, self._lm
        before, after, read = torch.from_numpy(np.stack([parents, slots, tokens])).to(lm.device)
        log_probs, state = lm.step(read, tuple(part[before] for part in self._states))
        for table, part in zip(self._states, state, strict=True):
            table[after] = part
        scores = np.zeros((2, len(slots), self.gains.shape[1]), np.float32)
        scores[0, :, :-1] = log_probs.cpu().numpy()
        scores[0, :, -1] = scores[0, :, lm.eos_id]
        if fusion.lodr_lm:
            lodr.next_scores(fusion.lodr_lm.tables, self._lodr_states[slots], scores[1])
        gains = fusion.scale * scores[0] + fusion.lodr_scale * scores[1]
        gains[:, :-1] += fusion.token_bonus
        self._next[:, slots], self.gains[slots] = scores, gains

    def _grow(self) -> None:
        self._room *= 2
        larger: LmState = self._lm.start_state(len(self.gains), self._room)
        for table, part in zip(larger, self._states, strict=True):
            table[tuple(map(slice, part.shape))] = part
        self._states = larger


def load_neural_fusion(search: Search, method: BeamMethod) -> NeuralFusion:
    """Load the LMs, and set the search's `sources`."""
    path, model = method.neural_lm, search.model
    assert path
    other_tokens = UserError(
        f"{path} has other tokens than {model.path}, so it can only rescore. Leave out "
        f"--neural-lm-fusion, or train an LM with nunatak train-lm --tokens-from {model.path}."
    )
    if is_huggingface(path):
        raise other_tokens
    lm, source = load_lm(path, model.tokenizer, model.device, method.neural_lm_avg)
    if lm.tokenizer.symbols != model.tokenizer.symbols:
        raise other_tokens
    sources, lodr_lm = {"neural_lm": source}, None
    if method.uses_lodr:
        lodr_lm, sources["lodr_lm"] = load_lodr(method.lodr_lm, model.tokenizer)
    search.sources = sources
    return NeuralFusion(lm, lodr_lm)
