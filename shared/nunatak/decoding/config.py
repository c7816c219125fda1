"""The record that describes a decoding method, and decoding's other options. No torch is needed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

from nunatak.config import flag, option
from nunatak.errors import UserError

if TYPE_CHECKING:
    from nunatak.decoding.model import AcousticModel
    from nunatak.decoding.rescoring import Rescorer
    from nunatak.decoding.search import Search


class Scale(NamedTuple):
    """How a scale is tuned on dev."""

    grid: tuple[float, ...]  # ascending, and with the default
    stage: int  # Scales of one stage are tuned jointly, the lowest stage first.


def scale(
    default: float, help: str, *, grid: Sequence[float], stage: int = 0, **limits: Any
) -> Any:
    """Declare an option that decode.py tunes over `grid` unless it is set. See `option`."""
    declared = option(float(default), f"{help} decode.py tunes it unless it is set.", **limits)
    tuning = Scale(tuple(sorted(map(float, {*grid, default}))), stage)
    return field(default=declared.default, metadata={**declared.metadata, "scale": tuning})


class SearchFolders(NamedTuple):
    """Where a search finds stage 2's language model, and where it caches graphs."""

    lm: Path | None
    graphs: Path


@dataclass(frozen=True)
class Method:
    """A decoding method. A subclass is its record, and an instance holds the values of its flags.

    A subclass is a frozen dataclass whose fields come from `option` and `scale`. It sets `name` and
    `head`, and defines `open`. See docs/reference/new-search.md.
    """

    name: ClassVar[str]  # the value of --method, also used in results and their file names
    head: ClassVar[str]  # the head that the model needs: "ctc", "transducer", "attention", ...
    is_oracle: ClassVar[bool] = False  # True picks from each n-best list by the reference.
    stays_unset: ClassVar[bool] = True  # `Settings` holds None for an option until it is set.

    given: frozenset[str] = frozenset()  # the options that a flag or a config set
    # These are options of `NbestMethod`, and no fields here.
    nbest, neural_lm = cast("int | None", None), cast("Path | None", None)

    @classmethod
    def configured(cls, values: Mapping[str, Any], flags: Collection[str]) -> Self:
        """Build it from the `values` that were set, of which `flags` names the command line's."""
        return cls(given=frozenset(values), **values)

    @classmethod
    def heads(cls) -> list[str]:
        """The heads that it and its base classes need."""
        return [vars(base)["head"] for base in cls.__mro__ if "head" in vars(base)]

    def scales(self) -> dict[str, Scale]:
        """The scales, in the order in which they are tuned."""
        found = {f.name: f.metadata["scale"] for f in fields(self) if "scale" in f.metadata}
        return dict(sorted(found.items(), key=lambda item: item[1].stage))

    def open(self, model: "AcousticModel", folders: SearchFolders) -> "Search":
        """Build the search. Import it here if it needs torch, which would slow --help."""
        raise NotImplementedError

    def rescorers(self, model: "AcousticModel") -> "list[Rescorer]":
        """The rescorers of the search's n-best lists. A mixin appends its own to `super()`'s."""
        return []


@dataclass(frozen=True)
class DecodeConfig:
    """The sets to decode."""

    test_sets: tuple[str, ...] = option((), "Parts to decode. (default: dev, then test)")
    batch_size: int | None = option(
        None, "Batch size in utterances, in place of --max-duration.", at_least=1, scope="host"
    )
    tune_duration: float = option(
        7200.0, "Maximum seconds of dev audio for tuning the scales.", at_least=1
    )


@dataclass(frozen=True)
class ChunkConfig:
    """The chunks of a causal model."""

    chunk_size: int | None = option(
        None,
        "Chunk size in 20 ms frames; -1 is full context. (default: the largest of training, or "
        "the smallest for live audio)",
        at_least=-1,
    )
    left_context_frames: int | None = option(
        None,
        "Left context in 20 ms frames; -1 is all. (default: the largest finite one of training)",
        at_least=-1,
    )

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> "ChunkConfig":
        values = {each.name: flags.get(each.name) for each in fields(cls)}
        for name, value in values.items():
            if isinstance(value, tuple):
                raise UserError(f"decoding takes one value for {flag(name)}. Choose one.")
        return cls(**values)

    @property
    def limits(self) -> tuple[int | None, int | None]:
        return self.chunk_size, self.left_context_frames
