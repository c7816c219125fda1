"""The beam search: its settings, its loop over frames and its results."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nunatak.decoding.ctc.candidates import Candidates
from nunatak.decoding.ctc.prefixes import Prefixes, extend
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.labels import MAX_BEAM_SIZE, check_nbest, search_device
from nunatak.decoding.lm.fixed_point import IMPOSSIBLE, ONE, Array, Device, library, place
from nunatak.decoding.lm.hotwords import Hotwords
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.lm.scorers import make_scorers
from nunatak.errors import UserError
from nunatak.text.tokenizer import BLANK_ID, Tokenizer

# These keep fixed-point scores inside int64.
MAX_TOKENS_PER_FRAME, MAX_WEIGHT = 128, 100


class BeamSearch:
    """A CTC prefix beam search over a batch, with an optional language model and hotwords.

    It ranks by `CTC score + lm_scale * LM score + length_bonus * length + hotword boosts`.
    Length is in the LM's units, or in tokens if there is no LM. A frame offers its best
    `tokens_per_frame` tokens that lie within `token_beam` nats of its best output. A search is
    cheap to make, since `lm` and `hotwords` hold the tables; they follow the log-probs' device.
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
    ) -> None:
        _check_range("--beam-size", beam_size, 1, MAX_BEAM_SIZE)
        check_nbest(nbest, beam_size)
        _check_range("--nbest", nbest, 1, beam_size)
        _check_range("--lm-scale", lm_scale, 0, MAX_WEIGHT)
        _check_range("--length-bonus", length_bonus, -MAX_WEIGHT, MAX_WEIGHT)
        _check_range("tokens_per_frame", tokens_per_frame, 1, MAX_TOKENS_PER_FRAME)
        _check_range("token_beam", token_beam, 0, 1000)
        self._tokenizer = tokenizer
        self._beam_size, self._nbest = beam_size, nbest
        self._tokens_per_frame, self._token_beam = tokens_per_frame, token_beam
        self._try_breaks = lm is not None and lm.needs_breaks
        self._scorers = make_scorers(lm, lm_scale, length_bonus, hotwords)

    def __call__(self, log_probs: Tensor, lengths: Tensor) -> list[list[Hypothesis]]:
        """Up to `nbest` hypotheses for each utterance, which differ in their text."""
        if log_probs.size(2) != self._tokenizer.vocab_size:
            raise ValueError(f"{log_probs.size(2)} outputs for {self._tokenizer.vocab_size} tokens")
        if not len(log_probs):
            return []
        device = search_device(log_probs)
        candidates = Candidates(
            log_probs.detach().float(), lengths, self._tokens_per_frame, self._token_beam
        )
        scores, paths = self._search(candidates, device)
        results = dict(zip(candidates.order, map(self._best, scores, paths), strict=True))
        return [results[row] for row in range(len(results))]

    def _search(
        self, candidates: Candidates, device: Device
    ) -> tuple[list[list[list[int]]], NDArray[np.int64]]:
        """Return (utterances, beam, 3) total, CTC and LM scores, and the tokens of each step."""
        scorers = [scorer.on(device) for scorer in self._scorers]
        shape = self._beam_size, len(candidates.order)
        beam = Prefixes.start(*shape, scorers, device)
        finished, moves = [], []
        for step in candidates.steps(self._try_breaks, device):
            if (active := len(step.blank_scores)) < beam.am.shape[1]:
                finished.append(beam.select(slice(active, None)))
                beam = beam.select(slice(active))
            beam, parents, tokens = extend(beam, step, scorers)
            moves.append((parents, tokens))
        xp, parts = library(beam.am), [beam, *reversed(finished)]
        am = xp.hstack([part.am for part in parts]) + place(candidates.skipped_scores, device)
        totals, lm_scores = am, xp.zeros_like(am)
        for i, scorer in enumerate(scorers):
            bonus, lm_score = scorer.finish(xp.concatenate([part.states[i] for part in parts], 2))
            totals, lm_scores = totals + bonus, lm_scores + lm_score
        scores = place(xp.stack([totals, am, lm_scores]), None)
        return scores.T.tolist(), _trace_back(moves, *shape).T

    def _best(self, scores: list[list[int]], paths: NDArray[np.int64]) -> list[Hypothesis]:
        found: dict[str, Hypothesis] = {}
        for i in sorted(range(len(scores)), key=lambda i: -scores[i][0]):
            total, am, lm = scores[i]
            if len(found) == self._nbest or am < IMPOSSIBLE // 2:
                break
            tokens = tuple(paths[i][paths[i] != BLANK_ID].tolist())
            text = self._tokenizer.decode(tokens)
            found.setdefault(text, Hypothesis(text, tokens, total / ONE, am / ONE, lm / ONE))
        return list(found.values())


def _trace_back(moves: list[tuple[Array, Array]], beam_size: int, utterances: int) -> Array:
    """Find the token or blank that each final prefix gained, as (steps, beam, utterances)."""
    paths = np.full((len(moves), beam_size, utterances), BLANK_ID)
    if not moves:
        return paths
    xp = library(moves[0][0])
    parents, tokens = (place(xp.hstack(parts), None) for parts in zip(*moves, strict=True))
    places = np.tile(np.arange(beam_size)[:, None], utterances)
    end = parents.shape[1]
    for step in reversed(range(len(moves))):
        active = moves[step][0].shape[1]
        cells = places[:, :active], np.arange(end - active, end)
        paths[step, :, :active], places[:, :active] = tokens[cells], parents[cells]
        end -= active
    return paths


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise UserError(f"{name} {value} is out of range. Use a value from {low} to {high}.")
