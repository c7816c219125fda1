"""The options of a neural language model. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass, fields
from typing import Literal

from nunatak.config import option
from nunatak.errors import UserError

_ONLY_FOR = {"embedding_dim": "rnn", "nhead": "transformer", "feedforward_dim": "transformer"}


@dataclass(frozen=True)
class LmConfig:
    """Model."""

    lm_type: Literal["rnn", "transformer"] = option("rnn", "An LSTM, or a Transformer.")
    hidden_dim: int = option(384, "Hidden size.", at_least=2)
    num_layers: int = option(1, "Number of layers.", at_least=1)
    embedding_dim: int | None = option(
        None, "The LSTM's embedding size. (default: --hidden-dim)", at_least=1
    )
    nhead: int = option(4, "Number of attention heads.", at_least=1)
    feedforward_dim: int | None = option(
        None, "Feed-forward dimension. (default: 4 times --hidden-dim)", at_least=1
    )
    tie_weights: bool = option(True, "Share the embedding with the output layer.")
    dropout: float = option(0.1, "Dropout rate.", at_least=0, at_most=0.9)

    def __post_init__(self) -> None:
        if self.lm_type == "transformer" and self.hidden_dim % (2 * self.nhead):
            raise UserError(
                f"--hidden-dim {self.hidden_dim} must be a multiple of twice --nhead {self.nhead}."
            )
        if self.tie_weights and self.input_dim != self.hidden_dim:
            raise UserError(
                f"--embedding-dim {self.input_dim} differs from --hidden-dim {self.hidden_dim}, "
                "so it needs --tie-weights false."
            )

    @property
    def input_dim(self) -> int:
        return (self.lm_type == "rnn" and self.embedding_dim) or self.hidden_dim

    @property
    def options_in_use(self) -> list[str]:
        names = [field.name for field in fields(self)]
        return [name for name in names if _ONLY_FOR.get(name, self.lm_type) == self.lm_type]
