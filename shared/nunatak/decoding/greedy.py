"""The best path through CTC outputs."""

import torch
from torch import Tensor

from nunatak.data.tokenizer import BLANK_ID, Tokenizer
from nunatak.decoding.hypothesis import Hypothesis


class GreedySearch:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __call__(self, log_probs: Tensor, lengths: Tensor) -> list[list[Hypothesis]]:
        best, path = (t.cpu() for t in log_probs.max(dim=-1))  # (batch, frames)
        is_real = torch.arange(path.size(1)) < lengths[:, None]
        emits = is_real & (path != BLANK_ID)
        emits[:, 1:] &= path[:, 1:] != path[:, :-1]
        scores = best.masked_fill(~is_real, 0).sum(dim=1).tolist()
        results = []
        for row, keep, score in zip(path.numpy(), emits.numpy(), scores, strict=True):
            tokens = tuple(row[keep].tolist())
            results.append([Hypothesis(self._tokenizer.decode(tokens), tokens, score, score)])
        return results
