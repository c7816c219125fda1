"""CTC greedy search, for whole utterances and for streams."""

import math
from collections.abc import Sequence

from torch import Tensor

from nunatak.decoding.hypothesis import Hypothesis, TimedToken
from nunatak.models.heads.ctc import best_paths
from nunatak.text.tokenizer import Tokenizer


class GreedySearch:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __call__(self, log_probs: Tensor, lengths: Tensor) -> list[list[Hypothesis]]:
        return [
            [Hypothesis(self._tokenizer.decode(tokens), tokens, score, score)]
            for tokens, score in best_paths(log_probs, lengths, self._tokenizer.blank_id)
        ]


class PathSoFar:
    """One stream's best path, whose last token may continue in the next chunk."""

    def __init__(self, blank_id: int) -> None:
        self._blank_id, self.frames = blank_id, 0
        self._latest: TimedToken | None = None

    def extend(self, path: Sequence[int], scores: Sequence[float]) -> list[TimedToken]:
        """Collapse the next frames' best tokens, given with their log-probabilities."""
        by_start: dict[int, TimedToken] = {}
        for frame, (token, score) in enumerate(zip(path, scores, strict=False), self.frames):
            if token == self._blank_id:
                continue
            timed, latest = TimedToken(token, frame, frame + 1, math.exp(score)), self._latest
            if latest and (latest.token, latest.end) == (token, frame):
                probability = max(latest.probability, timed.probability)
                timed = timed._replace(start=latest.start, probability=probability)
            self._latest = by_start[timed.start] = timed
        self.frames += len(path)
        return list(by_start.values())
