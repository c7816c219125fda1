"""Greedy search for any head, such as an attention decoder or a recipe's own."""

import torch

from nunatak.decoding.config import Method
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.search import Lists, Scales, Search
from nunatak.models.base import Predictions
from nunatak.models.layers import length_mask


class HeadGreedy(Search):
    """Calls the main head's `greedy_search`, as validation does. It has no scores and no times."""

    backend = "head"

    def __init__(self, model: AcousticModel, method: Method) -> None:
        super().__init__(model, method)
        self.reads = ("hidden", "log_probs") if "ctc" in model.heads else ("hidden",)

    @torch.inference_mode()
    def search(self, outputs: Outputs, scales: Scales) -> Lists:
        model, hidden = self.model, outputs["hidden"]
        mask = length_mask(outputs.lengths.to(model.device), hidden.size(1))
        predicted = Predictions(outputs.tensors.get("log_probs"), hidden, mask, [])
        with model.precision.autocast(model.device):
            rows = model.task.model.main_head.greedy_search(predicted, outputs.lengths)
        return [[Hypothesis(model.tokenizer.decode(row), tuple(row))] for row in rows]
