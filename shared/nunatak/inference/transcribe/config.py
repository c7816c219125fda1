"""The options of transcribing. Reading them needs no torch, so --help is quick."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nunatak.config import option
from nunatak.decoding.choice import recipe_methods, search_groups
from nunatak.decoding.config import ChunkConfig, Method
from nunatak.decoding.methods import METHODS
from nunatak.errors import UserError
from nunatak.runtime.checkpoints.config import AverageConfig
from nunatak.runtime.precision import PrecisionConfig

DEFAULT_MODEL = "openai/whisper-small"  # the largest Whisper that a CPU runs in real time
# An utterance stays whole, as in decode.py. Windows are shorter, since a model that was trained on
# short utterances degrades on long ones.
WHOLE_SECONDS, WINDOW_SECONDS = 30.0, 10.0
PAUSE_SECONDS = 1.0  # Endpointing: the silence after a token that ends a stream's utterance.
OVERWRITE_FIX = "Give another --output-dir, or --overwrite true."


@dataclass(frozen=True)
class RecognizerConfig:
    """Windows, batches and channels."""

    window: float | None = option(
        None,
        "Window length in seconds. (default: 10, for audio over 30 s; Whisper cuts at pauses)",
        at_least=1,
        at_most=600,
    )
    overlap: float | None = option(
        None, "Overlap of windows in seconds. (default: a fifth of --window)", at_least=0.2
    )
    max_duration: float = option(120.0, "Batch size in seconds of audio.", at_least=0.01)
    batch_size: int | None = option(None, "Batch size in windows, in place of that.", at_least=1)
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Device to run on.")
    recipe: Path | None = option(None, "Recipe that defines the model's classes or --method.")
    channel: str | None = option(
        None,
        "Channel number from 0, or mix for the average. (default: each channel that has "
        "different speech, separately)",
    )

    @property
    def wanted_channel(self) -> int | Literal["mix"] | None:
        if self.channel is None:
            return None
        return "mix" if self.channel == "mix" else int(self.channel)

    def __post_init__(self) -> None:
        if self.channel not in (None, "mix") and not str(self.channel).isdecimal():
            raise UserError(f"--channel is {self.channel!r}. Use a number from 0 (left), or mix.")
        if self.overlap and self.overlap > (self.window or WINDOW_SECONDS) / 2:
            raise UserError(f"--overlap {self.overlap:g} must be at most half of --window.")


@dataclass(frozen=True)
class AlignConfig:
    """Segments."""

    max_seconds: float = option(15.0, "Maximum segment length in seconds.", at_least=2, at_most=300)
    min_score: float = option(0.2, "Minimum score of a matching segment.", at_least=0, at_most=1)


_MODEL_GROUPS = (RecognizerConfig, AverageConfig, ChunkConfig, PrecisionConfig)
ALIGNER_GROUPS = (AlignConfig, *_MODEL_GROUPS)


def own_methods(method: Any, recipe: Any) -> Sequence[type[Method]]:
    """The methods beyond the built-in ones. A recipe's code is imported only for another name."""
    if isinstance(method, type):
        return [method]
    if not (method and recipe) or str(method).lower() in (kind.name for kind in METHODS):
        return []
    return recipe_methods(Path(recipe).expanduser())


def recognizer_groups(own: Sequence[type[Method]]) -> tuple[type, ...]:
    return *search_groups(own), *_MODEL_GROUPS
