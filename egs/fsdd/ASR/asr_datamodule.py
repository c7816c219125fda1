"""The Free Spoken Digit Dataset: 8 kHz clips named recordings/DIGIT_SPEAKER_INDEX.wav."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nunatak.data.corpus import AsrDataModule, Utterance, find_files, require
from nunatak.data.download import Archive
from nunatak.errors import UserError

WORDS = ("ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE")
HOME = "https://github.com/Jakobovski/free-spoken-digit-dataset"


def part_of(index: int) -> str:
    """Clips 0 to 4 are the official test set. Dev is the next five of the training clips."""
    return "test" if index < 5 else "dev" if index < 10 else "train"


class FsddAsrDataModule(AsrDataModule):
    corpus, folder, language = "fsdd", "fsdd", "English"
    sample_rate = 8000
    default_config = "tiny"

    def archives(self, parts: Sequence[str]) -> Iterator[Archive]:
        # GitHub makes these archives on demand, so they have no fixed checksum.
        url = f"{HOME}/archive/refs/tags/v1.0.10.tar.gz"
        yield Archive(url, None, "free-spoken-digit-dataset-1.0.10", "fsdd")

    def scan(self, corpus_dir: Path, parts: Sequence[str]) -> Iterator[Utterance]:
        recordings = require(corpus_dir / "recordings", "recordings/")
        for name, path in find_files(recordings, ".wav").items():
            match = re.fullmatch(r"([0-9])_(.+)_([0-9]+)", name)
            if match is None:
                raise UserError(f"{path} is not named DIGIT_SPEAKER_INDEX.wav. Rename or move it.")
            yield Utterance(part_of(int(match[3])), name, path, WORDS[int(match[1])], match[2])

    def normalize(self, text: str) -> str:
        return " ".join(text.upper().split())
