"""Greedy search with a transducer, over a whole batch and with at most one token a frame."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nunatak.decoding.config import SearchConfig
from nunatak.decoding.ctc.alignment import AlignedWord, words_of_spans
from nunatak.decoding.ctc.seams import find_seam
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.search import Lists, Scales, Search, SearchFolders
from nunatak.models.asr.transducer import Transducer
from nunatak.text.tokenizer import BLANK_ID, UNKNOWN_ID


@torch.inference_mode()
def greedy_paths(transducer: Transducer, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return the token of each frame and its log-probability, both (batch, frames) on the CPU.

    As in icefall, `<unk>` counts as a blank.
    """
    frames = transducer.project_frames(hidden.float())
    context = torch.full((len(hidden), transducer.sizes.context_size), -1, device=hidden.device)
    context[:, -1] = BLANK_ID
    tokens, scores = [], []
    for frame in frames.unbind(1):
        score, token = transducer.join(frame, transducer.predict(context)).log_softmax(-1).max(-1)
        token = token.masked_fill(token == UNKNOWN_ID, BLANK_ID)
        moved = torch.cat([context[:, 1:], token[:, None]], dim=1)
        context = moved.where(token[:, None] != BLANK_ID, context)
        tokens.append(token)
        scores.append(score)
    return torch.stack(tokens, dim=1).cpu(), torch.stack(scores, dim=1).cpu()


class TransducerGreedy(Search):
    """Takes the likeliest token of every frame, given the tokens that it has taken before."""

    reads = ("hidden",)
    backend = "transducer"

    def __init__(self, model: AcousticModel, config: SearchConfig, _: SearchFolders) -> None:
        super().__init__(model, config)
        transducer = model.task.model.transducer
        assert isinstance(transducer, Transducer)
        self._transducer = transducer

    def _paths(self, outputs: Outputs) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each utterance's tokens and scores, without the frames of padding."""
        for length, tokens, scores in zip(
            outputs.lengths.tolist(),
            *greedy_paths(self._transducer, outputs["hidden"]),
            strict=True,
        ):
            yield tokens[:length], scores[:length]

    def at_scales(
        self, outputs: Outputs, points: Sequence[Scales], references: Sequence[str] | None
    ) -> Iterator[Lists]:
        lists = []
        for path, scores in self._paths(outputs):
            tokens, score = tuple(path[path != BLANK_ID].tolist()), float(scores.sum())
            text = self.model.tokenizer.decode(tokens)
            lists.append([Hypothesis(text=text, tokens=tokens, score=score, am_score=score)])
        yield lists

    def align(self, outputs: Outputs, tokens: Sequence[Sequence[int]]) -> list[list[AlignedWord]]:
        """`tokens` are what this search found, so it finds their frames by running again."""
        if not any(tokens):
            return [[] for _ in tokens]
        words = []
        for path, scores in self._paths(outputs):
            frames = (path != BLANK_ID).nonzero()[:, 0].tolist()
            spans = [(frame, frame + 1, float(scores[frame].exp())) for frame in frames]
            words.append(words_of_spans(path[frames].tolist(), spans, self.model.tokenizer))
        return words

    def find_seam(self, earlier: Outputs, later: Outputs) -> int:
        paths = [next(self._paths(window))[0] for window in (earlier, later)]
        return find_seam(paths[0], paths[1], self.model.tokenizer)
