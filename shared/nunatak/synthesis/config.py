"""The options of synthesis. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nunatak.config import option
from nunatak.errors import UserError

BATCH_SIZE = 32
MOST_TOKENS = 2000
LONG_TEXT_FACTOR = 1.5  # of the longest training text; far beyond it, attention loses its place


@dataclass(frozen=True)
class SynthesisConfig:
    """Synthesis."""

    batch_size: int | None = option(
        None, f"Sentences in a batch (default: {BATCH_SIZE})", at_least=1
    )
    max_tokens: int | None = option(
        None,
        f"Refuse a longer text (default: {LONG_TEXT_FACTOR} times the longest in training)",
        at_least=1,
        at_most=MOST_TOKENS,
    )
    max_seconds: float | None = option(
        None,
        "End a sentence here if the gate has not (default: twice its expected length, plus 1)",
        at_least=0.1,
        at_most=600,
    )
    unknown: Literal["refuse", "skip"] = option("refuse", "Characters that the model never saw")
    gate_threshold: float = option(0.5, "Stop above this probability", at_least=0, at_most=1)
    use_prenet_dropout: bool = option(False, "Keep the pre-net's dropout on, as Tacotron does")
    seed: int = option(42, "Seeds that dropout", at_least=0, at_most=2**32 - 1)
    use_cache: bool = option(True, "Keep keys and values; false computes them at every step")
    griffin_lim_iterations: int = option(32, "Rounds of phase estimation", at_least=0, at_most=1000)
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Where to compute", scope="call")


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
