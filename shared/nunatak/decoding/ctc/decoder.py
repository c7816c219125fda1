"""`nunatak.CtcDecoder`: the CTC beam search, for the outputs of any model."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nunatak.decoding.ctc.alignment import align_words
from nunatak.decoding.ctc.prefix_beam import BeamSearch
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.lm.hotwords import DEFAULT_BOOST, Hotwords, read_hotwords, spell_hotwords
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.timing.words import AlignedWord
from nunatak.errors import UserError
from nunatak.text.tokenizer.token_list import read_token_list

Array = np.ndarray | Tensor


class CtcDecoder:
    """Decodes CTC log-probabilities or logits, with an optional n-gram LM and hotwords.

    `tokens` has a string for each output, in which `|`, `▁` or a space ends a word. `blank` is the
    blank's index, or `len(tokens)` if the list lacks it. `lm` is an ARPA file. `hotwords` is a
    file, a list of phrases, or a boost for each phrase. See docs/reference/ctc-decoder.md.
    """

    def __init__(
        self,
        tokens: Sequence[str] | Mapping[str, int],
        blank: int = 0,
        lm: str | os.PathLike[str] | None = None,
        beam_size: int = 8,
        lm_scale: float = 0.5,
        length_bonus: float | None = None,
        *,
        hotwords: str | os.PathLike[str] | Iterable[str] | Mapping[str, float] = (),
        hotword_boost: float = DEFAULT_BOOST,
        tokens_per_frame: int = 16,
        token_beam: float = 8.0,
    ) -> None:
        self._tokenizer = tokenizer = read_token_list(tokens, blank)
        if isinstance(hotwords, str | os.PathLike):
            boosts = read_hotwords(Path(hotwords), tokenizer, hotword_boost)
        else:
            given = (
                hotwords
                if isinstance(hotwords, Mapping)
                else dict.fromkeys(hotwords, hotword_boost)
            )
            boosts = spell_hotwords((("hotwords", *each) for each in given.items()), tokenizer)
        self._hotwords = Hotwords(boosts, tokenizer) if boosts else None
        self._tokens_per_frame, self._token_beam, self._lm = tokens_per_frame, token_beam, None
        # These three may be changed between calls, as in tuning.
        self.beam_size, self.lm_scale = beam_size, lm_scale
        self.length_bonus = float(lm is not None) if length_bonus is None else length_bonus
        self._search(1)  # Bad settings are refused before a large LM is read.
        self._lm = None if lm is None else LanguageModel(Path(lm).expanduser(), tokenizer)

    def decode(self, log_probs: Array) -> Hypothesis:
        """The best hypothesis for one utterance's (frames, tokens)."""
        return self.decode_nbest(log_probs, 1)[0]

    def decode_nbest(self, log_probs: Array, n: int) -> list[Hypothesis]:
        """Up to `n` hypotheses with different texts, best first. `n` is at most the beam size."""
        return self._search(n).search_one(self._checked(log_probs))

    def decode_batch(
        self, log_probs: Array | Sequence[Array], lengths: Array | Sequence[int] | None = None
    ) -> list[Hypothesis]:
        """Decode a padded (utterances, frames, tokens), or a list of utterances, on threads."""
        sizes = [len(row) for row in log_probs]
        wanted = sizes if lengths is None else torch.as_tensor(lengths).tolist()
        if len(wanted) != len(sizes) or not all(
            isinstance(n, int) and 0 <= n <= size for n, size in zip(wanted, sizes, strict=True)
        ):
            raise UserError(
                f"`lengths` must hold a whole number of output frames for each of the {len(sizes)} "
                f"utterances, from 0 to {max(sizes, default=0)}."
            )
        search = self._search(1)
        rows = [self._checked(row[:n]) for row, n in zip(log_probs, wanted, strict=True)]
        return [found[0] for found in search.search_each(rows)]

    def align(self, log_probs: Array, hypothesis: Hypothesis) -> list[AlignedWord]:
        """The hypothesis's words with their frames and confidences, by forced alignment."""
        batch = torch.tensor(self._checked(log_probs)).log_softmax(dim=-1)[None]
        lengths = torch.tensor([len(log_probs)])
        return align_words(batch, lengths, [hypothesis.tokens], self._tokenizer)[0]

    def _search(self, nbest: int) -> BeamSearch:
        return BeamSearch(
            self._tokenizer,
            beam_size=self.beam_size,
            nbest=nbest,
            lm=self._lm,
            lm_scale=self.lm_scale,
            length_bonus=self.length_bonus,
            hotwords=self._hotwords,
            tokens_per_frame=self._tokens_per_frame,
            token_beam=self._token_beam,
        )

    def _checked(self, log_probs: Array) -> np.ndarray:
        if isinstance(log_probs, Tensor):
            log_probs = log_probs.detach().float().cpu().numpy()
        scores, size = np.require(log_probs, np.float32, ["C", "W"]), self._tokenizer.vocab_size
        if scores.ndim != 2 or scores.shape[1] != size:
            raise UserError(
                f"an utterance has the shape {scores.shape}, not (frames, {size}). Give one token "
                "for each of the model's outputs, and a batch to decode_batch."
            )
        if np.isnan(scores[:, self._tokenizer.blank_id]).any():
            raise UserError("the model's output holds NaN. Check its input, and its precision.")
        if len(scores) and scores[0].min() >= 0 and abs(scores[0].sum() - 1) < 0.01:
            raise UserError("these are probabilities. Give their logarithm, or the logits.")
        return scores
