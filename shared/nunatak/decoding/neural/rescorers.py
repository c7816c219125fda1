"""The second pass of --neural-lm."""

from nunatak.decoding.methods import NbestMethod
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.neural.loading import load_scorer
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

    name, scale_name = "length", "rescoring_length_bonus"

    def __call__(self, outputs: Outputs, lists: Lists) -> list[list[float]]:
        return [[len(split_words(each.text)) for each in found] for found in lists]


def neural_rescorers(method: NbestMethod, model: AcousticModel) -> list[Rescorer]:
    assert method.neural_lm
    scorer = load_scorer(method.neural_lm, model.tokenizer, model.device)
    return [NeuralLmRescorer(scorer), WordCount()]
