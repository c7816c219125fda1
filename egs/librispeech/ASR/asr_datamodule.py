"""LibriSpeech (Panayotov et al., 2015): read English, laid out as PART/SPEAKER/CHAPTER/*.flac."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import nunatak
from nunatak.config import option
from nunatak.data.corpus import AsrDataModule, Utterance, find_files, without_transcript
from nunatak.data.download import OPENSLR, Archive
from nunatak.data.text import read_transcripts
from nunatak.errors import UserError
from nunatak.prepare.demo import append_line, demo_utterances

PARTS = {  # OpenSLR resource, MD5
    "train-clean-5": (31, "5df7d4e78065366204ca6845bb08f490"),
    "dev-clean-2": (31, "6d7ab67ac6a1d2c993d050e16d61080d"),
    "train-clean-100": (12, "2a93770f6d5c6c964bc36631d331a522"),
    "train-clean-360": (12, "c0e676e450a7ff2f54aeade5171606fa"),
    "train-other-500": (12, "d1a0fd59409feb2c614ce4d30c387708"),
    "dev-clean": (12, "42e2234ba48799c1f50f24a7926300a1"),
    "dev-other": (12, "c8d0bcc9cca99d4f8b62fcc847357931"),
    "test-clean": (12, "32fa31d27d2e1cad72775fee3f4849a9"),
    "test-other": (12, "fb5a50374b501bb3bac4815ee91d3135"),
}
MINI, FULL = ["train-clean-5", "dev-clean-2"], list(PARTS)[2:5]
DEMO_PARTS = {"train": "train-clean-5", "dev": "dev-clean-2", "test": "test-clean"}


class LibriSpeechAsrDataModule(AsrDataModule):
    corpus, folder, language = "librispeech", "LibriSpeech", "English"

    @dataclass(frozen=True)
    class Options:
        """LibriSpeech."""

        full_libri: bool | None = option(
            None, "Train on 960 hours, or if false on 100 (default: all)"
        )
        mini_libri: bool = option(False, "Train on Mini LibriSpeech, even if more is prepared.")

    def archives(self, parts: Sequence[str]) -> Iterator[Archive]:
        for part in parts or [*MINI, "test-clean"]:
            if part not in PARTS:
                raise UserError(f"LibriSpeech has no part {part}. Use: {', '.join(PARTS)}.")
            url = f"{OPENSLR}/resources/{PARTS[part][0]}/{part}.tar.gz"
            yield Archive(url, PARTS[part][1], f"LibriSpeech/{part}", f"LibriSpeech/{part}")

    def scan(self, corpus_dir: Path, parts: Sequence[str]) -> Iterator[Utterance]:
        found = [part for part in parts or PARTS if (corpus_dir / part).is_dir()]
        if not found:
            raise UserError(
                f"{corpus_dir} holds none of {', '.join(parts or PARTS)}. --corpus-dir must be the "
                "unpacked LibriSpeech folder."
            )
        for part in found:
            audio, lines = find_files(corpus_dir / part, ".flac"), []
            for path in find_files(corpus_dir / part, ".trans.txt").values():
                for line in read_transcripts(path):
                    lines.append(line)
                    flac = audio.get(line.id, path.parent / f"{line.id}.flac")
                    yield Utterance(part, line.id, flac, line.text, path.parts[-3], line.source)
            if not audio and not lines:
                raise UserError(f"{corpus_dir / part} is empty. Unpack it again, or remove it.")
            yield from without_transcript(part, audio, lines)

    def normalize(self, text: str) -> str:
        return " ".join(text.upper().replace("’", "'").split())

    def train_parts(self, prepared: Sequence[str]) -> list[str]:
        full, mini = self.options.full_libri, self.options.mini_libri
        if full is None and not mini:  # the mini parts are subsets of the others
            parts = super().train_parts(prepared)
            return [part for part in parts if part not in MINI] or parts
        wanted, size = (MINI[:1], "mini") if mini else (FULL, 960) if full else (FULL[:1], 100)
        if missing := [part for part in wanted if part not in prepared]:
            raise UserError(f"{missing[0]} is not prepared. Run prepare.sh --size {size}")
        return wanted

    def valid_parts(self, prepared: Sequence[str]) -> list[str]:
        parts = super().valid_parts(prepared)
        return [part for part in parts if (part in MINI) == self.options.mini_libri] or parts

    def write_demo(self, corpus_dir: Path) -> None:
        words = (Path(__file__).parent / "conf/demo-words.txt").read_text("utf-8").split()
        for utterance in demo_utterances("en-us", words):
            chapter = corpus_dir / DEMO_PARTS[utterance.part] / str(utterance.speaker) / "1"
            name = f"{utterance.speaker}-1-{utterance.number:04}"
            utterance.save(chapter / f"{name}.flac")
            transcripts = chapter / f"{utterance.speaker}-1.trans.txt"
            append_line(transcripts, " ".join([name, *utterance.words]))

    def transforms(
        self, config: nunatak.AugmentConfig, noise: nunatak.CutIndex | None
    ) -> "list[nunatak.Transform]":
        """The augmentation of the training cuts, in the order in which it is applied."""
        transforms: list[nunatak.Transform] = []
        if config.speed_perturb:
            transforms.append(nunatak.SpeedPerturb(speeds=(0.9, 1.0, 1.1)))
        if noise:
            transforms.append(nunatak.MixNoise(noise, probability=0.5, snr_db=(10, 20)))
        if config.enable_spec_aug:
            transforms.append(nunatak.SpecAugment(config))
        return transforms
