"""The second pass of --neural-lm."""

import numpy as np

from nunatak.decoding.beam.lodr import sentence_score
from nunatak.decoding.methods import NbestMethod
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.neural.loading import load_scorer
from nunatak.decoding.neural.lodr import load_lodr
from nunatak.decoding.neural.scorer import TextScorer
from nunatak.decoding.rescoring import Rescorer
from nunatak.decoding.search import Lists
from nunatak.text.words import split_words


class NeuralLmRescorer(Rescorer):
    name = "neural_lm"

    def __init__(self, scorer: TextScorer) -> None:
        self._scorer, self.source = scorer, scorer.source

    def __call__(self, outputs: Outputs, lists: Lists) -> list[list[float]]:
        scores = iter(self._scorer([each.text for found in lists for each in found]))
        return [[next(scores) for _ in found] for found in lists]


class WordCount(Rescorer):
    """Offsets the LM's preference for short texts."""

    name, scale_name = "length", "neural_length_bonus"

    def __call__(self, outputs: Outputs, lists: Lists) -> list[list[float]]:
        return [[len(split_words(each.text)) for each in found] for found in lists]


class FirstPassLm(Rescorer):
    """The n-gram's best weight is lower beside a neural LM than it is alone."""

    name, scale_name = "lm", "lm_scale_offset"

    def __call__(self, outputs: Outputs, lists: Lists) -> list[list[float]]:
        return [[each.lm_score for each in found] for found in lists]


class LodrRescorer(Rescorer):
    name = "lodr_lm"

    def __init__(self, method: NbestMethod, model: AcousticModel) -> None:
        self._lm, self.source = load_lodr(method.lodr_lm, model.tokenizer)

    def __call__(self, outputs: Outputs, lists: Lists) -> list[list[float]]:
        tables = self._lm.tables
        return [[sentence_score(tables, np.array(h.tokens, np.int64)) for h in f] for f in lists]


def neural_rescorers(method: NbestMethod, model: AcousticModel) -> list[Rescorer]:
    assert method.neural_lm
    lodr = [LodrRescorer(method, model)] if method.uses_lodr else []
    scorer = load_scorer(method.neural_lm, model.tokenizer, model.device, method.neural_lm_avg)
    ngram = [FirstPassLm()] if FirstPassLm.scale_name in method.scales() else []
    return [NeuralLmRescorer(scorer), WordCount(), *ngram, *lodr]
