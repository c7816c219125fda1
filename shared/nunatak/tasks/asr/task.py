"""The ASR task: an encoder, trained through the losses of its heads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nunatak.audio.features import Features
from nunatak.config import from_values
from nunatak.data.batching.batch import Batch
from nunatak.data.index import TokenCounts
from nunatak.errors import UserError
from nunatak.files import digest
from nunatak.models.asr.assembly import (
    OwnHeads,
    SkipInit,
    WholeModel,
    attach_heads,
    describe_heads,
    rebuild_encoder,
    rebuild_heads,
)
from nunatak.models.asr.model import AsrModel
from nunatak.models.base import Predictions, SpeechModel
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.base import Encoder, causal_encoder
from nunatak.models.heads.base import Head
from nunatak.models.heads.config import LossConfig
from nunatak.models.pretrained.registry import stored_features
from nunatak.tasks.asr.joined_cuts import JoinCuts
from nunatak.tasks.base import Evaluation, Task
from nunatak.text.scoring import Metric, count_errors, scoring_units
from nunatak.text.spoken import spoken_form
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.loading import tokenizer_from_state
from nunatak.text.tokenizer.multilingual import MultilingualTokenizer

_CAUSAL_JOIN_SECONDS = 3.0


def _both_views(batch: Batch) -> Batch:
    """A batch of twice the rows, each at half its weight, whose second half is the second view."""
    assert batch.second_view is not None
    return replace(
        batch,
        features=torch.cat([batch.features, batch.second_view]),
        tokens=batch.tokens.repeat(2, 1),
        weights=batch.weights.repeat(2) / 2,
        feature_lengths=batch.feature_lengths.repeat(2),
        token_lengths=batch.token_lengths.repeat(2),
        inter_tokens=batch.inter_tokens.repeat(1, 2, 1),
        inter_token_lengths=batch.inter_token_lengths.repeat(1, 2),
    )


class AsrTask(Task):
    """Trains an encoder and its heads to recognise speech. Override `losses` to change the loss.

    The built-in heads give the losses `ctc`, `inter`, `cr`, `att`, and RNN-T's `simple` and
    `pruned`. All but `att` are normalised by the same token count, so their weights mean what they
    do in the papers. `tokenizers` has the final tokenizer, then one for each intermediate level of
    `--model hc_ctc`. `own_heads` maps each `Head` class of the recipe to its config.
    """

    model: SpeechModel
    metric: Metric
    normalize: Callable[[str], str] = str  # the text rule for hypotheses in validation

    def __init__(
        self,
        encoder: Encoder | WholeModel,
        tokenizers: Sequence[Tokenizer],
        features: Features,
        heads: HeadsConfig,
        loss: LossConfig | None = None,
        metric: Metric = "wer",
        own_heads: OwnHeads | None = None,
    ) -> None:
        super().__init__()
        self.tokenizers, self.tokenizer = list(tokenizers), tokenizers[0]
        self.features, self.metric = features, metric
        self.loss_config = loss = loss or LossConfig()
        self.own_heads = dict(own_heads or {})
        self.model = attach_heads(encoder, heads, tokenizers, loss, self.own_heads)
        seconds = loss.join_seconds
        if seconds is None and causal_encoder(self.model):
            seconds = _CAUSAL_JOIN_SECONDS
        self._join_cuts = JoinCuts(seconds, tokenizers) if seconds else None
        self.loss_weights = {}
        for head in self.model.heads.values():
            if taken := self.loss_weights.keys() & head.loss_weights:
                raise UserError(f"two heads have a loss named {min(taken)!r}. Rename the recipe's.")
            self.loss_weights |= head.loss_weights
            self.why_no_graph = self.why_no_graph or head.why_no_graph
            head.has_joined_cuts = bool(seconds)

    def _of_all_heads(self, read: Callable[[Head], Mapping[str, Any]]) -> dict[str, Any]:
        return {name: x for head in self.model.heads.values() for name, x in read(head).items()}

    @property
    def kernels(self) -> dict[str, bool]:
        """The loss kernels, which a CUDA graph needs."""
        return self._of_all_heads(lambda head: getattr(head, "kernels", {}))

    def identity(self) -> dict[str, Any]:
        own = {k: v for config in self.own_heads.values() for k, v in asdict(config).items()}
        return (
            own
            | self.model.identity()
            | {
                "the tokenizer": digest(self.tokenizer.state()),
                "the inner tokenizers": digest([inner.state() for inner in self.tokenizers[1:]]),
                "the starting model": self.origin,
                "the feature settings": self.features.state(),
            }
        )

    def description(self) -> dict[str, Any]:
        described = (
            self.model.description()
            | {
                "task": "ctc",  # A subclass's losses play no part in decoding, so it is not named.
                "tokenizer": self.tokenizer.state(),
                "inter_tokenizers": [inner.state() for inner in self.tokenizers[1:]],
                "features": self.features.state(),
                "metric": self.metric,
            }
        )
        return described | ({"own_heads": describe_heads(self.own_heads)} if self.own_heads else {})

    @classmethod
    def from_description(cls, state: dict[str, Any], path: Path, recipe: Path | None) -> Self:
        tokenizers = [state["tokenizer"], *state.get("inter_tokenizers", ())]
        encoder = rebuild_encoder(state, path, recipe)
        own_heads = rebuild_heads(state, path, recipe)
        with SkipInit():
            return cls(
                encoder,
                tokenizers=[tokenizer_from_state(each) for each in tokenizers],
                features=stored_features(state),
                heads=from_values(HeadsConfig, state["model_config"]),
                metric=state["metric"],
                own_heads=own_heads,
            )

    def min_frames(self, counts: TokenCounts) -> np.ndarray:
        needed = np.max([head.min_frames(counts) for head in self.model.heads.values()], axis=0)
        return self.model.min_input_frames(np.maximum(1, needed))

    @property
    def max_frames(self) -> int | None:
        return self.model.encoder.max_input_frames if isinstance(self.model, AsrModel) else None

    @property
    def max_tokens(self) -> int | None:
        return min(filter(None, (h.max_tokens for h in self.model.heads.values())), default=None)

    def ramps(self) -> dict[str, Tensor]:
        return self._of_all_heads(lambda head: head.ramps(self.step))

    def counts(self, batch: Batch) -> dict[str, float]:
        own = self._of_all_heads(lambda head: head.counts(batch))
        return {name: own.get(name, batch.num_tokens) for name in self.loss_weights}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if isinstance(self.model, AsrModel):
            self.model.encoder.follow_training(self.step, self.step_size)
        if self._join_cuts and self.training:
            batch = self._join_cuts(batch)
        if self.loss_config.cr_ctc and self.training:
            batch = _both_views(batch)
        return self._summed(batch, self.model.predict(batch.features, batch.feature_lengths))

    def _summed(self, batch: Batch, predicted: Predictions) -> dict[str, Tensor]:
        losses = self.losses(batch, predicted)
        return {name: (loss * batch.weights).sum() for name, loss in losses.items()}

    def losses(self, batch: Batch, predicted: Predictions) -> dict[str, Tensor]:
        """Return each loss in `loss_weights` as a (rows,) tensor, with one value for each row."""
        lengths = self.model.output_lengths(batch.feature_lengths)
        return self._of_all_heads(
            lambda head: head.losses(batch, predicted, lengths) if head.loss_weights else {}
        )

    def _languages(self, batch: Batch) -> Sequence[str | None]:
        if not isinstance(self.tokenizer, MultilingualTokenizer):
            return [None] * len(batch.ids)
        codes = {token: code for code, token in self.tokenizer.language_ids.items()}
        return [codes.get(token) for token in batch.tokens[:, 0].tolist()]

    def evaluate(self, batch: Batch) -> Evaluation:
        """Score a batch by its losses, and by the error rate of greedy search."""
        predicted = self.model.predict(batch.features, batch.feature_lengths)
        sums = {name: loss.item() for name, loss in self._summed(batch, predicted).items()}
        result = Evaluation(sums=sums, counts=self.counts(batch))
        result.sums[self.metric] = result.counts[self.metric] = 0
        lengths = self.model.output_lengths(batch.feature_lengths)
        paths = self.model.main_head.validation_search(batch, predicted, lengths)
        rows = zip(batch.ids, batch.texts, paths, self._languages(batch), strict=False)
        for name, text, tokens, language in rows:
            decoded = self.normalize(self.tokenizer.decode(tokens))
            texts = [text, decoded]
            if self.tokenizer.is_written:
                texts = [spoken_form(each, language) for each in texts]
            reference, hypothesis = (scoring_units(each, self.metric) for each in texts)
            result.sums[self.metric] += 100 * count_errors(reference, hypothesis)
            result.counts[self.metric] += len(reference)
            result.samples[name] = f"{text} -> {decoded}"
        return result
