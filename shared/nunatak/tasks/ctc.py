"""Speech recognition with CTC, and the losses that a model or the flags add to it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nunatak.audio.fbank import FeatureConfig
from nunatak.batching.batch import Batch
from nunatak.checkpoints.file import load_weights
from nunatak.data.index import TokenCounts
from nunatak.errors import UserError
from nunatak.models.base import CtcModel
from nunatak.models.config import ModelConfig
from nunatak.models.layers import length_mask
from nunatak.models.registry import is_import_path, model_class, trusted_name
from nunatak.tasks.base import Evaluation, Task, reading_description
from nunatak.tasks.ctc_losses import LossConfig, attention_losses, consistency_losses, ctc_losses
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
    """Twice the rows, each at half its weight. Fillers have one view, and repeat it."""

    def twice(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else torch.cat([tensor, tensor], dim=1)

    second = batch.features if batch.second_view is None else batch.second_view
    return replace(
        batch,
        features=torch.cat([batch.features, second]),
        tokens=batch.tokens.repeat(2, 1),
        weights=batch.weights.repeat(2) / 2,
        feature_lengths=batch.feature_lengths.repeat(2),
        token_lengths=batch.token_lengths.repeat(2),
        inter_tokens=twice(batch.inter_tokens),
        inter_token_lengths=twice(batch.inter_token_lengths),
    )


def _inputs(batch: Batch) -> tuple[Tensor, ...]:
    return batch.features, batch.feature_lengths, batch.tokens, batch.token_lengths


class CtcTask(Task):
    """Losses: `ctc`, and where they apply `inter`, `cr` and `att`.

    All but `att` are divided by the same number of tokens, so their weights mean what they do in
    the papers.
    """

    model: CtcModel

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        features: FeatureConfig,
        metric: Metric = "wer",
        loss: LossConfig | None = None,
        model_settings: dict[str, Any] | None = None,
        inter_tokenizers: Sequence[Tokenizer] = (),
    ) -> None:
        super().__init__()
        self.tokenizer, self.features, self.metric = tokenizer, features, metric
        self.inter_tokenizers = list(inter_tokenizers)
        self.loss_config = loss or LossConfig()
        settings = dict(model_settings or {})
        if inter_tokenizers:
            settings["inter_vocab_sizes"] = [inner.vocab_size for inner in inter_tokenizers]
        build: Callable[..., CtcModel] = model_class(config.model)
        self.model = build(config, features.num_mel_bins, tokenizer.vocab_size, **settings)
        att_rate = 0.0 if self.model.decoder is None else config.att_rate
        weights = {
            "ctc": (1 - att_rate) * (1 - self.model.inter_weight),
            "inter": (1 - att_rate) * self.model.inter_weight,
            "cr": (1 - att_rate) * self.loss_config.cr_loss_scale * self.loss_config.cr_ctc,
            "att": att_rate,
        }
        self.loss_weights = {name: weight for name, weight in weights.items() if weight}

    def description(self) -> dict[str, Any]:
        return {
            "task": "ctc",
            "model_config": asdict(self.model.config),
            "model_settings": self.model.settings(),
            "tokenizer": self.tokenizer.state(),
            "inter_tokenizers": [inner.state() for inner in self.inter_tokenizers],
            "features": asdict(self.features),
            "metric": self.metric,
        }

    @classmethod
    def from_checkpoint(cls, state: dict[str, Any], path: Path) -> "CtcTask":
        with reading_description(path):
            if state["task"] != "ctc":
                raise UserError(
                    f"{path} holds a {state['task']} model, which recognises no speech."
                )
            config = ModelConfig(**state["model_config"])
            if is_import_path(config.model):
                config = replace(config, model=trusted_name(config.model, path))
            task = cls(
                config,
                tokenizer_from_state(state["tokenizer"]),
                FeatureConfig(**state["features"]),
                state["metric"],
                model_settings=state.get("model_settings"),
                inter_tokenizers=[*map(tokenizer_from_state, state.get("inter_tokenizers", ()))],
            )
        load_weights(task.model, state["model"], path)
        return task.eval()

    def min_frames(self, counts: TokenCounts) -> np.ndarray:
        """The fewest feature frames for each transcript: an output frame per token and repeat."""
        return self.model.min_input_frames(np.maximum(1, counts.tokens + counts.repeats))

    def counts(self, batch: Batch) -> dict[str, float]:
        tokens = float(batch.token_lengths[: len(batch.ids)].sum())
        ends = {"att": len(batch.ids)}
        return {name: tokens + ends.get(name, 0) for name in self.loss_weights}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        batch = self._with_views(batch)
        return self._losses(batch, self.run_network(*_inputs(batch)))

    def _with_views(self, batch: Batch) -> Batch:
        return _both_views(batch) if self.loss_config.cr_ctc and self.training else batch

    def network_inputs(self, batch: Batch) -> tuple[Tensor, ...]:
        return _inputs(self._with_views(batch))

    def network(self, *inputs: Tensor) -> dict[str, Tensor]:
        """Log-probabilities for the CTC losses, and each cut's other losses."""
        features, lengths, tokens, token_lengths = inputs
        encoded, inner = self.model.forward_with_inner(features, lengths)
        outputs = {"log_probs": encoded.log_probs}
        if "inter" in self.loss_weights:
            outputs |= {f"inner {level}": log_probs for level, log_probs in enumerate(inner)}
        if "cr" in self.loss_weights and self.training:
            outputs["cr"] = consistency_losses(encoded)
        if "att" in self.loss_weights:
            on_device = token_lengths.to(tokens.device, non_blocking=True)
            outputs["att"] = attention_losses(
                self.model, encoded, tokens, on_device, self.loss_config.label_smoothing
            )
        return outputs

    def _losses(self, batch: Batch, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        inner = [output for name, output in outputs.items() if name.startswith("inner")]
        lengths = self.model.output_lengths(batch.feature_lengths)
        ctc = functools.partial(
            ctc_losses, lengths=lengths, use_k2=self.loss_config.ctc_loss == "k2"
        )
        # Training cuts all fit, so there an infinity is a fault and must show.
        may_not_fit = not (self.training and batch.ids)
        per_cut = {
            "ctc": ctc(
                outputs["log_probs"], batch.tokens, batch.token_lengths, may_not_fit=may_not_fit
            )
        }
        if "inter" in self.loss_weights:
            may_not_fit |= bool(self.inter_tokenizers)  # finer tokens need more frames
            levels = [
                ctc(log_probs, *self._inner_targets(batch, level), may_not_fit=may_not_fit)
                for level, log_probs in enumerate(inner)
            ]
            per_cut["inter"] = torch.stack(levels).mean(dim=0)
        if "cr" in self.loss_weights:
            per_cut["cr"] = outputs.get("cr", batch.weights * 0)  # one view agrees with itself
        if "att" in self.loss_weights:
            per_cut["att"] = outputs["att"]
        return {name: (loss * batch.weights).sum() for name, loss in per_cut.items()}

    def _inner_targets(self, batch: Batch, level: int) -> tuple[Tensor, Tensor]:
        if not self.inter_tokenizers:
            return batch.tokens, batch.token_lengths
        if batch.inter_tokens is None or batch.inter_token_lengths is None:  # only fillers
            return torch.zeros_like(batch.tokens), torch.zeros_like(batch.token_lengths)
        return batch.inter_tokens[level], batch.inter_token_lengths[level]

    def evaluate(self, batch: Batch) -> Evaluation:
        outputs = self.network(*_inputs(batch))
        sums = {name: loss.item() for name, loss in self._losses(batch, outputs).items()}
        result = Evaluation(sums | {self.metric: 0}, self.counts(batch) | {self.metric: 0})
        paths = best_paths(outputs["log_probs"], self.model.output_lengths(batch.feature_lengths))
        for name, text, (tokens, _) in zip(batch.ids, batch.texts, paths, strict=False):
            decoded = self.tokenizer.decode(tokens)
            reference, hypothesis = (scoring_units(t, self.metric) for t in (text, decoded))
            result.sums[self.metric] += 100 * count_errors(reference, hypothesis)
            result.counts[self.metric] += len(reference)
            result.samples[name] = f"{text} -> {decoded}"
        return result
