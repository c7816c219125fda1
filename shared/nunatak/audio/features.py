"""The contract of a model's input features, and raw waveforms as one kind of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

FRAMES_PER_SECOND = 100


@dataclass(frozen=True)
class Features(ABC):
    """Turns samples into a (frames, width) matrix."""

    kind: ClassVar[str] = ""  # The feature type in manifests. Empty if stage 1 never stores it.
    is_spectrogram: ClassVar[bool] = True  # Augmentation and --device-features need this.
    rounds_down: ClassVar[bool] = False  # If so, a cut may have one frame fewer than was planned.
    is_nemo: ClassVar[bool] = False  # If so, sherpa-onnx computes these with its NeMo front end.

    sample_rate: int = 16000

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of values in a frame."""

    @property
    def frames_per_second(self) -> float:
        return FRAMES_PER_SECOND

    def num_frames(self, samples: int) -> int:
        shift = self.sample_rate // FRAMES_PER_SECOND
        return max(1, (samples + (0 if self.rounds_down else shift // 2)) // shift)

    @abstractmethod
    def extract(self, samples: np.ndarray) -> np.ndarray:
        """The features of one utterance. Even the shortest gets a frame."""

    def extract_planned(self, samples: np.ndarray, frames: int) -> np.ndarray:
        """`extract` for a batch that planned `frames`. A spectrogram is resized after batching."""
        return self.extract(samples)

    def extract_batch(self, samples: "Tensor", counts: "Tensor") -> "Tensor":
        """Map padded (rows, samples) to (rows, frames, width), on any device."""
        raise NotImplementedError

    def bin_frequencies(self) -> np.ndarray:
        """The centre of each bin in Hz, for speed perturbation of stored features."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        return cls(**state)


@dataclass(frozen=True)
class Waveform(Features):
    """Raw samples in rows of 10 ms, so that they are planned and batched as frames are.

    The samples fill the first half of each row, the last row holds all that are left, and the last
    column has each row's count.
    """

    is_spectrogram: ClassVar[bool] = False

    @property
    def width(self) -> int:
        return 2 * self.sample_rate // FRAMES_PER_SECOND

    def extract(self, samples: np.ndarray) -> np.ndarray:
        return self.extract_planned(samples, self.num_frames(len(samples)))

    def extract_planned(self, samples: np.ndarray, frames: int) -> np.ndarray:
        shift = self.width // 2
        rows, split = np.zeros((frames, self.width), np.float32), (frames - 1) * shift
        count = min(max(len(samples) - split, shift // 2), shift + shift // 2 - 1)
        samples = np.pad(samples, (0, max(0, split + count - len(samples))))
        rows[:-1, :shift], rows[:-1, -1] = samples[:split].reshape(-1, shift), shift
        rows[-1, :count], rows[-1, -1] = samples[split : split + count], count
        return rows

    def state(self) -> dict[str, Any]:
        return {"sample_rate": self.sample_rate, "num_mel_bins": 0}  # The checkpoint format's keys.

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        return cls(state["sample_rate"])
