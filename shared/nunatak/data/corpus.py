"""The contract between a recipe's corpus and the library."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from nunatak.audio.fbank import FeatureConfig
from nunatak.data.download import Archive
from nunatak.data.index import CutIndex
from nunatak.data.text import TranscriptLine
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.text.scoring import Metric

# The part that holds pseudo-labelled utterances. None of them is ever held out.
MODEL_LABELLED = "train-model-labelled"


class Split(NamedTuple):
    """Asks stage 1 to draw held-out parts from the utterances that carry this."""

    shares: Mapping[str, float]  # of each part to draw
    seed: int
    options: Mapping[str, float]  # prepare.sh's flags for it; other values start another split
    is_proposed: bool = False  # true if the recipe has drawn, and stage 1 only repairs that draw


class StatedLength(NamedTuple):
    """The duration that a table gives for a whole file, which may be only a part of it."""

    seconds: float
    tolerance: float  # seconds by which the audio may be longer, for rounding
    is_limit: bool  # true if longer audio is cut there, as NeMo does; otherwise it is a fault


class Utterance(NamedTuple):
    """One segment of speech and its transcript, as a recipe's `scan` yields it."""

    part: str  # its prefix gives its role: train, dev or test
    id: str
    audio: Path
    text: str | None  # None if the audio has no transcript
    speaker: str
    source: str = ""  # file:line of the transcript, for messages
    start: float = 0.0  # seconds into the audio
    end: float | None = None  # None is the audio's end
    recording: str = ""  # an id for the audio, if several utterances share it
    channel: int | None = None  # None mixes all channels
    command: str = ""  # a shell command that writes the audio; only with the user's consent
    fault: str = ""  # why it cannot be used, if the scan already knows
    # If `audio` is a tar file of a Shar folder, this has the cut's `recording` and `features`.
    in_shar: Mapping[str, Any] | None = None
    stated: StatedLength | None = None
    split: Split | None = None  # None if the corpus gives the part
    written: str | None = None  # Stage 1 sets it, if `DataModule.written` differs from the text.


@dataclass(frozen=True)
class NoOptions:
    """This recipe has no flags of its own."""


class DataModule:
    """A recipe's corpus and task. Subclass this directly only for a task of your own."""

    task: ClassVar[Any]  # "asr", "tts" or a `nunatak.TaskSpec`
    corpus: ClassVar[str]  # prefix of its manifests' names
    folder: ClassVar[str] = "corpus"  # the corpus's folder inside download/ and demo/
    language: ClassVar[str | None] = None
    default_config: ClassVar[str] = "small"
    has_untranscribed_audio: ClassVar[bool] = False  # true if the corpus ships that way
    is_users_own: ClassVar[bool] = False  # true if it may be a file, and is not an unpacked archive
    max_seconds: ClassVar[float] = math.inf  # of an utterance
    Options: ClassVar[type] = NoOptions  # a dataclass of the recipe's own flags

    def __init__(self, options: Any = None) -> None:
        self.options = options or self.Options()

    def scan(self, corpus_dir: Path, parts: Sequence[str]) -> Iterable[Utterance]:
        """Every utterance of `parts`, or of all parts there are if none is named.

        Do not open or check the audio: the library does, and reports all faults at once.
        """
        raise NotImplementedError

    def normalize(self, text: str) -> str:
        """Text normalisation, applied to transcripts and to text for language models."""
        return " ".join(text.split())

    def written(self, text: str) -> str | None:
        """A transcript with its case and punctuation, for a model that writes those, like Whisper.

        None trains such a model on the normalised text too.
        """
        return None

    def feature_config(self, work: WorkDir) -> FeatureConfig:
        """What stage 1 computes, once the manifests are written."""
        raise NotImplementedError

    def recall(self, work: WorkDir, cuts: Manifests) -> None:
        """Called before training and decoding, to look up how the data was prepared."""

    def archives(self, parts: Sequence[str]) -> Iterable[Archive]:
        """What stage 0 downloads."""
        raise UserError(f"the {self.corpus} recipe has no download. Give --corpus-dir.")

    def write_demo(self, corpus_dir: Path) -> None:
        """Write a small synthetic corpus in the real one's layout."""
        raise UserError(
            f"the {self.corpus} recipe has no demo. Leave out --demo to download the corpus, or "
            "give --corpus-dir."
        )

    def train_parts(self, prepared: Sequence[str]) -> list[str]:
        parts = [part for part in prepared if part.startswith("train")]
        # icefall writes its other training parts again under this name.
        return [part for part in parts if part != "train-all-shuf"] or parts

    def train_cuts(self, cuts: CutIndex) -> CutIndex:
        """The cuts to train on. To leave some out, return `cuts.filter(function)`."""
        return cuts

    def valid_parts(self, prepared: Sequence[str]) -> list[str]:
        return [part for part in prepared if part.startswith("dev")]

    def test_parts(self, prepared: Sequence[str]) -> list[str]:
        return [part for part in prepared if part.startswith("test")]


class AsrDataModule(DataModule):
    """A recipe's `asr_datamodule.py` holds one subclass. Only `corpus` and `scan` are required."""

    task = "asr"
    metric: Metric = "wer"
    sample_rate: int = 16000  # of the features; audio is resampled to it

    def feature_config(self, work: WorkDir) -> FeatureConfig:
        return FeatureConfig(self.sample_rate)

    def transforms(self, config: Any, noise: CutIndex | None) -> Sequence[Any] | None:
        """The augmentation, as a list of `nunatak.Transform` in the order of application.

        `config` is the run's `AugmentConfig`, and `noise` holds MUSAN's cuts if they are in use.
        An override that returns None gets this default.
        """
        from nunatak.data.batching import augment  # imports torch

        speed = [augment.SpeedPerturb()] if config.speed_perturb else []
        mixing = [augment.MixNoise(noise)] if noise else []
        return [*speed, *mixing, *([augment.SpecAugment(config)] if config.enable_spec_aug else [])]


def require(path: Path, layout: str) -> Path:
    """`path`, which a whole corpus has. `layout` says what --corpus-dir should hold."""
    if not path.exists():
        raise UserError(
            f"{path} is missing. --corpus-dir must be the folder that holds {layout}. "
            "If it is, the corpus is half unpacked: unpack it again."
        )
    return path


def find_files(
    folder: Path, suffix: str, into: MutableMapping[str, Path] | None = None
) -> MutableMapping[str, Path]:
    """The files below `folder` by their name less `suffix`. Follows links; skips hidden ones.

    They go `into` a dict, or for millions of files into a `DiskDict`.
    """
    found = {} if into is None else into
    for path in walk_files(folder):
        stem = path.name[: -len(suffix)]
        if path.name.lower().endswith(suffix) and found.setdefault(stem, path) != path:
            raise UserError(f"{path} and {found[stem]} have the same name. Remove one.")
    return found


def walk_files(folder: Path) -> Iterator[Path]:
    """Every file below `folder`, in order. Follows links; skips hidden ones."""
    return _walk(folder, set())


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for name in sorted(os.listdir(folder)):  # A million names take less memory than their paths.
        if not name.startswith("."):  # such as macOS's ._ copies
            path = folder / name
            yield from _walk(path, seen) if path.is_dir() else [path]


def without_transcript(
    part: str, audio: Mapping[str, Path], transcripts: Iterable[TranscriptLine]
) -> list[Utterance]:
    """Audio that no transcript mentions, so that it is reported and not silently lost."""
    named = {transcript.id for transcript in transcripts}
    return [
        Utterance(part, name, path, None, "") for name, path in audio.items() if name not in named
    ]
