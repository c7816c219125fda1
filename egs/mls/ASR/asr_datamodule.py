"""Multilingual LibriSpeech (Pratap et al., 2020): mls_LANGUAGE[_opus]/PART/audio/SPEAKER/BOOK/."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import mls_layout

from nunatak.config import option
from nunatak.data.corpus import AsrDataModule, Utterance
from nunatak.data.download import Archive
from nunatak.errors import UserError
from nunatak.text.scoring import Metric

HOME = "https://dl.fbaipublicfiles.com/mls"
DEMO_VOICES = {"german": "de", "polish": "pl"}


class MlsAsrDataModule(AsrDataModule):
    """Reads one language of Multilingual LibriSpeech, whole or with limited supervision."""

    corpus = "mls"

    @dataclass(frozen=True)
    class Options:
        """MLS."""

        metric: Metric = option("wer", "Error rate to report.", scope="run")

    @dataclass(frozen=True)
    class PrepareOptions:
        """The flags that this recipe adds to prepare.sh."""

        language: Literal[
            "german", "polish", "dutch", "english", "french", "italian", "portuguese", "spanish"
        ] = option("german", "Language to prepare.")
        subset: Literal["full", "10h", "9h", "1h", "10min"] = option(
            "full", "Training set: all the audio, or a limited-supervision subset."
        )
        audio_format: Literal["opus", "flac"] = option(
            "opus", "Edition to download, and to prefer if both are present."
        )

    prepare_options = PrepareOptions()

    @property
    def metric(self) -> Metric:  # type: ignore[override]
        return self.options.metric

    @property
    def language(self) -> str:  # type: ignore[override]
        return self.prepare_options.language

    @property
    def folder(self) -> str:  # type: ignore[override]
        return f"mls-{self.language}"

    def _editions(self) -> list[str]:
        """Return the names that the language's folder may have, with the chosen one first."""
        names = [f"mls_{self.language}_opus", f"mls_{self.language}"]
        return names if self.prepare_options.audio_format == "opus" else names[::-1]

    def archives(self, parts: Sequence[str]) -> Iterator[Archive]:
        name, subset = self._editions()[0], self.prepare_options.subset
        note = (
            f"MLS has one archive for each language, so --subset {subset} downloads and unpacks "
            "all of it too. Only the features and the training are smaller."
        )
        yield Archive(
            url=f"{HOME}/{name}.tar.gz",
            md5=None,
            member=name,
            target=f"{self.folder}/{name}",
            md5_list=f"{HOME}/md5sum.txt",
            note="" if subset == "full" else note,
        )

    def scan(self, corpus_dir: Path, parts: Sequence[str]) -> Iterator[Utterance]:
        root = mls_layout.find_edition(corpus_dir, self._editions())
        for part in parts or ("train", "dev", "test"):
            subset = self.prepare_options.subset if part == "train" else "full"
            yield from mls_layout.scan_part(root / part, subset)

    def normalize(self, text: str) -> str:
        """Use lower case, as MLS does, and make a letter and its accent one character."""
        return " ".join(unicodedata.normalize("NFC", text.lower()).replace("’", "'").split())

    def write_demo(self, corpus_dir: Path) -> None:
        if self.language not in DEMO_VOICES:
            raise UserError(
                f"the demo speaks {' or '.join(DEMO_VOICES)}, not {self.language}. Change "
                "--language, or give --corpus-dir."
            )
        words = Path(__file__).parent / f"conf/demo-words-{self.language}.txt"
        root = corpus_dir / f"mls_{self.language}_opus"
        mls_layout.write_demo(root, DEMO_VOICES[self.language], words.read_text("utf-8").split())
