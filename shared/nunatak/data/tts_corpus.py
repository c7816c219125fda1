"""The contract between a TTS recipe's corpus and the library."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, ClassVar, final

from nunatak.audio.fbank import FeatureConfig
from nunatak.data.corpus import DataModule
from nunatak.data.cuts import read_manifest
from nunatak.data.index import CutIndex
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.files import digest
from nunatak.text.tts_rules import TEXT_RULES

if TYPE_CHECKING:
    from nunatak.audio.mel import MelConfig


class TtsDataModule(DataModule):
    """A recipe's `tts_datamodule.py` holds one subclass. Only `corpus` and `scan` are required."""

    task = "tts"
    text_rule: ClassVar[str] = "basic"  # a key of TEXT_RULES
    espeak_voice: ClassVar[str] = "en-us"  # for phonemes
    max_seconds = 60.0

    @final  # synthesis has only the checkpoint, and so only the rule's name
    def normalize(self, text: str) -> str:
        return TEXT_RULES[self.text_rule](text)

    def feature_config(self, work: WorkDir) -> FeatureConfig:
        """Mel settings for the most common sample rate."""
        from nunatak.audio.mel import MelConfig  # brings torch, which takes seconds

        recordings = Manifests(work.manifests, self.corpus, "recordings")
        paths = map(recordings.path, recordings.parts())
        rates = Counter(record["sampling_rate"] for path in paths for record in read_manifest(path))
        return MelConfig.for_rate(rates.most_common(1)[0][0])

    def valid_parts(self, prepared: Sequence[str]) -> list[str]:
        return [part for part in prepared if part.startswith(("valid", "dev"))]


def stored_mel_config(cuts: CutIndex) -> "MelConfig":
    """The settings of the mel spectrograms that stage 1 stored for these cuts."""
    from nunatak.audio.mel import MelConfig

    stored = cuts[0].get("features", {})
    if stored.get("type") != MelConfig.kind:
        raise UserError(
            f"{cuts}: the cuts have no mel spectrograms for synthesis. Run this "
            "recipe's prepare.sh --stage 1"
        )
    return MelConfig.for_rate(stored["sampling_rate"])


def hold_out(ids: Collection[str], share: float, seed: int) -> set[str]:
    """A fraction `share` of the ids, at least one, independent of their order."""
    return set(sorted(ids, key=lambda name: digest(seed, name))[: max(1, round(share * len(ids)))])
