"""The best path through CTC outputs."""

from torch import Tensor

from nunatak.decoding.hypothesis import Hypothesis
from nunatak.tasks.asr import best_paths
from nunatak.text.tokenizer import Tokenizer


class GreedySearch:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __call__(self, log_probs: Tensor, lengths: Tensor) -> list[list[Hypothesis]]:
        return [
            [Hypothesis(self._tokenizer.decode(tokens), tokens, score, score)]
            for tokens, score in best_paths(log_probs, lengths)
        ]
