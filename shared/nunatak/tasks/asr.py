"""Speech recognition with CTC, and the losses that a model or the flags add to it."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nunatak.audio.fbank import FeatureConfig
from nunatak.batching.batch import Batch
from nunatak.config import from_values
from nunatak.data.index import TokenCounts
from nunatak.files import digest
from nunatak.models.asr.assembly import WholeModel, attach_heads, rebuild_encoder
from nunatak.models.asr.model import AsrModel
from nunatak.models.asr.transducer import TransducerSizes
from nunatak.models.base import CtcModel, Predictions
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.base import Encoder
from nunatak.models.layers import length_mask
from nunatak.tasks.asr_losses import ConsistencyLoss, SequenceLoss, attention_losses, ctc_losses
from nunatak.tasks.base import Evaluation, Task
from nunatak.tasks.config import LossConfig
from nunatak.text.scoring import Metric, count_errors, scoring_units
from nunatak.text.tokenizer import BLANK_ID, Tokenizer, tokenizer_from_state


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

    The losses are `ctc` and, where they apply, `inter`, `cr` and `att`. All but `att` are divided
    by the same number of tokens, so their weights mean what they do in the papers. `tokenizers`
    has the final tokenizer, and then one for each inner layer of `--model hc_ctc`.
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
        self.kernels = {"ctc": False} if loss.ctc_loss == "torch" else {}  # See `kernels.switch`.
        self.why_no_graph = "" if self.kernels else "k2's CTC loss reads tensors on the host"
        self.model = attach_heads(encoder, heads, [each.vocab_size for each in tokenizers])
        att_rate = 0.0 if self.model.decoder is None else heads.att_rate
        weights = {
            "ctc": (1 - att_rate) * (1 - self.model.inter_weight),
            "inter": (1 - att_rate) * self.model.inter_weight,
            "cr": (1 - att_rate) * loss.cr_loss_scale if loss.cr_ctc else 0.0,
            "att": att_rate,
        }
        self.loss_weights = {name: weight for name, weight in weights.items() if weight}
        if "cr" in self.loss_weights:
            self._consistency_loss = ConsistencyLoss()
        if "att" in self.loss_weights:
            self._sequence_loss = SequenceLoss(loss.label_smoothing)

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
        task = cls(
            rebuild_encoder(state, path, recipe),
            tokenizers=[tokenizer_from_state(each) for each in tokenizers],
            features=FeatureConfig(**state["features"]),
            heads=from_values(HeadsConfig, state["model_config"]),
            metric=state["metric"],
        )
        if (stored := state.get("transducer")) and isinstance(task.model, AsrModel):
            sizes = from_values(TransducerSizes, stored)
            task.model.add_transducer(sizes, has_ctc=stored["has_ctc"])
        return task

    def min_frames(self, counts: TokenCounts) -> np.ndarray:
        """CTC needs an output frame for each token, and one more between equal neighbours."""
        return self.model.min_input_frames(np.maximum(1, counts.tokens + counts.repeats))

    def ramps(self) -> dict[str, Tensor]:
        steps = self.loss_config.cr_warmup_steps
        return {"cr": (self.step / steps).clamp(max=1)} if steps else {}

    def counts(self, batch: Batch) -> dict[str, float]:
        tokens = float(batch.token_lengths[: len(batch.ids)].sum())
        ends = {"att": len(batch.ids)}  # The attention decoder also predicts each sentence's end.
        return {name: tokens + ends.get(name, 0) for name in self.loss_weights}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if isinstance(self.model, AsrModel):
            self.model.encoder.follow_training(self.step, self.step_seconds)
        if self.loss_config.cr_ctc and self.training:
            batch = _both_views(batch)
        return self._summed(batch, self.model.predict(batch.features, batch.feature_lengths))

    def _summed(self, batch: Batch, predicted: Predictions) -> dict[str, Tensor]:
        losses = self.losses(batch, predicted)
        return {name: (loss * batch.weights).sum() for name, loss in losses.items()}

    def losses(self, batch: Batch, predicted: Predictions) -> dict[str, Tensor]:
        """Return each loss in `loss_weights` as a (rows,) tensor, with one value for each cut."""
        config, lengths = self.loss_config, self.model.output_lengths(batch.feature_lengths)
        backend = "kernel" if self.kernels.get("ctc") else config.ctc_loss
        ctc = functools.partial(ctc_losses, lengths=lengths, backend=backend)
        final = batch.tokens, batch.token_lengths
        # Training leaves out the cuts that are too short, so there an infinity must show.
        losses = {"ctc": ctc(predicted.logits, *final, may_not_fit=not self.training)}
        if "inter" in self.loss_weights:
            finer = list(zip(batch.inter_tokens, batch.inter_token_lengths, strict=True))
            may_not_fit = bool(finer) or not self.training  # Finer tokens need more frames.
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

    def evaluate(self, batch: Batch) -> Evaluation:
        """Score a batch by its losses, and by the error rate of greedy search."""
        predicted = self.model.predict(batch.features, batch.feature_lengths)
        sums = {name: loss.item() for name, loss in self._summed(batch, predicted).items()}
        result = Evaluation(sums=sums, counts=self.counts(batch))
        result.sums[self.metric] = result.counts[self.metric] = 0
        paths = best_paths(predicted.log_probs, self.model.output_lengths(batch.feature_lengths))
        for name, text, (tokens, _) in zip(batch.ids, batch.texts, paths, strict=False):
            decoded = self.tokenizer.decode(tokens)
            reference, hypothesis = (scoring_units(t, self.metric) for t in (text, decoded))
            result.sums[self.metric] += 100 * count_errors(reference, hypothesis)
            result.counts[self.metric] += len(reference)
            result.samples[name] = f"{text} -> {decoded}"
        return result
