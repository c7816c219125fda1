"""The CTC prefix beam search over a batch: its settings, its threads and its results."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from nunatak.decoding.beam import MAX_BEAM_SIZE, check_nbest
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.lm.hotwords import Hotwords
from nunatak.decoding.lm.model import LanguageModel
from nunatak.errors import UserError
from nunatak.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nunatak.decoding.beam.ctc import Emissions
    from nunatak.decoding.beam.lattice import Lattice
    from nunatak.decoding.neural.fusion import NeuralFusion, Slots

MAX_TOKENS_PER_FRAME, MAX_WEIGHT = 128, 100
LM_SWING = 12.0  # nats that an n-gram LM may yet give one prefix over another
RECOMBINATION_FRAMES = 8  # Recombining more often costs more than it saves.
_TASKS_PER_THREAD = 8
_PATHS_PER_TEXT = 4  # Many paths can spell one text, so an n-best list stops looking at some point.


class BeamSearch:
    """A CTC prefix beam search, with optional shallow fusion of LMs and hotwords.

    It ranks by `CTC score + lm_scale * LM score + length_bonus * length + hotword boosts`.
    Length is in the LM's units, or in tokens if there is no LM. A frame offers its best
    `tokens_per_frame` tokens that lie within `token_beam` nats of its best output. A search for the
    best hypothesis alone also drops prefixes that are far behind. A search is cheap to make, since
    `lm` and `hotwords` hold the tables.

    It runs on the CPU, an utterance at a time on each of `torch.get_num_threads()` threads. With
    `neural`, a batch's utterances advance together, and share each step of that LM.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        beam_size: int = 8,
        nbest: int = 1,
        lm: LanguageModel | None = None,
        lm_scale: float = 0.5,
        length_bonus: float = 0.0,
        hotwords: Hotwords | None = None,
        tokens_per_frame: int = 16,
        token_beam: float = 8.0,
        neural: "NeuralFusion | None" = None,
    ) -> None:
        _check_range("--beam-size", beam_size, 1, MAX_BEAM_SIZE)
        check_nbest(nbest, beam_size)
        _check_range("--nbest", nbest, 1, beam_size)
        _check_range("--lm-scale", lm_scale, 0, MAX_WEIGHT)
        _check_range("--length-bonus", length_bonus, -MAX_WEIGHT, MAX_WEIGHT)
        _check_range("tokens_per_frame", tokens_per_frame, 1, MAX_TOKENS_PER_FRAME)
        _check_range("token_beam", token_beam, 0, 1000)
        from nunatak.decoding.beam import ctc, hypotheses, scorers  # Greedy search needs no numba.

        self._ctc = ctc
        self._tokenizer, self._nbest, size = tokenizer, nbest, tokenizer.vocab_size
        # A prefix that is far behind never comes first, unless a large bonus is still to come.
        wants_best = nbest == 1 and not hotwords and not neural
        margin = token_beam + abs(length_bonus) + (LM_SWING * lm_scale if lm else 0)
        score_beam = margin if wants_best else math.inf
        period = 0 if neural else RECOMBINATION_FRAMES  # No two prefixes share such an LM's state.
        self._pruning = ctc.Pruning(
            beam_size, tokens_per_frame, float(token_beam), score_beam, period
        )
        self._blank, self._neural = tokenizer.blank_id, neural
        self._scorers = scorers.make_scorers(lm, hotwords, lm_scale, length_bonus, size)
        self._tokens = np.arange(size, dtype=np.int32)
        self._tokens[list(tokenizer.special_ids - {tokenizer.unk_id})] = hypotheses.NONE

    def __call__(self, log_probs: Tensor, lengths: Tensor) -> list[list[Hypothesis]]:
        """Up to `nbest` hypotheses for each utterance, which differ in their text."""
        return list(self.submit(log_probs, lengths))

    def submit(self, log_probs: Tensor, lengths: Tensor) -> Iterator[list[Hypothesis]]:
        """Start on a batch, and return at once. The iterator waits for each utterance's result.

        A GPU keeps each frame's likely tokens, so that only those are copied to the host.
        """
        if log_probs.size(2) != self._tokenizer.vocab_size:
            raise ValueError(f"{log_probs.size(2)} outputs for {self._tokenizer.vocab_size} tokens")
        log_probs, rows = log_probs.detach().float(), list(enumerate(lengths.tolist()))
        if log_probs.is_cpu:
            return self.search_each([log_probs[i, :n].contiguous().numpy() for i, n in rows])
        count, token_beam = self._pruning.tokens_per_frame, self._pruning.token_beam
        count += int((self._tokens < 0).sum())  # Tokens that are never written may be the best.
        pruned = *_best_columns(log_probs, count, token_beam), log_probs[..., self._blank]
        scores, columns, blanks = (each.contiguous().cpu().numpy() for each in pruned)
        tokens, emissions = self._tokens[columns], self._ctc.Emissions
        utterances = [emissions(scores[i, :n], tokens[i, :n], blanks[i, :n]) for i, n in rows]
        return self._fused(utterances) if self._neural else _on_threads(self._search, utterances)

    def search_each(self, utterances: Sequence[np.ndarray]) -> Iterator[list[Hypothesis]]:
        if self._neural:
            return self._fused([self._emissions(each) for each in utterances])
        threaded = len(utterances) > 1 and torch.get_num_threads() > 1
        return (_on_threads if threaded else map)(self.search_one, utterances)

    def search_one(self, log_probs: np.ndarray) -> list[Hypothesis]:
        """Search one utterance's (frames, tokens), in contiguous float32, on this thread."""
        return self._search(self._emissions(log_probs))

    def _emissions(self, log_probs: np.ndarray) -> "Emissions":
        return self._ctc.Emissions(log_probs, self._tokens[None], log_probs[:, self._blank].copy())

    def _search(self, emissions: "Emissions") -> list[Hypothesis]:
        return self._best(self._ctc.search(emissions, self._scorers, self._pruning))

    def _fused(self, utterances: Sequence["Emissions"]) -> Iterator[list[Hypothesis]]:
        assert self._neural
        size, frames = self._pruning.beam_size, max(len(each.blanks) for each in utterances)
        for rows in self._neural.groups(len(utterances), size, frames):
            slots = self._neural.slots(len(utterances[rows]) * size)
            scorers = self._scorers._replace(neural=slots.gains)
            found = self._ctc.search_together(utterances[rows], scorers, self._pruning, slots.read)
            yield from (self._best(lattice, slots) for lattice in found)

    def _best(self, lattice: "Lattice", slots: "Slots | None" = None) -> list[Hypothesis]:
        found: dict[str, Hypothesis] = {}
        for path in lattice.best_paths(len(lattice.beam) + _PATHS_PER_TEXT * self._nbest):
            text, scores = self._tokenizer.decode(path.tokens), (path.am_score, path.lm_score)
            parts = slots.scores(lattice.beam[path.place]["neural_slot"]) if slots else {}
            found.setdefault(
                text, Hypothesis(text, path.tokens, -path.cost, *scores, rescores=parts)
            )
            if len(found) == self._nbest:
                break
        return list(found.values())


