"""Speech recognition with CTC, and optionally an attention decoder's loss beside it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import kaldialign
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nunatak.checkpoint import load_weights
from nunatak.config import option
from nunatak.data.batch import Batch
from nunatak.data.features import FeatureConfig
from nunatak.data.index import TokenCounts
from nunatak.data.text import Metric, scoring_units
from nunatak.data.tokenizer import BLANK_ID, SOS_EOS_ID, Tokenizer, tokenizer_from_state
from nunatak.errors import UserError
from nunatak.models.base import CtcModel, Encoded
from nunatak.models.config import ModelConfig
from nunatak.models.layers import length_mask
from nunatak.models.registry import model_class
from nunatak.tasks.task import Evaluation, Task


@dataclass(frozen=True)
class LossConfig:
    """Loss."""

    label_smoothing: float = option(0.1, "Of the attention decoder", at_least=0, at_most=1)
    ctc_loss: Literal["torch"] = option("torch", "Whose CTC loss to use")


def best_paths(log_probs: Tensor, lengths: Tensor) -> list[tuple[tuple[int, ...], float]]:
    """The tokens and the score of each utterance's likeliest path. `lengths` is on the CPU."""
    best, path = (t.cpu() for t in log_probs.max(dim=-1))  # (batch, frames)
    is_real = length_mask(lengths, path.size(1))
    emits = is_real & (path != BLANK_ID)
    emits[:, 1:] &= path[:, 1:] != path[:, :-1]
    scores = best.masked_fill(~is_real, 0).sum(dim=1).tolist()
    rows = zip(path.numpy(), emits.numpy(), scores, strict=True)
    return [(tuple(row[keep].tolist()), score) for row, keep, score in rows]


class CtcTask(Task):
    model: CtcModel

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        features: FeatureConfig,
        metric: Metric = "wer",
        loss: LossConfig | None = None,
        model_settings: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.tokenizer, self.features, self.metric = tokenizer, features, metric
        self.loss_config = loss or LossConfig()
        build: Callable[..., CtcModel] = model_class(config.model)
        self.model = build(
            config, features.num_mel_bins, tokenizer.vocab_size, **(model_settings or {})
        )
        att_rate = 0 if self.model.decoder is None else config.att_rate
        self.loss_weights = {"ctc": 1.0 - att_rate}
        if att_rate:
            self.loss_weights["att"] = att_rate

    def description(self) -> dict[str, Any]:
        return {
            "task": "ctc",
            "model_config": asdict(self.model.config),
            "model_settings": self.model.settings(),
            "tokenizer": self.tokenizer.state(),
            "features": asdict(self.features),
            "metric": self.metric,
        }

    @classmethod
    def from_checkpoint(cls, state: dict[str, Any], path: Path) -> "CtcTask":
        try:
            if state["task"] != "ctc":
                raise UserError(
                    f"{path} holds a {state['task']} model, which recognises no speech."
                )
            config, features = (
                ModelConfig(**state["model_config"]),
                FeatureConfig(**state["features"]),
            )
            tokenizer, settings = (
                tokenizer_from_state(state["tokenizer"]),
                state.get("model_settings"),
            )
            task = cls(config, tokenizer, features, state["metric"], model_settings=settings)
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{path}: the model's settings are incomplete or unknown ({error}). Use an "
                "unedited checkpoint, and a release as new as the one that wrote it."
            ) from None
        load_weights(task.model, state["model"], path)
        return task.eval()

    def min_frames(self, counts: TokenCounts) -> np.ndarray:
        """The fewest feature frames for each transcript: an output frame per token and repeat."""
        return self.model.min_input_frames(np.maximum(1, counts.tokens + counts.repeats))

    def counts(self, batch: Batch) -> dict[str, float]:
        tokens = float(batch.token_lengths[: len(batch.ids)].sum())
        counts = {"ctc": tokens, "att": tokens + len(batch.ids)}
        return {name: counts[name] for name in self.loss_weights}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self._losses(self.model(batch.features, batch.feature_lengths), batch)

    def _losses(self, encoded: Encoded, batch: Batch) -> dict[str, Tensor]:
        per_cut = F.ctc_loss(
            encoded.log_probs.transpose(0, 1),
            batch.tokens,
            self.model.output_lengths(batch.feature_lengths),
            batch.token_lengths,
            blank=BLANK_ID,
            reduction="none",
            # Training cuts all fit, so there an infinity is a fault and must show.
            zero_infinity=not (self.training and batch.ids),
        )
        losses = {"ctc": (per_cut * batch.weights).sum()}
        if self.model.decoder is not None:
            lengths = batch.token_lengths.to(batch.tokens.device, non_blocking=True)
            per_cut = attention_losses(
                self.model, encoded, batch.tokens, lengths, self.loss_config.label_smoothing
            )
            losses["att"] = (per_cut * batch.weights).sum()
        return losses

    def evaluate(self, batch: Batch) -> Evaluation:
        encoded = self.model(batch.features, batch.feature_lengths)
        sums = {name: loss.item() for name, loss in self._losses(encoded, batch).items()}
        result = Evaluation(sums | {self.metric: 0}, self.counts(batch) | {self.metric: 0})
        paths = best_paths(encoded.log_probs, self.model.output_lengths(batch.feature_lengths))
        for name, text, (tokens, _) in zip(batch.ids, batch.texts, paths, strict=False):
            heard = self.tokenizer.decode(tokens)
            reference, hypothesis = (scoring_units(t, self.metric) for t in (text, heard))
            result.sums[self.metric] += 100 * count_errors(reference, hypothesis)
            result.counts[self.metric] += len(reference)
            result.samples[name] = f"{text} -> {heard}"
        return result


def count_errors(reference: list[str], hypothesis: list[str]) -> int:
    if not reference:
        return len(hypothesis)
    return kaldialign.edit_distance(reference, hypothesis)["total"]


def attention_losses(
    model: CtcModel, encoded: Encoded, tokens: Tensor, lengths: Tensor, smoothing: float = 0.0
) -> Tensor:
    """Minus the decoder's log-probability of each sequence and its end.

    tokens: (batch * n, width), wider than the longest sequence. lengths: (batch * n,).
    """
    assert model.decoder is not None
    width = tokens.size(1)
    targets = torch.where(length_mask(lengths, width), tokens, SOS_EOS_ID)
    inputs = F.pad(targets[:, :-1], (1, 0), value=SOS_EOS_ID)
    logits = model.decoder(inputs, encoded.hidden, encoded.mask).float()
    losses = F.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), reduction="none", label_smoothing=smoothing
    )
    return (losses.view_as(targets) * length_mask(lengths + 1, width)).sum(dim=1)
