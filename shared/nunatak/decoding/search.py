"""The contract of a search, through which decoding, tuning and transcribing use a model's heads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.decoding.config import Method
from nunatak.decoding.hypothesis import Hypothesis, TimedToken
from nunatak.decoding.lm.files import LmFiles
from nunatak.files import content_hash

if TYPE_CHECKING:  # A recipe's decode.py imports this module before it answers --help.
    from nunatak.decoding.model import AcousticModel, Outputs
    from nunatak.decoding.timing.words import AlignedWord

Scales = Mapping[str, float]
Lists = list[list[Hypothesis]]  # an n-best list for each utterance: never empty, the best first


class Source(NamedTuple):
    """A model that a search loads, as results.jsonl records it."""

    name: str
    hash: str  # of its content


class Search(ABC):
    """Turns a model's outputs into hypotheses. A subclass sets `reads` and defines `search`."""

    reads: tuple[str, ...]  # the model outputs that it needs: "log_probs", "hidden", "features"
    backend = "recipe"  # recorded in results.jsonl
    pooled_utterances = 0  # If set, decode.py merges batches up to this size for one call.
    window_seconds: float | None = None  # Set by a search that cuts long audio at pauses itself.
    lm_files: LmFiles | None = None
    sources: Mapping[str, Source] = {}  # by the option that names each
    # Optional: the timed words of each utterance's best hypothesis.
    align: Callable[[Outputs, Sequence[Hypothesis]], list[list[AlignedWord]]] | None = None
    # Optional: the frame at which to switch windows, given each one's outputs in their overlap.
    find_seam: Callable[[Outputs, Outputs], int] | None = None

    def __init__(self, model: AcousticModel, method: Method) -> None:
        self.model, self.method = model, method
        # The scales in force. A search deletes one that has no effect, so that it is not tuned.
        self.scales: dict[str, float] = {name: getattr(method, name) for name in method.scales()}

    @property
    def frame_seconds(self) -> float:
        """The duration of a frame of what it reads."""
        return 1 / FRAMES_PER_SECOND if "features" in self.reads else self.model.frame_seconds

    @property
    def open_scales(self) -> list[str]:
        """The scales that the user left to be tuned."""
        return [name for name in self.scales if name not in self.method.given]

    def __call__(self, outputs: Outputs) -> Lists:
        """Search at the scales in force."""
        return self.search(outputs, self.scales)

    def submit(self, outputs: Outputs) -> Iterable[list[Hypothesis]]:
        """Like a call, but the search may go on in the background until its lists are read."""
        return self(outputs)

    @abstractmethod
    def search(self, outputs: Outputs, scales: Scales) -> Lists:
        """Decode a batch. An utterance's result must not depend on the others, nor on padding."""

    def at_scales(self, outputs: Outputs, points: Sequence[Scales]) -> Iterator[Lists]:
        """Decode a batch at each of tuning's grid points. Override it to share work among them.

        The points differ only in one stage's scales, and lack those of later stages.
        """
        # Fusing a neural LM is slow, so the stages before its own go without it.
        others = {name: value for name, value in self.scales.items() if name != "neural_lm_scale"}
        return (self.search(outputs, {**others, **point}) for point in points)

    def identity(self) -> dict[str, Any]:
        """What decides the text, besides the model and the scales. Files count by their content."""
        names = self.method.given - {*self.method.scales(), "lm_dir", "k2_python"}
        facts = {name: getattr(self.method, name) for name in names}
        facts |= zip(("lm", "rescoring_lm"), self.lm_files or (), strict=False)
        facts |= {name: source.hash for name, source in self.sources.items()}
        if self.backend.startswith("k2"):
            facts["k2_python"] = "k2"
        return {
            name: content_hash(value)[:16] if isinstance(value, Path) and value.is_file() else value
            for name, value in facts.items()
            if value is not None
        }

    def close(self) -> None:  # noqa: B027
        """End any process that the search started."""


class Progress(NamedTuple):
    """What one step adds to a stream. Frames count from the stream's start."""

    # Final tokens. The first may repeat the stream's last token, with the same start and a later
    # end, because a CTC token can last into the next chunk.
    settled: Sequence[TimedToken]
    tentative: Sequence[TimedToken]  # the best hypothesis after them
    settled_frames: int  # No later token starts before this frame.


class LiveSearch(Search):
    """A streaming search, whose result does not depend on how frames are divided into steps."""

    @abstractmethod
    def start(self) -> Any:
        """Return a new stream's state. Its size must stay bounded."""

    @abstractmethod
    def advance(self, states: Sequence[Any], outputs: Outputs) -> list[Progress]:
        """Take each stream's next frames, which are one row of `outputs`, and update its state."""

    def endings(self, state: Any) -> list[Sequence[TimedToken]]:
        """The n-best continuations of the settled tokens, if the stream ends here."""
        return [()]
