"""The contract of a search. Decoding, tuning and transcribing know a model's heads only by it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nunatak.decoding.config import SearchConfig
from nunatak.decoding.ctc.alignment import AlignedWord
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.lm.files import LmFiles
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.files import content_hash

Scales = Mapping[str, float]
Lists = list[list[Hypothesis]]  # Each utterance has at least one hypothesis, and the best is first.
DEFAULT_SCALES: Scales = {
    "lm_scale": 0.5,
    "length_bonus": 0.0,
    "attention_scale": 0.5,
    "blank_penalty": 0.0,
}


class SearchFolders(NamedTuple):
    """Where a search finds the language model if no flag names one, and where it keeps graphs."""

    lm: Path | None
    graphs: Path


class Search(ABC):
    """A search turns a model's outputs into hypotheses, and places their words in time."""

    reads: tuple[str, ...]  # These are the model's outputs that it needs.
    backend: str  # Results record this name.
    pooled_utterances = 0  # If it is faster on more utterances than a batch has, it takes so many.
    lm_files: LmFiles | None = None

    def __init__(self, model: AcousticModel, config: SearchConfig) -> None:
        self.model, self.config = model, config
        self.scales: dict[str, float] = {}
        self.tuning_rounds: list[list[str]] = []  # Each list of scales is tuned together, in turn.

    def use_scales(self, names: Sequence[str]) -> None:
        """Take these scales from the config, or else their defaults, as one round of tuning."""
        for name in names:
            given = getattr(self.config, name)
            self.scales[name] = DEFAULT_SCALES[name] if given is None else given
        self.tuning_rounds.append(list(names))

    @property
    def open_scales(self) -> list[str]:
        """The scales that the user left to be tuned."""
        return [name for name in self.scales if getattr(self.config, name) is None]

    def __call__(self, outputs: Outputs) -> Lists:
        """Search at the current scales."""
        return next(self.at_scales(outputs, [self.scales]))

    @abstractmethod
    def at_scales(self, outputs: Outputs, points: Sequence[Scales]) -> Iterator[Lists]:
        """Search the same outputs at each of several scales, sharing what work it can.

        In tuning, the points differ only in one round's scales, and lack those of later rounds.
        """

    @abstractmethod
    def align(self, outputs: Outputs, best: Sequence[Hypothesis]) -> list[list[AlignedWord]]:
        """Return the words of each utterance's hypothesis, with their frames and confidences."""

    @abstractmethod
    def find_seam(self, earlier: Outputs, later: Outputs) -> int:
        """Return the frame at which to change over, given two windows' overlapping outputs."""

    def identity(self) -> dict[str, Any]:
        """What decides the text, besides the model and the scales. Files count by their content."""
        first, second = self.lm_files or (None, None)
        files = {"lm": first, "rescoring_lm": second, "hotwords": self.config.hotwords}
        values = self.config.given() - {*files, *DEFAULT_SCALES, "lm_dir", "k2_python"}
        facts = {name: getattr(self.config, name) for name in sorted(values)}
        facts |= {name: content_hash(path)[:16] for name, path in files.items() if path}
        if self.backend.startswith("k2"):
            facts["k2_python"] = "k2"
        return facts

    def close(self) -> None:  # noqa: B027
        """End any process that the search started."""
