"""Language modelling: the loss, and what a checkpoint needs for decoding."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from nunatak.data.batching.train_data import BaseBatch
from nunatak.files import digest
from nunatak.models.lm.base import NeuralLm
from nunatak.models.lm.config import LmConfig
from nunatak.models.lm.lstm import LstmLm
from nunatak.models.lm.transformer import TransformerLm
from nunatak.tasks.base import Task
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.loading import tokenizer_from_state

_MODELS = {"rnn": LstmLm, "transformer": TransformerLm}
_MAX_LOSS = 100  # so that a diverged model's perplexity stays finite


@dataclass(frozen=True)
class TextBatch(BaseBatch):
    """Padded sentences, without start or end tokens. A row of length 0 is a filler."""

    tokens: Tensor  # (rows, width)
    lengths: Tensor  # (rows,)

    @property
    def size(self) -> float:
        """The tokens to predict, which include each sentence's end."""
        return float(self.lengths.sum() + self.lengths.count_nonzero())


class LmTask(Task):
    """Trains an LM. The loss `nll` and the perplexity are per token."""

    model: NeuralLm
    metric = "perplexity"

    def __init__(self, config: LmConfig, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.model = _MODELS[config.lm_type](config, tokenizer)
        self.loss_weights = {"nll": 1.0}

    def forward(self, batch: TextBatch) -> dict[str, Tensor]:
        lengths = batch.lengths.to(batch.tokens.device, non_blocking=True)
        return {"nll": -(self.model(batch.tokens, lengths) * (lengths > 0)).sum()}

    def counts(self, batch: TextBatch) -> dict[str, float]:
        return {"nll": batch.size}

    def derived_metrics(self, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["nll"], _MAX_LOSS))}

    def identity(self) -> dict[str, Any]:
        config = self.model.config
        sizes = {name: getattr(config, name) for name in config.options_in_use if name != "dropout"}
        return sizes | {"the tokenizer": digest(self.model.tokenizer.state())}

    def description(self) -> dict[str, Any]:
        return {
            "task": "lm",
            "model_config": asdict(self.model.config),
            "tokenizer": self.model.tokenizer.state(),
        }

    @classmethod
    def from_description(cls, state: dict[str, Any], path: Path, recipe: Path | None) -> Self:
        return cls(LmConfig(**state["model_config"]), tokenizer_from_state(state["tokenizer"]))
