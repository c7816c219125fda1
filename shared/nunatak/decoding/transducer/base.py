"""What both searches of a transducer share: word times, and the seams of long recordings."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
from torch import Tensor

from nunatak.decoding.config import Method
from nunatak.decoding.hypothesis import Hypothesis, TimedToken
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.search import LiveSearch
from nunatak.decoding.timing.seams import find_seam
from nunatak.decoding.timing.words import AlignedWord, words_of_timed
from nunatak.models.heads.transducer import Transducer


def timed_tokens(
    path: np.ndarray, scores: np.ndarray, blank_id: int, first_frame: int
) -> list[TimedToken]:
    """The tokens of a path, which has a token or a blank and its log-probability for each frame."""
    return [
        TimedToken(int(path[i]), first_frame + i, first_frame + i + 1, math.exp(scores[i]))
        for i in np.flatnonzero(path != blank_id).tolist()
    ]


class TransducerSearch(LiveSearch):
    """A frame-synchronous search, so each token has its emission time."""

    reads = ("hidden",)
    # On a GPU a frame costs about as much for one utterance as for a thousand.
    pooled_utterances = 1024

    def __init__(self, model: AcousticModel, method: Method) -> None:
        super().__init__(model, method)
        self.transducer = cast(Transducer, model.heads["transducer"])
        self.blank_id = model.tokenizer.blank_id

    def greedy_paths(self, outputs: Outputs, blank_penalty: float) -> tuple[Tensor, Tensor]:
        """Each frame's token and its log-probability, both (utterances, frames) on the CPU."""
        context = self.transducer.first_context(len(outputs.lengths), self.model.device)
        paths, scores, _ = self.transducer.greedy_paths(
            outputs["hidden"], outputs.lengths, context, blank_penalty
        )
        return paths.cpu(), scores.cpu()

    def align(self, outputs: Outputs, best: Sequence[Hypothesis]) -> list[list[AlignedWord]]:
        return [words_of_timed(hypothesis.timed, self.model.tokenizer) for hypothesis in best]

    def find_seam(self, earlier: Outputs, later: Outputs) -> int:
        paths, _ = self.greedy_paths(Outputs.join([earlier, later]), self.scales["blank_penalty"])
        return find_seam(paths[0], paths[1], self.model.tokenizer)
