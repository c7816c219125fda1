"""Text to speech: the losses of Transformer TTS, and what a checkpoint needs for synthesis."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nunatak.audio.mel import MelConfig, griffin_lim
from nunatak.data.batching.batch import Batch
from nunatak.files import digest
from nunatak.models.layers import length_mask
from nunatak.models.tts.config import TtsModelConfig
from nunatak.models.tts.transformer import TransformerTts
from nunatak.reporting.media import Picture, Sound
from nunatak.runtime.precision import without_autocast
from nunatak.tasks.base import Task
from nunatak.tasks.tts.config import TtsLossConfig
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.tts import SpokenTokenizer
from nunatak.text.tts_rules import TEXT_RULES

# If the stop gate never fires, synthesis ends at this multiple of the expected length, plus this.
CAP_FACTOR, CAP_EXTRA_SECONDS = 2, 1
_FREE_TO_CHANGE = ("dropout", "prenet_dropout", "guided_heads")  # No weight depends on these.


@dataclass(frozen=True)
class TextFacts:
    """Statistics of the training text, for the length limits in synthesis."""

    rule: str  # a key of TEXT_RULES
    most_tokens: int  # in a sentence
    frames_per_token: float


def guide_penalty(steps: Tensor, tokens: Tensor, shape: torch.Size, sigma: float) -> Tensor:
    """(batch, steps, tokens): 0 on each row's diagonal, near 1 far off (Tachibana et al., 2018)."""
    when = (torch.arange(shape[0], device=steps.device) + 0.5) / steps[:, None]
    where = (torch.arange(shape[1], device=steps.device) + 0.5) / tokens[:, None]
    return 1 - torch.exp(-((when[:, :, None] - where[:, None, :]) ** 2) / (2 * sigma**2))


class TtsTask(Task):
    """Trains Transformer TTS to predict mel frames from text.

    The losses `mel` and `postnet` are per frame, and `gate` and `guide` per decoder step.
    """

    model: TransformerTts
    features: MelConfig

    def __init__(
        self,
        config: TtsModelConfig,
        tokenizer: SpokenTokenizer,
        features: MelConfig,
        text: TextFacts,
        loss: TtsLossConfig | None = None,
    ) -> None:
        super().__init__()
        self.tokenizer, self.features, self.text = tokenizer, features, text
        self.tokenizers: list[Tokenizer] = [tokenizer]
        self.normalize = TEXT_RULES[text.rule]
        self.loss_config = loss = loss or TtsLossConfig()
        self.model = TransformerTts(config, features.num_mel_bins, tokenizer.vocab_size)
        self.loss_weights = {
            "mel": 1.0,
            "postnet": 1.0,
            "gate": loss.gate_weight,
            "guide": loss.guide_weight,
        }

    def identity(self) -> dict[str, Any]:
        sizes = {k: v for k, v in asdict(self.model.config).items() if k not in _FREE_TO_CHANGE}
        tokens = digest(self.tokenizer.state())
        return sizes | {"the tokens": tokens, "the feature settings": asdict(self.features)}

    def description(self) -> dict[str, Any]:
        return {
            "task": "tts",
            "model_config": asdict(self.model.config),
            "tokenizer": self.tokenizer.state(),
            "features": asdict(self.features),
            "text": asdict(self.text),
        }

    @classmethod
    def from_description(cls, state: dict[str, Any], path: Path, recipe: Path | None) -> Self:
        return cls(
            config=TtsModelConfig(**state["model_config"]),
            tokenizer=SpokenTokenizer(**state["tokenizer"]),
            features=MelConfig(**state["features"]),
            text=TextFacts(**state["text"]),
        )

    def frame_cap(self, token_lengths: Tensor) -> Tensor:
        expected = self.text.frames_per_token * token_lengths
        return (CAP_FACTOR * expected + CAP_EXTRA_SECONDS * self.features.frames_per_second).long()

    def counts(self, batch: Batch) -> dict[str, float]:
        lengths = batch.feature_lengths[: len(batch.ids)]
        frames, steps = float(lengths.sum()), float(self.model.num_steps(lengths).sum())
        return {"mel": frames, "postnet": frames, "gate": steps, "guide": steps}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        return {name: (loss * batch.weights).sum() for name, loss in losses.items()}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return each loss in `loss_weights` as a (rows,) tensor, with one value for each cut."""
        mel, tokens = batch.features, batch.tokens
        lengths = batch.feature_lengths.to(mel.device, non_blocking=True)
        token_lengths = batch.token_lengths.to(mel.device, non_blocking=True)
        config, predicted = self.loss_config, self.model(tokens, token_lengths, mel, lengths)
        target, steps = self.model.norm(mel), self.model.num_steps(lengths)
        gate, alignment = predicted.gate.float(), predicted.alignments.mean(dim=1)
        is_frame, is_step = length_mask(lengths, mel.size(1)), length_mask(steps, gate.size(1))
        is_last = ~length_mask(steps - 1, gate.size(1))
        penalty = guide_penalty(steps, token_lengths + 1, alignment.shape[1:], config.guide_sigma)
        gate_losses = torch.where(
            is_last, config.gate_pos_weight * F.softplus(-gate), F.softplus(gate)
        )
        losses = {
            "mel": ((predicted.coarse - target).abs().mean(dim=-1), is_frame),
            "postnet": ((predicted.refined - target).abs().mean(dim=-1), is_frame),
            "gate": (gate_losses, is_step),
            "guide": ((alignment * penalty).sum(dim=-1), is_step),
        }
        return {name: loss.where(real, 0).sum(dim=1) for name, (loss, real) in losses.items()}

    def preview(self, batch: Batch) -> dict[str, Picture | Sound]:
        """The batch's first cut: predicted with teacher forcing, and synthesised from its text."""
        from nunatak.tasks.tts import figures  # matplotlib is slow to import

        model, name, text = self.model, batch.ids[0], batch.texts[0]
        mel = batch.features[:1, : int(batch.feature_lengths[0])]
        tokens = batch.tokens[:1, : int(batch.token_lengths[0]) + 1]
        token_lengths = batch.token_lengths[:1].to(mel.device)
        predicted = model(tokens, token_lengths, mel, batch.feature_lengths[:1].to(mel.device))
        spoken = model.generate(tokens, token_lengths, self.frame_cap(token_lengths))
        panels = {
            "Ground truth": mel[0],
            "Predicted with teacher forcing": model.denormalize(predicted.refined[0]),
            "Synthesised from the text alone": spoken.mel[0],
        }
        with without_autocast(mel.device):
            samples = griffin_lim(spoken.mel[0].float(), self.features)
        step_seconds = model.config.reduction_factor / self.features.frames_per_second
        end = "the gate stopped it" if spoken.stopped[0] else "the gate did not stop it"
        return {
            "spectrogram": Picture(figures.spectrograms(panels, self.features), f"{name}: {text}"),
            "gate": Picture(
                figures.gate(predicted.gate[0], step_seconds),
                f"{name}: the stop gate, with teacher forcing. Only the last step should fire.",
            ),
            "alignment": Picture(
                figures.alignment(
                    predicted.alignments[0], self.tokenizer.spell(text), step_seconds
                ),
                f"{name}: cross-attention, with teacher forcing. It should be monotonic.",
            ),
            "audio": Sound(
                samples,
                self.features.sample_rate,
                f"Synthesised from the text alone; {end}: {text}",
            ),
        }
