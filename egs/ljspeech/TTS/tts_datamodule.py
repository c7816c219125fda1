"""LJSpeech (Ito and Johnson, 2017): one English reader, laid out as metadata.csv and wavs/."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ljspeech_layout

from nunatak.config import option
from nunatak.data.corpus import Split, Utterance, find_files, require, without_transcript
from nunatak.data.download import Archive
from nunatak.data.tts_corpus import TtsDataModule, hold_out
from nunatak.errors import UserError

URL = "https://data.keithito.com/data/speech/LJSpeech-1.1.tar.bz2"
LAYOUT = "metadata.csv and wavs/"


class LJSpeechTtsDataModule(TtsDataModule):
    """Reads LJSpeech, or any single-speaker corpus in its layout."""

    corpus, folder, language = "ljspeech", "LJSpeech-1.1", "English"
    text_rule, espeak_voice = "english", "en-us"
    has_untranscribed_audio = True  # People take a subset by shortening metadata.csv.

    @dataclass(frozen=True)
    class PrepareOptions:
        """The flags that this recipe adds to prepare.sh."""

        split_seed: int = option(42, "Seed of the train/valid split.", at_least=0)
        valid_share: float = option(
            0.1, "Fraction of the clips held out for validation.", at_least=0.0001, at_most=0.5
        )

    prepare_options = PrepareOptions()

    def archives(self, parts: Sequence[str]) -> Iterator[Archive]:
        yield Archive(URL, "c4763be9595ddfa79c2fc6eaeb3b6c8e", self.folder, self.folder)

    def scan(self, corpus_dir: Path, parts: Sequence[str]) -> Iterator[Utterance]:
        table, test_table = require(corpus_dir / "metadata.csv", LAYOUT), corpus_dir / "test.csv"
        lines = ljspeech_layout.read_metadata(table)
        if len(lines) < 2:
            raise UserError(f"{table} lists {len(lines)} clips. Train and valid need one each.")
        test = ljspeech_layout.read_metadata(test_table) if test_table.is_file() else []
        ljspeech_layout.refuse_repeats([*lines, *test])
        wavs, options = require(corpus_dir / "wavs", LAYOUT), self.prepare_options
        audio = find_files(wavs, ".wav")
        valid = hold_out([line.id for line in lines], options.valid_share, options.split_seed)
        part_of = dict.fromkeys(valid, "valid") | {line.id: "test" for line in test}
        split = Split({"valid": options.valid_share}, options.split_seed, vars(options), True)
        for line in (*lines, *test):
            wav = audio.get(line.id, wavs / f"{line.id}.wav")
            part = part_of.get(line.id, "train")
            yield Utterance(
                part=part, id=line.id, audio=wav, text=line.text, speaker="LJ", source=line.source
            )._replace(split=None if part == "test" else split)
        yield from without_transcript("train", audio, [*lines, *test])

    def write_demo(self, corpus_dir: Path) -> None:
        words = (Path(__file__).parent / "conf/demo-words.txt").read_text("utf-8").split()
        ljspeech_layout.write_demo(corpus_dir, words)
