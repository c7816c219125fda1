"""Cutting an utterance at pauses, into segments that Whisper can take."""

import numpy as np
from torch import Tensor

_PAUSE_FRAMES = 20  # longer than the closure of a plosive


def log_energy(features: Tensor) -> np.ndarray:
    """The natural log of each frame's power, from (frames, bins) log-mel features."""
    return features.logsumexp(dim=1).cpu().numpy()


def quietest(energy: np.ndarray, low: int, high: int) -> int:
    """The middle of the quietest stretch between two frames."""
    width = min(_PAUSE_FRAMES, high - low)
    power = np.convolve(np.exp(energy[low:high], dtype=np.float64), np.ones(width), "valid")
    return low + int(power.argmin()) + width // 2


def cut_at_pauses(energy: np.ndarray, max_frames: int) -> list[range]:
    """Segments that cover all frames. If there are several, each has a quarter of the limit."""
    cuts, end = [0], len(energy)
    while end - cuts[-1] > max_frames:
        last = min(cuts[-1] + max_frames, end - max_frames // 4)
        cuts.append(quietest(energy, cuts[-1] + max_frames // 2, last))
    return list(map(range, cuts, [*cuts[1:], end]))


def halves(energy: np.ndarray, frames: range) -> list[range]:
    """Cut a segment in two, at a pause in its middle half."""
    margin = len(frames) // 4
    cut = quietest(energy, frames.start + margin, frames.stop - margin)
    return [range(frames.start, cut), range(cut, frames.stop)]
