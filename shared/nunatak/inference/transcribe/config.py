"""The options of transcribing. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nunatak.config import option
from nunatak.decoding.config import ChunkConfig
from nunatak.decoding.methods import search_groups
from nunatak.errors import UserError
from nunatak.runtime.checkpoints.config import AverageConfig
from nunatak.runtime.precision import PrecisionConfig

# An utterance stays whole, as in decode.py. Windows are shorter, since a model that was trained on
# short utterances loses its way in long ones.
WHOLE_SECONDS, WINDOW_SECONDS = 30.0, 10.0
PAUSE_SECONDS = 1.0  # In a stream, so long a time without a token ends an utterance.
OVERWRITE_FIX = "Give another --output-dir, or --overwrite true."


@dataclass(frozen=True)
class RecognizerConfig:
    """Windows, batches and channels."""

    window: float | None = option(
        None,
        "Cut audio into windows of so many seconds. By default audio over 30 s gets 10 s.",
        at_least=1,
        at_most=600,
    )
    overlap: float | None = option(
        None, "The seconds that two windows share. The default is a fifth of one.", at_least=0.2
    )
    max_duration: float = option(120.0, "The seconds of audio in a batch.", at_least=0.01)
    batch_size: int | None = option(None, "The windows in a batch, in place of that.", at_least=1)
    device: Literal["auto", "cpu", "cuda"] = option("auto", "The device to compute on.")
    recipe: Path | None = option(None, "The recipe's folder, if it defines the model's classes.")
    channel: str | None = option(
        None,
        "Take only this channel, counted from 0, or mix for the average. By default, channels that "
        "hold different speech are taken apart.",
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

    max_seconds: float = option(15.0, "No segment is longer than this.", at_least=2, at_most=300)
    min_score: float = option(
        0.2, "A segment with a lower score counts as not matching.", at_least=0, at_most=1
    )


_MODEL_GROUPS = (RecognizerConfig, AverageConfig, ChunkConfig, PrecisionConfig)
RECOGNIZER_GROUPS = (*search_groups(), *_MODEL_GROUPS)
ALIGNER_GROUPS = (AlignConfig, *_MODEL_GROUPS)
