"""The flags that say how a user's corpus is read and split."""

from dataclasses import dataclass

from nunatak.config import option
from nunatak.errors import UserError

_SEPARATOR_NAMES = {"tab": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


@dataclass(frozen=True)
class CorpusOptions:
    """Your corpus."""

    audio_column: str | None = option(
        None, "Take the audio paths from this column, given by its name or its number."
    )
    text_column: str | None = option(
        None, "Take the transcripts from this column, given by its name or its number."
    )
    speaker_column: str | None = option(
        None, "Take the speakers from this column, given by its name or its number."
    )
    separator: str | None = option(
        None,
        "Split a table's rows at this character, or at tab or space. By default its rows tell.",
    )
    skip_tables: str | None = option(
        None, "Do not read these files of the corpus folder. Give names such as 'old.csv,*.json'."
    )
    allow_commands: bool = option(False, "Run the shell commands in wav.scp or lhotse manifests.")
    dev_share: float = option(
        0.1, "Hold out this share as dev, if the corpus has no dev part.", at_least=0, at_most=1
    )
    test_share: float = option(
        0.1, "Hold out this share as test, if the corpus has no splits.", at_least=0, at_most=1
    )
    split_seed: int = option(0, "This seed decides which utterances are held out.", at_least=0)
    min_confidence: float = option(
        0.8,
        "Keep a model-labelled utterance if its words have at least this mean confidence.",
        at_least=0,
        at_most=1,
    )

    def __post_init__(self) -> None:
        if self.dev_share + self.test_share > 1:
            raise UserError("--dev-share and --test-share add up to more than 1. Lower one.")
        if len(self.separators(",")) != 1 or self.separators(",").isalnum():
            raise UserError(
                f"--separator is {self.separator!r}. Give one sign, such as '|', or one of "
                f"{', '.join(_SEPARATOR_NAMES)}."
            )

    def separators(self, default: str) -> str:
        """Return the characters at which a table's rows may be split."""
        given = (self.separator or "").replace("\\t", "\t")
        return _SEPARATOR_NAMES.get(given.lower(), given) or default
