"""The contract between the training loop and its data, whatever the items are."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from nunatak.data.batching.plan import Shape


@dataclass(frozen=True)
class BaseBatch:
    """Base class of a task's batch: a frozen dataclass that adds tensor fields.

    The first `len(ids)` rows are real. The rest are fillers, which must add zero to every loss.
    Fields named `*lengths` stay on the host, where reading them costs no GPU sync, except inside
    a CUDA graph.
    """

    ids: list[str]
    unreadable: list[str] = field(default_factory=list, kw_only=True)  # one error per lost item

    @property
    def size(self) -> float:
        """The amount of real data, in the data's `Units.unit`, for the throughput."""
        raise NotImplementedError

    @property
    def shape_key(self) -> Hashable:
        """Batches with the same key share a CUDA graph."""
        return tuple(tensor.shape for tensor in self.tensors().values())

    def decoy(self) -> Self:
        """A valid batch of the same shape and other values. The trial captures its graph on it."""
        return self.replace_tensors(
            {k: t[:1].expand_as(t).clone() for k, t in self.tensors().items()}
        )

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def replace_tensors(self, tensors: dict[str, Any]) -> Self:
        return replace(self, **tensors)

    def to(self, device: torch.device) -> Self:
        """A copy with all but the lengths on `device`."""
        moving = {k: t for k, t in self.tensors().items() if not k.endswith("lengths")}
        return self.replace_tensors({k: t.to(device, non_blocking=True) for k, t in moving.items()})

    def pin_memory(self) -> Self:
        """Called by torch's DataLoader."""
        return self.replace_tensors({k: t.pin_memory() for k, t in self.tensors().items()})


@dataclass(frozen=True, kw_only=True)
class Units:
    """How logs, errors and metrics.jsonl name and measure the data."""

    items: str  # plural: "cuts", "lines"
    unit: str  # of batch sizes: "s", "tokens"
    limit_option: str  # the option that limits a batch, in that unit: "max_duration"
    length_per_unit: float = 1  # 100 frames per second
    max_auto_limit: int = 10**6  # `auto` searches no higher
    throughput: str = ""  # logged as THROUGHPUT_per_s (default: `unit`)
    valid_count: str = ""  # logged as valid_VALID_COUNT (default: `items`)


class StepBatches(NamedTuple):
    """This rank's batches for one optimiser step, and the step's place in its epoch."""

    batches: list[Any]  # one for each accumulated batch
    seeds: list[tuple[int, ...]]  # one for each batch, independent of the world size
    epoch: int
    epoch_share: float  # fraction of the epoch done before this step
    steps_left: int  # in this epoch, after this step
    epoch_steps: int


class TrainData(Protocol):
    """All that the loop knows of its data. `PlannedItems` implements it.

    Lengths count positions on the time axis, such as frames or tokens.
    """

    units: Units
    num_items: int  # in an epoch
    total_length: int  # of an epoch
    shapes: Sequence[Shape]  # shortest first
    has_fixed_shapes: bool  # whether every batch has one of `shapes`, as CUDA graphs need
    max_size: int  # limit on a batch's rows * length
    is_auto: bool  # whether the loop should find `max_size` from the GPU's memory
    batch_size: float  # the limit as the user gave it, for --lr-scaling
    valid_names: Sequence[str]  # "" is the dev set that selects checkpoints; empty without it

    def identity(self) -> dict[str, Any]:
        """What must not change on a resume. Keys are phrases for the error message."""

    def steps(self, batches_per_rank: int) -> Iterator[StepBatches]:
        """Yield steps without end. Every rank gets the same number of them in each epoch."""

    def valid_batches(self, name: str) -> Iterator[BaseBatch]:
        """This rank's share of a validation set, largest batch first. It may be empty."""

    def dummy_batch(self, shape: Shape) -> BaseBatch:
        """A batch of fillers that needs as much memory as any real batch of this shape."""

    def largest_shapes(self) -> list[Shape]:
        """The shapes that may need the most memory."""

    def set_max_size(self, size: int) -> None:
        """Change the batch limit before the first step."""

    def overlap_copies(self) -> None:
        """From now on, copy each batch to the GPU on a side stream."""

    def summary(self) -> str:
        """The size of an epoch, in a few words."""

    def report(self, exp_dir: Path) -> None:
        """Log what will be trained on, and list in `exp_dir` what will not. Rank 0 only."""

    def state_dict(self) -> dict[str, Any]:
        """The position after the last step that was yielded, as plain data."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
