"""The scores of LODR's token n-gram, which stands for the acoustic model's internal LM.

Tokens that it lacks each score as <unk>. Sharing that out would make their subtraction a bonus.
"""

import numpy as np
from numpy.typing import NDArray

from nunatak.decoding.beam.jit import compiled, inlined
from nunatak.decoding.beam.scorers import ngram_score
from nunatak.decoding.lm.model import UNSCORED, LmTables


@inlined
def _score(lm: LmTables, state: int, token: int) -> tuple[float, int]:
    word = lm.tokens.word_ids[token]
    if word == UNSCORED:
        return 0.0, state
    return ngram_score(lm.ngrams, state, word)


@compiled
def sentence_score(lm: LmTables, tokens: NDArray[np.int64]) -> float:
    total, state = 0.0, lm.ngrams.start_state
    for token in tokens:
        score, state = _score(lm, state, token)
        total += score
    return total + ngram_score(lm.ngrams, state, lm.ngrams.end_word)[0]


@compiled
def advance(lm: LmTables, states: NDArray[np.int64], tokens: NDArray[np.int64]) -> None:
    for row in range(len(states)):
        states[row] = _score(lm, states[row], tokens[row])[1]


@compiled
def next_scores(lm: LmTables, states: NDArray[np.int64], scores: NDArray[np.float32]) -> None:
    """Fill (states, vocabulary + 1) with the score of each token, and then of the end."""
    for row in range(len(states)):
        for token in range(scores.shape[1] - 1):
            scores[row, token] = _score(lm, states[row], token)[0]
        scores[row, -1] = ngram_score(lm.ngrams, states[row], lm.ngrams.end_word)[0]
