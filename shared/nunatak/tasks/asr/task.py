"""Speech recognition with CTC or a transducer, and the losses that the flags add to them."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.whisper_features import features_from_state
from nunatak.config import from_values
from nunatak.data.batching.batch import Batch
from nunatak.data.index import TokenCounts
from nunatak.files import digest
from nunatak.models.asr.assembly import WholeModel, attach_heads, rebuild_encoder
from nunatak.models.asr.model import AsrModel
from nunatak.models.base import CtcModel, Predictions
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.base import Encoder, causal_encoder
from nunatak.models.heads.transducer import Transducer
from nunatak.models.layers import length_mask
from nunatak.tasks.asr.joined_cuts import JoinCuts
from nunatak.tasks.asr.losses import ConsistencyLoss, SequenceLoss, attention_losses, ctc_losses
from nunatak.tasks.asr.transducer_loss import TransducerLoss
from nunatak.tasks.base import Evaluation, Task
from nunatak.tasks.config import LossConfig
from nunatak.text.scoring import Metric, count_errors, scoring_units
from nunatak.text.tokenizer import BLANK_ID, Tokenizer
from nunatak.text.tokenizer.loading import tokenizer_from_state

_CAUSAL_JOIN_SECONDS = 3.0


def best_paths(log_probs: Tensor, lengths: Tensor) -> list[tuple[tuple[int, ...], float]]:
    """The tokens and the score of each utterance's likeliest path. `lengths` is on the CPU."""
    best, path = (t.cpu() for t in log_probs.max(dim=-1))  # (batch, frames)
    is_real = length_mask(lengths, path.size(1))
    emits = is_real & (path != BLANK_ID)
    emits[:, 1:] &= path[:, 1:] != path[:, :-1]
    scores = best.masked_fill(~is_real, 0).sum(dim=1).tolist()
    rows = zip(path.numpy(), emits.numpy(), scores, strict=True)
    return [(tuple(row[keep].tolist()), score) for row, keep, score in rows]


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

    The losses are those of `ctc`, `inter`, `cr`, `att`, and a transducer's `simple` and `pruned`,
    that apply. All but `att` are divided by the same number of tokens, so their weights mean what
    they do in the papers. `tokenizers` has the final tokenizer, and then one for each inner layer
    of `--model hc_ctc`.
    """

    model: CtcModel
    metric: Metric

    def __init__(
        self,
        encoder: Encoder | WholeModel,
        tokenizers: Sequence[Tokenizer],
        features: FeatureConfig,
        heads: HeadsConfig,
        loss: LossConfig | None = None,
        metric: Metric = "wer",
    ) -> None:
        super().__init__()
        self.tokenizers, self.tokenizer = list(tokenizers), tokenizers[0]
        self.features, self.metric = features, metric
        self.loss_config = loss = loss or LossConfig()
        self.model = attach_heads(encoder, heads, [each.vocab_size for each in tokenizers])
        has_ctc, has_transducer = (head in self.model.heads for head in ("ctc", "transducer"))
        uses_k2 = has_ctc and loss.ctc_loss == "k2"
        self.why_no_graph = "k2's CTC loss reads tensors on the host" if uses_k2 else ""
        offers = {"ctc": has_ctc and not uses_k2, "transducer": has_transducer}
        self.kernels = {name: False for name in offers if offers[name]}  # See `kernels.switch`.
        att_rate = 0.0 if self.model.decoder is None else heads.att_rate
        ctc_share = loss.ctc_loss_scale * has_ctc if has_transducer else 1 - att_rate
        weights = {
            "pruned": float(has_transducer),
            "simple": loss.simple_loss_scale * has_transducer,
            "ctc": ctc_share * (1 - self.model.inter_weight),
            "inter": ctc_share * self.model.inter_weight,
            "cr": ctc_share * loss.cr_loss_scale if loss.cr_ctc else 0.0,
            "att": att_rate,
        }
        self.loss_weights = {name: weight for name, weight in weights.items() if weight}
        seconds = loss.join_seconds
        if seconds is None and causal_encoder(self.model):
            seconds = _CAUSAL_JOIN_SECONDS
        self._join_cuts = JoinCuts(seconds, tokenizers) if seconds else None
        if has_transducer:
            self._transducer_loss = TransducerLoss(loss)
        if "cr" in self.loss_weights:
            self._consistency_loss = ConsistencyLoss()
        if "att" in self.loss_weights:
            self._sequence_loss = SequenceLoss(loss.label_smoothing)

    @property
    def transducer(self) -> Transducer | None:
        return self.model.transducer if isinstance(self.model, AsrModel) else None

    def identity(self) -> dict[str, Any]:
        return self.model.identity() | {
            "the tokenizer": digest(self.tokenizer.state()),
            "the inner tokenizers": digest([inner.state() for inner in self.tokenizers[1:]]),
            "the starting model": self.origin,
            "the feature settings": asdict(self.features),
        }

    def description(self) -> dict[str, Any]:
        return (
            self.model.description()
            | {
                "task": "ctc",  # A subclass's losses play no part in decoding, so it is not named.
                "tokenizer": self.tokenizer.state(),
                "inter_tokenizers": [inner.state() for inner in self.tokenizers[1:]],
                "features": asdict(self.features),
                "metric": self.metric,
            }
        )

    @classmethod
    def from_description(cls, state: dict[str, Any], path: Path, recipe: Path | None) -> Self:
        tokenizers = [state["tokenizer"], *state.get("inter_tokenizers", ())]
        return cls(
            rebuild_encoder(state, path, recipe),
            tokenizers=[tokenizer_from_state(each) for each in tokenizers],
            features=features_from_state(state["features"]),
            heads=from_values(HeadsConfig, state["model_config"]),
            metric=state["metric"],
        )

    def min_frames(self, counts: TokenCounts) -> np.ndarray:
        """A search needs an output frame for each token, and CTC one more between equal ones."""
        needed = counts.tokens + counts.repeats if "ctc" in self.model.heads else counts.tokens
        return self.model.min_input_frames(np.maximum(1, needed))

    def ramps(self) -> dict[str, Tensor]:
        config, ramps = self.loss_config, {}
        if config.cr_warmup_steps:
            ramps["cr"] = (self.step / config.cr_warmup_steps).clamp(max=1)
        if self.transducer and config.transducer_warmup_steps:
            # The band means little until the simple joiner has learned to align.
            progress = (self.step / config.transducer_warmup_steps).clamp(max=1)
            ramps["simple"] = progress + (1 - progress) / config.simple_loss_scale
            ramps["pruned"] = 0.1 + 0.9 * progress
        return ramps

    def counts(self, batch: Batch) -> dict[str, float]:
        tokens = float(batch.token_lengths[: len(batch.ids)].sum())
        ends = {"att": len(batch.ids)}  # The attention decoder also predicts each sentence's end.
        return {name: tokens + ends.get(name, 0) for name in self.loss_weights}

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
        config, lengths = self.loss_config, self.model.output_lengths(batch.feature_lengths)
        backend = "kernel" if self.kernels.get("ctc") else config.ctc_loss
        ctc = functools.partial(ctc_losses, lengths=lengths, backend=backend)
        final = batch.tokens, batch.token_lengths
        losses = {}
        # Training leaves out the cuts that are too short, so there an infinity must show. But cuts
        # that only just fit may not fit once they are joined.
        may_not_fit = not self.training or self._join_cuts is not None
        if self.transducer:
            problem = self.transducer, predicted.hidden, batch.tokens, lengths, batch.token_lengths
            losses = self._transducer_loss(*problem, use_kernel=self.kernels["transducer"])
            if may_not_fit:
                losses = {name: x.masked_fill(x.isposinf(), 0) for name, x in losses.items()}
        if "ctc" in self.model.heads:
            losses["ctc"] = ctc(predicted.logits, *final, may_not_fit=may_not_fit)
        if "inter" in self.loss_weights:
            finer = list(zip(batch.inter_tokens, batch.inter_token_lengths, strict=True))
            may_not_fit = may_not_fit or bool(finer)  # Finer tokens need more frames.
            levels = [
                ctc(logits, *(finer[level] if finer else final), may_not_fit=may_not_fit)
                for level, logits in enumerate(predicted.inner_logits)
            ]
            losses["inter"] = torch.stack(levels).mean(dim=0)
        if "cr" in self.loss_weights and self.training:
            losses["cr"] = self._consistency_loss(predicted.logits, predicted.mask)
        elif "cr" in self.loss_weights:  # Validation has one view, which agrees with itself.
            losses["cr"] = 0 * batch.weights
        if "att" in self.loss_weights:
            losses["att"] = attention_losses(
                self.model, predicted.hidden, predicted.mask, *final, self._sequence_loss
            )
        return losses

    def _greedy_tokens(self, predicted: Predictions, lengths: Tensor) -> list[Sequence[int]]:
        """A model with both heads is judged by its transducer, as decoding judges it by default."""
        if self.transducer is None:
            return [tokens for tokens, _ in best_paths(predicted.log_probs, lengths)]
        context = self.transducer.first_context(len(lengths), predicted.hidden.device)
        paths = self.transducer.greedy_paths(predicted.hidden, lengths, context)[0].cpu()
        return [path[path != BLANK_ID].tolist() for path in paths]

    def evaluate(self, batch: Batch) -> Evaluation:
        """Score a batch by its losses, and by the error rate of greedy search."""
        predicted = self.model.predict(batch.features, batch.feature_lengths)
        sums = {name: loss.item() for name, loss in self._summed(batch, predicted).items()}
        result = Evaluation(sums=sums, counts=self.counts(batch))
        result.sums[self.metric] = result.counts[self.metric] = 0
        paths = self._greedy_tokens(predicted, self.model.output_lengths(batch.feature_lengths))
        for name, text, tokens in zip(batch.ids, batch.texts, paths, strict=False):
            decoded = self.tokenizer.decode(tokens)
            reference, hypothesis = (scoring_units(t, self.metric) for t in (text, decoded))
            result.sums[self.metric] += 100 * count_errors(reference, hypothesis)
            result.counts[self.metric] += len(reference)
            result.samples[name] = f"{text} -> {decoded}"
        return result
