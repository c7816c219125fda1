"""Options for importing and splitting a user's corpus."""

from dataclasses import dataclass

from nunatak.config import option
from nunatak.errors import UserError

_SEPARATOR_NAMES = {"tab": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


@dataclass(frozen=True)
class CorpusOptions:
    """Your corpus."""

    audio_column: str | None = option(None, "Column of audio paths, by name or number.")
    text_column: str | None = option(None, "Column of transcripts, by name or number.")
    speaker_column: str | None = option(None, "Column of speaker ids, by name or number.")
    separator: str | None = option(
        None, "Table delimiter: a character, tab or space. Detected if not given."
    )
    skip_tables: str | None = option(
        None, "Files to ignore in the corpus folder, such as 'old.csv,*.json'."
    )
    allow_commands: bool = option(False, "Run the shell commands in wav.scp or lhotse manifests.")
    dev_share: float = option(
        0.1, "Fraction held out as dev, if the corpus has no dev set.", at_least=0, at_most=1
    )
    test_share: float = option(
        0.1, "Fraction held out as test, if the corpus has no splits.", at_least=0, at_most=1
    )
    split_seed: int = option(0, "Random seed of the dev and test split.", at_least=0)
    min_confidence: float = option(
        0.8, "Minimum mean word confidence of a pseudo-label.", at_least=0, at_most=1
    )

    def __post_init__(self) -> None:
        if self.dev_share + self.test_share > 1:
            raise UserError("--dev-share and --test-share add up to more than 1. Lower one.")
        if len(self.separators(",")) != 1 or self.separators(",").isalnum():
            raise UserError(
                f"--separator is {self.separator!r}. Give one character, such as '|', or one of "
                f"{', '.join(_SEPARATOR_NAMES)}."
            )

    def separators(self, default: str) -> str:
        """The candidate delimiters."""
        given = (self.separator or "").replace("\\t", "\t")
        return _SEPARATOR_NAMES.get(given.lower(), given) or default
