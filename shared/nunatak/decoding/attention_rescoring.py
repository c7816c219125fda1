"""Scores n-best lists with the model's attention decoder."""

from collections.abc import Sequence
from typing import cast

import torch

from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.rescoring import Rescorer
from nunatak.decoding.search import Lists
from nunatak.models.heads.attention import AttentionHead
from nunatak.models.layers import length_mask

_VALUES_AT_ONCE = 1 << 25  # logits and attention weights in one call of the decoder


class AttentionRescorer(Rescorer):
    """Teacher-forces each hypothesis. Many utterances share a call of the decoder."""

    name, reads = "attention", ("hidden",)

    def __init__(self, model: AcousticModel) -> None:
        self._model, self._head = model, cast(AttentionHead, model.heads["attention"])

    def __call__(self, outputs: Outputs, lists: Lists) -> list[list[float]]:
        width = 1 + max(len(hypothesis.tokens) for found in lists for hypothesis in found)
        values = width * (self._model.tokenizer.vocab_size + outputs["hidden"].size(1))
        most = max(1, _VALUES_AT_ONCE // values)  # sequences in a call
        pieces = [
            (row, found[start : start + most])
            for row, found in enumerate(lists)
            for start in range(0, len(found), most)
        ]
        pieces.sort(key=lambda piece: -len(piece[1]))  # the short ones of a call are padded
        scored: list[list[float]] = [[] for _ in lists]
        while pieces:
            size = len(pieces[0][1])
            call, pieces = pieces[: most // size], pieces[most // size :]
            sequences = [
                found[i].tokens if i < len(found) else () for _, found in call for i in range(size)
            ]
            memory = Outputs.join([outputs.slice(row) for row, _ in call])
            scores = self._score(memory, sequences)
            for number, (row, found) in enumerate(call):
                scored[row] += scores[number * size :][: len(found)]
        return scored

    @torch.inference_mode()
    def _score(self, outputs: Outputs, sequences: Sequence[Sequence[int]]) -> list[float]:
        """Each utterance has the same number of `sequences`, consecutively."""
        device, lengths = self._model.device, torch.tensor([*map(len, sequences)])
        width = int(lengths.max()) + 1
        tokens = torch.tensor([[*s, *[0] * (width - len(s))] for s in sequences])
        mask = length_mask(outputs.lengths.to(device), outputs["hidden"].size(1))
        with self._model.precision.autocast(device):
            return self._head.score(outputs["hidden"], mask, tokens.to(device), lengths).tolist()
