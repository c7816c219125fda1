"""All option groups of text-to-speech."""

from dataclasses import dataclass
from pathlib import Path

from nunatak.checkpoints.select import WeightsConfig
from nunatak.config import option
from nunatak.errors import UserError
from nunatak.models.tts.transformer import TtsModelConfig
from nunatak.ranks.launch import LaunchConfig
from nunatak.recipe.data import BatchingConfig
from nunatak.synthesis.voice import SynthesisConfig
from nunatak.tasks.tts import TtsLossConfig
from nunatak.training.loop import OPTION_GROUPS


@dataclass(frozen=True)
class TtsLoaderConfig:
    """Loading."""

    max_duration: float = option(
        200.0,
        "Seconds of audio in a batch, padding included, per rank; auto is what the GPU holds",
        at_least=0.01,
        takes_auto=True,
        replaces="batch_size",
    )
    num_workers: int = option(2, "Loader processes per rank", at_least=0, scope="host")
    memory_gb: float = option(
        3.0, "A training set up to this size stays in each rank's memory", at_least=0, scope="host"
    )
    overlap_copies: bool = option(False, "Copy a batch to the GPU while it computes", scope="host")


@dataclass(frozen=True)
class TextConfig:
    """Text and output."""

    text: str | None = option(None, "What to say", scope="call", verbatim=True)
    text_file: Path | None = option(None, "A file with a sentence on each line", scope="call")
    output: Path | None = option(None, "A WAV file, or a folder with --text-file", scope="call")
    save_mel: bool = option(False, "Also write the frames, as .npy beside each WAV", scope="call")

    def __post_init__(self) -> None:
        if self.text is not None and self.text_file:
            raise UserError("give --text or --text-file, not both.")

    @property
    def is_given(self) -> bool:
        return self.text is not None or self.text_file is not None


@dataclass(frozen=True)
class HeldOutConfig:
    """With no text."""

    test_sets: tuple[str, ...] = option((), "Parts to speak (default: test, or else valid)")


TRAIN_GROUPS = (
    *(TtsModelConfig, TtsLossConfig, *OPTION_GROUPS),
    *(TtsLoaderConfig, BatchingConfig, LaunchConfig),
)
SYNTHESIS_GROUPS = (TextConfig, HeldOutConfig, WeightsConfig, SynthesisConfig)
