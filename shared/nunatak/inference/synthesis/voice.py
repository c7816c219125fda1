"""Checks and tokenises texts, and synthesises them in batches with a checkpoint's model."""

import logging
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from nunatak import dist
from nunatak.audio.mel import griffin_lim
from nunatak.errors import UserError, first_few
from nunatak.inference.synthesis.config import (
    BATCH_SIZE,
    LONG_TEXT_FACTOR,
    MAX_TOKENS,
    SynthesisConfig,
)
from nunatak.reporting.media import Sound
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.tasks.loading import load_task
from nunatak.tasks.tts.task import TtsTask

logger = logging.getLogger(__name__)

MAX_CHARACTERS = 10_000  # of a text, before normalisation


class Speech(NamedTuple):
    """One synthesised sentence."""

    sound: Sound
    mel: np.ndarray  # (frames, bins)
    stopped: bool  # whether the stop gate ended it, rather than the length limit

    @property
    def seconds(self) -> float:
        return len(self.sound.samples) / self.sound.sample_rate


def _named(symbols: Sequence[str]) -> str:
    return first_few([f"{s!r} (U+{ord(s):04X} {unicodedata.name(s, 'unnamed')})" for s in symbols])


class Voice:
    """A trained TTS model with its text front end and vocoder."""

    def __init__(
        self, checkpoint: Path, config: SynthesisConfig, recipe: Path | None = None
    ) -> None:
        self._config = config
        self._device = dist.pick_device(dist.Placement(), config.device)
        self.task = load_task(load_checkpoint(checkpoint), checkpoint, TtsTask, recipe)
        self.task.to(self._device)

    def tokens(self, text: str, place: str) -> list[int]:
        """Return the text's tokens, or refuse it. `place` names its source in messages."""
        if len(text) > MAX_CHARACTERS:
            raise UserError(
                f"{place}: the text is too long: {len(text):,} characters, over the limit of "
                f"{MAX_CHARACTERS:,}. Put each sentence on a line of a --text-file."
            )
        try:
            tokenizer, text = self.task.tokenizer, self.task.normalize(text)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        if unknown := tokenizer.unknown_characters(text):
            self._handle_unknown(f"{place}: unknown characters, never seen in training", unknown)
            text = " ".join(text.translate(dict.fromkeys(map(ord, unknown), " ")).split())
        if not any(map(str.isalnum, text)):
            raise UserError(f"{place}: the text is empty, or has no word. Give some words.")
        if unknown := tokenizer.unknown_phonemes(text):
            self._handle_unknown(f"{place}: unknown phonemes, never seen in training", unknown)
        tokens = [token for token in tokenizer.encode(text) if token != tokenizer.unk_id]
        longest = self.task.text.most_tokens
        limit = self._config.max_tokens or min(int(LONG_TEXT_FACTOR * longest), MAX_TOKENS)
        if len(tokens) > limit:
            raise UserError(
                f"{place}: the text is too long: {len(tokens)} tokens, over the limit of {limit}. "
                f"The longest in training had {longest}. Split it over the lines of a --text-file, "
                "or raise --max-tokens."
            )
        if len(tokens) > longest:
            logger.warning(
                f"{place}: {len(tokens)} tokens, and the longest in training had {longest}. Words "
                "may be lost or repeated."
            )
        return tokens

    def _handle_unknown(self, cause: str, unknown: Sequence[str]) -> None:
        if self._config.unknown == "refuse":
            raise UserError(
                f"{cause}: {_named(unknown)}. Rewrite the text, or give --unknown skip."
            )
        logger.warning("%s: %s. Skipped.", cause, _named(unknown))

    def speak(self, sentences: Sequence[Sequence[int]]) -> Iterator[tuple[int, Speech]]:
        """Yield each sentence's number and speech. Sorting by length keeps padding low."""
        order = sorted(range(len(sentences)), key=lambda number: -len(sentences[number]))
        size = self._config.batch_size or BATCH_SIZE
        for start in range(0, len(order), size):
            numbers = order[start : start + size]
            yield from zip(numbers, self._batch([sentences[n] for n in numbers]), strict=True)

    def _batch(self, sentences: Sequence[Sequence[int]]) -> Iterator[Speech]:
        task, config = self.task, self._config
        rows = [torch.tensor([*tokens, 0]) for tokens in sentences]
        lengths = torch.tensor([len(tokens) for tokens in sentences], device=self._device)
        cap = task.frame_cap(lengths)
        if config.max_seconds:
            cap.fill_(int(config.max_seconds * task.features.frames_per_second))
        generated = task.model.generate(
            torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self._device),
            lengths,
            cap,
            gate_threshold=config.gate_threshold,
            dropout_seed=config.seed if config.use_prenet_dropout else None,
            cached=config.use_cache,
        )
        for mel, frames, stopped in zip(*generated, strict=True):
            samples = griffin_lim(mel[:frames], task.features, config.griffin_lim_iterations)
            sound = Sound(samples=samples, sample_rate=task.features.sample_rate)
            yield Speech(sound=sound, mel=mel[:frames].cpu().numpy(), stopped=bool(stopped))
