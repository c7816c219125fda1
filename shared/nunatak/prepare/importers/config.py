"""How a user's corpus is read and split."""

from dataclasses import dataclass

from nunatak.config import option
from nunatak.errors import UserError


@dataclass(frozen=True)
class CorpusOptions:
    """Your corpus."""

    audio_column: str | None = option(None, "Name or number of the column of audio paths")
    text_column: str | None = option(None, "Name or number of the column of transcripts")
    speaker_column: str | None = option(None, "Name or number of the column of speakers")
    allow_commands: bool = option(False, "Run the shell commands in wav.scp or lhotse manifests")
    dev_share: float = option(0.1, "Share for dev, if it is made", at_least=0, at_most=1)
    test_share: float = option(0.1, "Share for test, if it is made", at_least=0, at_most=1)
    split_seed: int = option(0, "Seeds the splits that are made", at_least=0)

    def __post_init__(self) -> None:
        if self.dev_share + self.test_share > 1:
            raise UserError("--dev-share and --test-share add up to more than 1. Lower one.")
