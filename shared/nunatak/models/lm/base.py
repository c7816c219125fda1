"""The contract of a neural language model: whole sentences at once, or one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.layers import length_mask
from nunatak.models.lm.config import LmConfig
from nunatak.text.tokenizer import NO_TOKEN, Tokenizer

# Each tensor has one row per hypothesis, and keeps its other sizes from step to step. So a beam
# gathers a state with `part[index]`, and stores it in a table with `table_part[slots] = part`.
LmState = tuple[Tensor, ...]


class NeuralLm(nn.Module):
    """A causal LM over the tokens of `tokenizer`. Scores are natural logs, in float32.

    A sentence is read from `sos_id` and ends with `eos_id`. The blank stands in for either where
    the vocabulary lacks it. No row's score depends on the other rows or on padding.
    """

    def __init__(self, config: LmConfig, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        self.sos_id, self.eos_id = (
            tokenizer.blank_id if token == NO_TOKEN else token
            for token in (tokenizer.sos_id, tokenizer.eos_id)
        )
        size = tokenizer.vocab_size
        self.embedding = nn.Embedding(size, config.input_dim)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.dropout = nn.Dropout(config.dropout)
        self.output = None if config.tie_weights else nn.Linear(config.hidden_dim, size, bias=False)
        self.output_bias = nn.Parameter(torch.zeros(size))

    @property
    def device(self) -> torch.device:
        return self.output_bias.device

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """The (rows,) log-probabilities of whole sentences, their ends included.

        `tokens` is (rows, width), without start or end tokens, and padded with any value.
        """
        lengths = lengths.to(tokens.device, non_blocking=True)
        tokens = tokens.where(length_mask(lengths, tokens.size(1)), self.eos_id)
        inputs = self.dropout(self.embedding(F.pad(tokens, (1, 0), value=self.sos_id)))
        targets = F.pad(tokens, (0, 1), value=self.eos_id)
        scores = self._log_probs(self._read(inputs)).gather(2, targets[..., None]).squeeze(2)
        return scores.where(length_mask(lengths + 1, targets.size(1)), 0).sum(dim=1)

    def start_state(self, rows: int, max_tokens: int) -> LmState:
        """The state before `sos_id`, with room for that and for `max_tokens` further steps."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, tokens: Tensor, state: LmState) -> tuple[Tensor, LmState]:
        """Read (rows,) tokens. Return the next token's log-probabilities (rows, vocabulary).

        Rows may be at different lengths. `state` may be overwritten, so pass a gathered copy.
        """
        hidden, state = self._read_one(self.embedding(tokens), state)
        return self._log_probs(hidden), state

    def _log_probs(self, hidden: Tensor) -> Tensor:
        weight = (self.output or self.embedding).weight
        return F.linear(self.dropout(hidden), weight, self.output_bias).float().log_softmax(dim=-1)

    def _read(self, inputs: Tensor) -> Tensor:
        """Embeddings (rows, width, dim) to hidden states, causally."""
        raise NotImplementedError

    def _read_one(self, inputs: Tensor, state: LmState) -> tuple[Tensor, LmState]:
        """Embeddings (rows, dim) to hidden states."""
        raise NotImplementedError
