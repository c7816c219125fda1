"""The head of a whole Whisper: its loss, and its greedy search in validation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nunatak.data.batching.batch import TOKEN_PADDING, Batch
from nunatak.models.base import Predictions
from nunatak.models.heads.attention import SequenceLoss
from nunatak.models.heads.base import Head
from nunatak.models.heads.config import LossConfig
from nunatak.models.layers import length_mask
from nunatak.models.whisper.decoder import WhisperDecoder
from nunatak.models.whisper.padding import FRAMES, STAND_INS, key_bias
from nunatak.models.whisper.search import Searcher, without_loops
from nunatak.text.tokenizer.whisper import WhisperTokenizer

# This share of the utterances is trained between two timestamps. faster-whisper asks for those by
# default, and a model forgets them if it never sees one.
_TIMESTAMPED = 0.3


class WhisperHead(Head):
    """The loss `att`. Each row of a batch's tokens begins with that of its language."""

    name = "whisper"

    def __init__(
        self,
        config: LossConfig,
        decoder: WhisperDecoder,
        tokenizer: WhisperTokenizer,
        weight: float,
    ) -> None:
        super().__init__(config, {"att": weight})
        self.searcher = Searcher(decoder, tokenizer)  # No submodule: the model stores the weights.
        self._sequence_loss = SequenceLoss()
        room = decoder.max_tokens - tokenizer.prompt_length + 1
        self.max_tokens = room // TOKEN_PADDING * TOKEN_PADDING - 1

    def losses(self, batch: Batch, predicted: Predictions, lengths: Tensor) -> dict[str, Tensor]:
        decoder, tokenizer, device = (
            self.searcher.decoder,
            self.searcher.tokenizer,
            batch.tokens.device,
        )
        rows, width = batch.tokens.shape
        lengths = lengths.to(device, non_blocking=True)
        counts = (batch.token_lengths.to(device, non_blocking=True) - 1).clamp(min=0)
        is_timed = torch.zeros_like(counts, dtype=torch.bool)
        if self.training:
            is_timed = torch.rand(rows, device=device) < _TIMESTAMPED
        # The text, the time of its end if it is timed, and the end token.
        speech = torch.where(lengths < FRAMES, lengths - STAND_INS, FRAMES)
        closing = torch.where(is_timed, tokenizer.no_timestamps_id + 1 + speech, tokenizer.eos_id)
        targets = torch.where(length_mask(counts + 1, width), closing[:, None], tokenizer.eos_id)
        targets = torch.where(
            length_mask(counts, width), F.pad(batch.tokens[:, 1:], (0, 1)), targets
        )
        prompt = self.searcher.prompt(batch.tokens[:, 0], is_timed)
        inputs, hidden = torch.cat([prompt, targets[:, :-1]], dim=1), predicted.hidden
        states = decoder(inputs, hidden, key_bias(lengths, hidden.size(1)))
        logits = decoder.logits(states[:, prompt.size(1) - 1 :])
        mask = length_mask(counts + 1 + is_timed, width)
        return {"att": self._sequence_loss(logits, targets, mask, self.config.label_smoothing)}

    def greedy_search(self, predicted: Predictions, lengths: Tensor) -> list[list[int]]:
        return self._search(predicted.hidden, lengths, None)

    def validation_search(
        self, batch: Batch, predicted: Predictions, lengths: Tensor
    ) -> list[list[int]]:
        return self._search(predicted.hidden, lengths, batch.tokens[:, 0])

    def languages(self, predicted: Predictions, lengths: Tensor) -> list[dict[str, float]]:
        detected = self.searcher.detect(self.searcher.start(predicted.hidden, lengths))
        codes = self.searcher.tokenizer.language_ids
        return [dict(zip(codes, row, strict=True)) for row in detected.languages.tolist()]

    @torch.no_grad()
    def _search(self, hidden: Tensor, lengths: Tensor, languages: Tensor | None) -> list[list[int]]:
        searcher, found = self.searcher, []
        size = searcher.rows_that_fit(hidden.size(1), hidden.device)
        for first in range(0, len(hidden), size):
            rows = slice(first, first + size)
            cache = searcher.start(hidden[rows], lengths[rows])
            chosen = searcher.detect(cache).best() if languages is None else languages[rows]
            frames = (lengths[rows] - STAND_INS * (lengths[rows] < FRAMES)).tolist()
            # Only a model that is still as it came pads every row. See `WhisperSearch`.
            suppressed = searcher.decoder.suppressed if cache.bias is None else ()
            lists = searcher.search(cache, chosen, frames, 1, suppressed)
            found += [without_loops(paths[0].tokens) for paths in lists]
        return found
