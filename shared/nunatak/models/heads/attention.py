"""The attention head: the loss, rescoring and greedy search of an autoregressive decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.data.batching.batch import Batch
from nunatak.models.base import Predictions
from nunatak.models.heads.base import Head
from nunatak.models.heads.config import LossConfig
from nunatak.models.layers import length_mask
from nunatak.text.tokenizer import Tokenizer


class SequenceLoss(nn.Module):
    """The cross-entropy of each sequence, with label smoothing."""

    is_compiled = True

    def forward(self, logits: Tensor, targets: Tensor, mask: Tensor, smoothing: float) -> Tensor:
        """`logits` is (rows, steps, vocabulary), and `targets` and `mask` are (rows, steps)."""
        losses = F.cross_entropy(
            logits.float().flatten(0, 1),
            targets.flatten(),
            reduction="none",
            label_smoothing=smoothing,
        )
        return (losses.view_as(targets) * mask).sum(dim=1)


class AttentionHead(Head):
    """The loss `att` of the model's `decoder`, which has the interface of `AttentionDecoder`."""

    name = "attention"

    def __init__(
        self, config: LossConfig, decoder: nn.Module, tokenizer: Tokenizer, weight: float
    ) -> None:
        super().__init__(config, {"att": weight})
        self.sos_id, self.eos_id = tokenizer.sos_id, tokenizer.eos_id
        self.run_decoder = decoder.__call__  # Not a submodule: the model stores its weights.
        self._sequence_loss = SequenceLoss()

    def score(
        self, hidden: Tensor, mask: Tensor, tokens: Tensor, counts: Tensor, smoothing: float = 0.0
    ) -> Tensor:
        """The log-probability of each sequence, including its end token.

        `tokens` is (batch * n, width), with n consecutive sequences for each utterance, and must
        be wider than the longest. `counts` is (batch * n,).
        """
        width, counts = tokens.size(1), counts.to(tokens.device, non_blocking=True)
        targets = torch.where(length_mask(counts, width), tokens, self.eos_id)
        logits = self.run_decoder(F.pad(targets[:, :-1], (1, 0), value=self.sos_id), hidden, mask)
        return -self._sequence_loss(logits, targets, length_mask(counts + 1, width), smoothing)

    def losses(self, batch: Batch, predicted: Predictions, lengths: Tensor) -> dict[str, Tensor]:
        inputs = predicted.hidden, predicted.mask, batch.tokens, batch.token_lengths
        return {"att": -self.score(*inputs, self.config.label_smoothing)}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"att": batch.num_tokens + len(batch.ids)}  # Each sentence also has an end token.

    @torch.no_grad()
    def greedy_search(self, predicted: Predictions, lengths: Tensor) -> list[list[int]]:
        """A row ends at its end token, or at one token per encoder frame if the decoder loops."""
        found: list[list[int]] = [[] for _ in lengths]
        limits, rows = lengths.tolist(), list(range(len(lengths)))
        while rows:
            prefixes = torch.tensor([[self.sos_id, *found[row]] for row in rows])
            memory = predicted.hidden[rows], predicted.mask[rows]
            logits = self.run_decoder(prefixes.to(predicted.hidden.device), *memory)
            best = zip(rows, logits[:, -1].argmax(dim=-1).tolist(), strict=True)
            going_on = {row: token for row, token in best if token != self.eos_id}
            for row, token in going_on.items():
                found[row].append(token)
            rows = [row for row in going_on if len(found[row]) < limits[row]]
        return found
