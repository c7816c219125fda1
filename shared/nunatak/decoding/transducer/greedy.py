"""Batched RNN-T greedy search, with at most one token per frame."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.model import Outputs
from nunatak.decoding.search import Lists, Progress, Scales
from nunatak.decoding.transducer.base import TransducerSearch, timed_tokens


@dataclass
class _StreamState:
    """One stream's predictor context and frame count."""

    context: Tensor  # (1, context_size)
    frames: int = 0


class TransducerGreedy(TransducerSearch):
    """Takes the likeliest token of every frame, given the tokens that it has taken before."""

    backend = "transducer"

    def search(self, outputs: Outputs, scales: Scales) -> Lists:
        paths, scores = self.greedy_paths(outputs, scales["blank_penalty"])
        lists = []
        for path, row in zip(paths.numpy(), scores.numpy(), strict=True):
            timed, score = timed_tokens(path, row, self.blank_id, first_frame=0), float(row.sum())
            lists.append([Hypothesis.from_timed(timed, self.model.tokenizer, score, score)])
        return lists

    def start(self) -> _StreamState:
        return _StreamState(self.transducer.first_context(1, self.model.device))

    def advance(self, states: Sequence[_StreamState], outputs: Outputs) -> list[Progress]:
        paths, scores, contexts = self.transducer.greedy_paths(
            outputs["hidden"],
            outputs.lengths,
            torch.cat([state.context for state in states]),
            self.scales["blank_penalty"],
        )
        progress = []
        rows = zip(paths.cpu().numpy(), scores.cpu().numpy(), outputs.lengths.tolist(), strict=True)
        for state, context, (path, row, length) in zip(
            states, contexts.split(1), rows, strict=True
        ):
            timed = timed_tokens(path, row, self.blank_id, state.frames)
            state.context, state.frames = context, state.frames + length
            progress.append(Progress(timed, (), state.frames))
        return progress
