"""Scores texts with a neural LM, in length-sorted batches of bounded memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nunatak.decoding.lm.units import Alphabet
from nunatak.decoding.search import Source
from nunatak.errors import UserError
from nunatak.models.lm.base import NeuralLm
from nunatak.text.tokenizer import Tokenizer

_VALUES_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 28}  # logits and activations in one call
_ACTIVATIONS = 1 << 13  # about the most values that a token has in one layer
_REMEMBERED_TEXTS = 1 << 18  # enough for tuning's n-best lists, which each round asks for again
_MIN_COVERAGE = 0.25  # the share of the acoustic model's tokens that the LM must be able to write


class Window(NamedTuple):
    """A text's tokens, or a part of them if they exceed the LM's context."""

    tokens: list[int]
    context: int = 0  # how many leading tokens are read and not scored


class TextScorer(ABC):
    """Maps texts to their natural-log probabilities, and remembers the latest ones."""

    def __init__(self, source: Source, vocab_size: int, device: torch.device) -> None:
        self.source, self._device = source, device
        self._batch_tokens = _VALUES_AT_ONCE[device.type] // (vocab_size + _ACTIVATIONS)
        self._known: dict[str, float] = {}

    @abstractmethod
    def _windows(self, text: str) -> list[Window]: ...

    @abstractmethod
    def _score(self, tokens: Tensor, lengths: Tensor, contexts: Tensor) -> Tensor:
        """The (rows,) scores of windows. Padding is on the right, so a causal LM ignores it."""

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> list[float]:
        if len(self._known) > _REMEMBERED_TEXTS:
            self._known.clear()
        new = dict.fromkeys((text for text in texts if text not in self._known), 0.0)
        rows = [(text, window) for text in new for window in self._windows(text)]
        rows.sort(key=lambda row: -len(row[1].tokens))
        done = 0
        while done < len(rows):
            width = max(1, len(rows[done][1].tokens))
            batch = rows[done : done + max(1, self._batch_tokens // (width + 1))]
            columns = (
                [[*each.tokens, *[0] * (width - len(each.tokens))] for _, each in batch],
                [len(each.tokens) for _, each in batch],
                [each.context for _, each in batch],
            )
            scores = self._score(*(torch.tensor(each).to(self._device) for each in columns))
            for (text, _), score in zip(batch, scores.tolist(), strict=True):
                new[text] += score
            done += len(batch)
        self._known |= new
        return [self._known[text] for text in texts]


class CheckpointScorer(TextScorer):
    """An LM of `nunatak train-lm`, on any tokens: a text is recased and tokenized for it."""

    def __init__(self, lm: NeuralLm, source: Source, written_by: Tokenizer) -> None:
        super().__init__(source, lm.tokenizer.vocab_size, lm.device)
        self._lm, self._alphabet = lm, Alphabet(lm.tokenizer)
        pieces = [written_by.decode([token]) for token in written_by.text_ids]
        if sum(self._alphabet.spell(p) is not None for p in pieces) < _MIN_COVERAGE * len(pieces):
            raise UserError(
                f"{source.name}: its tokens cannot write this model's text. Give --neural-lm an "
                "LM of the same language."
            )

    def _windows(self, text: str) -> list[Window]:
        words = (self._alphabet.spell(word) or word for word in text.split())
        return [Window(self._lm.tokenizer.encode(" ".join(words)))]  # Its context has no limit.

    def _score(self, tokens: Tensor, lengths: Tensor, contexts: Tensor) -> Tensor:
        return self._lm(tokens, lengths)
