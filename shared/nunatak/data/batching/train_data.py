"""The contract between training data and the training loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from nunatak.data.batching.batch import Batch
from nunatak.data.batching.plan import Shape


class StepBatches(NamedTuple):
    """This rank's batches for one optimiser step, and the step's place in its epoch."""

    batches: list[Batch]  # There is one for each accumulated batch.
    seeds: list[tuple[int, ...]]  # These name each batch, whatever the world size.
    epoch: int
    epoch_share: float  # This much of the epoch was done before this step.
    steps_left: int  # So many steps of the epoch follow this one.
    epoch_steps: int


class TrainData(Protocol):
    """All that the loop knows of its data. `PlannedData` is the usual implementation."""

    frames_per_second: float
    num_cuts: int  # An epoch has so many cuts, and so many frames.
    num_frames: int
    shapes: Sequence[Shape]  # Batches come in these shapes, which are listed shortest first.
    max_frames: int  # This limits a batch, padding included.
    batch_size: float  # This is the same limit as the user gave it, in cuts or in seconds.
    can_validate: bool

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same when a run resumes, under phrases that name it."""

    def steps(self, batches_per_rank: int) -> Iterator[StepBatches]:
        """Yield steps without end. Every rank gets the same number of them in each epoch."""

    def valid_batches(self) -> Iterator[Batch]:
        """Yield this rank's share of the validation set, which may be empty."""

    def other_valid_sets(self) -> Mapping[str, Callable[[], Iterator[Batch]]]:
        """Return the like for any further sets, by name. They are reported, and choose nothing."""

    def dummy_batch(self, shape: Shape) -> Batch:
        """Return a batch of weight zero that needs as much memory as any real one of this shape."""

    def set_max_frames(self, frames: int) -> None:
        """Change the limit of a batch before the first step, as `--max-duration auto` does."""

    def overlap_copies(self) -> None:
        """From now on, copy each batch to the GPU while that still computes the last one."""

    def report(self, exp_dir: Path) -> None:
        """Log what will be trained on, and list in `exp_dir` what will not. The leader calls it."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last step that was handed out, as plain data."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a position that `state_dict` gave."""
