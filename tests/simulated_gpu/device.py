"""The device's state, and the mark that records a tensor's device."""

import enum
import fcntl
import warnings
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from simulated_gpu.memory import Memory

storage_of = torch._C.TensorBase.untyped_storage

_IS_WATCHED = ContextVar("is_watched", default=True)  # A loader pins memory in its own thread.


class Place(enum.Enum):
    HOST = "cpu"
    DEVICE = "cuda"
    EITHER = "either"  # torch's C++ made it, and would have put it on the right device.


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int] = (8, 0)
    count: int = 1
    memory: int = 40 << 30  # bytes
    exclusive_lock: str = ""  # With a file here, the card is in exclusive-process mode.


@dataclass
class Gpu:
    card: Card = Card()
    memory: Memory = field(default_factory=Memory)
    index: int = 0
    capture: object = None  # the graph under capture
    sync_debug_mode: int = 0  # As in torch: 0 is silent, 1 warns and 2 raises.
    has_context: bool = False
    was_forked: bool = False

    @property
    def device(self):
        return torch.device("cuda", self.index)

    @property
    def is_watched(self):
        """DTensor works out shapes on fake tensors, to which no rule applies."""
        is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        return _IS_WATCHED.get() and not is_fake

    def open_context(self):
        if self.was_forked:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        if self.card.exclusive_lock and not self.has_context:
            self._lock = open(self.card.exclusive_lock, "w")  # noqa: SIM115  It is held for life.
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RuntimeError(
                    "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
                ) from None
        self.has_context = True

    def sync(self, cause):
        """A host sync."""
        message = f"called a synchronizing CUDA operation ({cause})"
        if self.is_watched and (self.capture or self.sync_debug_mode == 2):
            raise RuntimeError(message)
        if self.is_watched and self.sync_debug_mode == 1:
            warnings.warn(message, stacklevel=3)

    @contextmanager
    def unwatched(self):
        """Within this, the simulation does its own work, to which no rule applies."""
        before = _IS_WATCHED.set(False)
        try:
            with torch._C._DisableTorchDispatch():
                yield
        finally:
            _IS_WATCHED.reset(before)


GPU = Gpu()


def place_of(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor)  # A DTensor is where its shard is.
    try:
        return getattr(storage_of(tensor), "place", Place.HOST)
    except (RuntimeError, NotImplementedError):  # Sparse and wrapped tensors have no storage.
        return Place.HOST


def is_on_device(tensor):
    return place_of(tensor) is Place.DEVICE


def put(tensor, place):
    """Mark a tensor's storage. On the device it takes memory until the storage dies."""
    storage = storage_of(tensor)
    if place is Place.DEVICE and not hasattr(storage, "block"):
        pool = GPU.capture.pool if GPU.capture else None
        storage.block = GPU.memory.allocate(storage.nbytes(), pool, GPU.card.memory)
    storage.place = place
    return tensor


def tensors_in(values):
    """The tensors in nested lists and tuples, in their order."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def map_tensors(change, value):
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    return value
