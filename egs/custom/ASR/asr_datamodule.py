"""Your own corpus: a table, a JSONL or lhotse manifest, a Kaldi folder, or audio beside text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nunatak.config import option
from nunatak.data.corpus import AsrDataModule, Utterance
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.data.workdir import Manifests, WorkDir, read_options
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.read import read_user_corpus
from nunatak.text.asr_rules import Case, Punctuation, is_unspaced, normalize_text
from nunatak.text.scoring import Metric


class CustomAsrDataModule(AsrDataModule):
    """Reads a corpus in any of the forms of docs/your-own-data.md."""

    corpus = "custom"
    default_config = "tiny"
    is_users_own = True
    max_seconds = 300

    @dataclass(frozen=True)
    class Options:
        """Your corpus."""

        metric: Metric | None = option(
            None, "Error rate to report (default: cer for unspaced scripts, else wer)", scope="run"
        )

    @dataclass(frozen=True)
    class PrepareOptions(CorpusOptions):
        """The flags that this recipe adds to prepare.sh."""

        text_case: Case = option("upper", "Letter case of the normalised text.")
        punctuation: Punctuation = option("remove", "How normalisation treats punctuation.")
        sample_rate: int = option(
            16000,
            "Sample rate of the features. Use 8000 for telephone speech.",
            at_least=8000,
            at_most=48000,
        )

    prepare_options = PrepareOptions()

    @property
    def sample_rate(self) -> int:  # type: ignore[override]
        return self.prepare_options.sample_rate

    def scan(self, corpus_dir: Path, parts: Sequence[str]) -> Sequence[Utterance]:
        return read_user_corpus(corpus_dir, self.prepare_options, self.normalize)

    def normalize(self, text: str) -> str:
        rule = self.prepare_options
        return normalize_text(text, rule.text_case, rule.punctuation)

    def written(self, text: str) -> str:
        return normalize_text(text, "keep", "keep")

    def recall(self, work: WorkDir, cuts: Manifests) -> None:
        self.prepare_options = read_options(self.PrepareOptions, work.remembered())
        sample = islice(read_manifest(cuts.path(cuts.parts()[-1])), 200)
        by_script: Metric = "cer" if is_unspaced("".join(map(cut_text, sample))) else "wer"
        self.metric = self.options.metric or by_script
