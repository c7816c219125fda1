"""The options of synthesis. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nunatak.config import option
from nunatak.errors import UserError

BATCH_SIZE = 32
MOST_TOKENS = 2000
# A text may be so many times as long as any in training. Far beyond, attention loses its place.
LONG_TEXT_FACTOR = 1.5


@dataclass(frozen=True)
class SynthesisConfig:
    """Synthesis."""

    batch_size: int | None = option(
        None, f"Speak so many sentences at once. The default is {BATCH_SIZE}.", at_least=1
    )
    max_tokens: int | None = option(
        None,
        f"Refuse a longer text. The default is {LONG_TEXT_FACTOR} times the longest in training.",
        at_least=1,
        at_most=MOST_TOKENS,
    )
    max_seconds: float | None = option(
        None,
        "Fail if a sentence lasts longer. The default is twice its expected length, plus 1 s.",
        at_least=0.1,
        at_most=600,
    )
    unknown: Literal["refuse", "skip"] = option(
        "refuse", "Refuse a text with characters that the model never saw, or skip those."
    )
    gate_threshold: float = option(
        0.5, "End a sentence when the stop gate's probability exceeds this.", at_least=0, at_most=1
    )
    use_prenet_dropout: bool = option(False, "Keep the pre-net's dropout on, as Tacotron does.")
    seed: int = option(
        42, "This seed decides the pre-net's dropout.", at_least=0, at_most=2**32 - 1
    )
    use_cache: bool = option(
        True, "Keep attention's keys and values between steps. false computes them anew."
    )
    griffin_lim_iterations: int = option(
        32, "Estimate the waveform's phase in so many rounds.", at_least=0, at_most=1000
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Compute on this device.", scope="call")


@dataclass(frozen=True)
class TextConfig:
    """Text and output."""

    text: str | None = option(None, "Speak this text.", scope="call", verbatim=True)
    text_file: Path | None = option(
        None, "Speak this file, which has a sentence on each line.", scope="call"
    )
    output: Path | None = option(
        None, "Write to this WAV file, or with --text-file into this folder.", scope="call"
    )
    save_mel: bool = option(
        False, "Also write the mel spectrogram, as a .npy file beside each WAV file.", scope="call"
    )
    overwrite: bool = option(
        False, "Replace files at --output that synthesize did not write.", scope="call"
    )

    def __post_init__(self) -> None:
        if self.overwrite and not self.is_given:
            raise UserError("--overwrite applies to --output. Give --text or --text-file.")
        if self.text is not None and self.text_file:
            raise UserError("give --text or --text-file, not both.")

    @property
    def is_given(self) -> bool:
        return self.text is not None or self.text_file is not None


@dataclass(frozen=True)
class HeldOutConfig:
    """Speaking the corpus, if no text is given."""

    test_sets: tuple[str, ...] = option(
        (), "Speak these parts. The default is the test part, or else the valid part."
    )