def _on_threads(
    search: Callable[[Any], list[Hypothesis]], utterances: Sequence[Any]
) -> Iterator[list[Hypothesis]]:
    """A task holds several utterances, since handing one over can take as long as its search."""
    threads = torch.get_num_threads()
    size = max(1, len(utterances) // (_TASKS_PER_THREAD * threads))
    tasks = [utterances[first : first + size] for first in range(0, len(utterances), size)]
    pool = ThreadPoolExecutor(threads)
    results = pool.map(lambda task: list(map(search, task)), tasks)
    pool.shutdown(wait=False)
    return chain.from_iterable(results)


def _best_columns(log_probs: Tensor, count: int, token_beam: float) -> tuple[Tensor, Tensor]:
    """Each frame's `count` best scores and their columns, in the order of the columns.

    Of scores that tie for the last place the earlier columns stay, which `topk` does not promise.
    """
    scores, columns = log_probs.topk(min(count + 1, log_probs.size(2)))
    is_tied = (scores[..., -1] == scores[..., -2]) & (
        scores[..., -1] >= scores[..., 0] - token_beam
    )
    columns = columns[..., :count]
    columns[is_tied] = log_probs[is_tied].argsort(dim=1, descending=True, stable=True)[:, :count]
    columns = columns.sort().values
    return log_probs.gather(2, columns), columns


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise UserError(f"{name} {value} is out of range. Use a value from {low} to {high}.")
