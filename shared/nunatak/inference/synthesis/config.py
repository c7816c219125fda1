"""The options of synthesis. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nunatak.config import option
from nunatak.errors import UserError

BATCH_SIZE = 32
MAX_TOKENS = 2000
# Length limit, relative to the longest training text. Far beyond it, attention loses alignment.
LONG_TEXT_FACTOR = 1.5


@dataclass(frozen=True)
class SynthesisConfig:
    """Synthesis."""

    batch_size: int | None = option(
        None, f"Sentences per batch (default: {BATCH_SIZE})", at_least=1
    )
    max_tokens: int | None = option(
        None,
        f"Maximum input length (default: {LONG_TEXT_FACTOR} times the longest in training)",
        at_least=1,
        at_most=MAX_TOKENS,
    )
    max_seconds: float | None = option(
        None,
        "Maximum duration of a sentence (default: twice the expected one, plus 1 s)",
        at_least=0.1,
        at_most=600,
    )
    unknown: Literal["refuse", "skip"] = option(
        "refuse", "What to do with out-of-vocabulary characters."
    )
    gate_threshold: float = option(
        0.5, "Stop-gate probability that ends a sentence.", at_least=0, at_most=1
    )
    use_prenet_dropout: bool = option(False, "Keep the pre-net's dropout on, as Tacotron does.")
    seed: int = option(42, "Seed of the pre-net's dropout.", at_least=0, at_most=2**32 - 1)
    use_cache: bool = option(True, "Use a KV cache in the decoder.")
    griffin_lim_iterations: int = option(32, "Griffin-Lim iterations.", at_least=0, at_most=1000)
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Device to run on.", scope="call")


@dataclass(frozen=True)
class TextConfig:
    """Text and output."""

    text: str | None = option(None, "Text to synthesise.", scope="call", verbatim=True)
    text_file: Path | None = option(
        None, "Text file to synthesise, one sentence per line.", scope="call"
    )
    output: Path | None = option(
        None, "Output WAV file, or a folder with --text-file.", scope="call"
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
    """Synthesis of held-out sets, if no text is given."""

    test_sets: tuple[str, ...] = option((), "Parts to synthesise (default: test, or else valid)")
