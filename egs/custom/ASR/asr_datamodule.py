"""Your own corpus: a table, a JSONL or lhotse manifest, a Kaldi folder, or audio beside text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nunatak.config import flag, option, parse_flags
from nunatak.data.corpus import AsrDataModule, Utterance
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.read import read_user_corpus
from nunatak.text.asr_rules import Case, Punctuation, is_unspaced, normalize_text
from nunatak.text.scoring import Metric


class CustomAsrDataModule(AsrDataModule):
    corpus = "custom"
    default_config = "tiny"
    is_users_own = True
    max_seconds = 300

    @dataclass(frozen=True)
    class Options:
        """Your corpus."""

        metric: Metric | None = option(
            None, "Score words or characters (default: by the text's script)", scope="run"
        )

    @dataclass(frozen=True)
    class PrepareOptions(CorpusOptions):
        """What prepare.sh prepares."""

        text_case: Case = option("upper", "The letter case of all text")
        punctuation: Punctuation = option("remove", "What happens to punctuation")
        sample_rate: int = option(16000, "Of the features", at_least=8000, at_most=48000)

    prepare_options = PrepareOptions()

    @property
    def sample_rate(self) -> int:  # type: ignore[override]
        return self.prepare_options.sample_rate

    def scan(self, corpus_dir: Path, parts: Sequence[str]) -> list[Utterance]:
        return read_user_corpus(corpus_dir, self.prepare_options, self.normalize)

    def normalize(self, text: str) -> str:
        rule = self.prepare_options
        return normalize_text(text, rule.text_case, rule.punctuation)

    def recall(self, work: WorkDir, cuts: Manifests) -> None:
        before = work.remembered()
        flags = [f"{flag(n)}={before[n]}" for n in ("text_case", "punctuation") if n in before]
        self.prepare_options = parse_flags([self.PrepareOptions], None, flags)[self.PrepareOptions]
        sample = islice(read_manifest(cuts.path(cuts.parts()[-1])), 200)
        by_script: Metric = "cer" if is_unspaced("".join(map(cut_text, sample))) else "wer"
        self.metric = self.options.metric or by_script
