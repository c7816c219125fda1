"""The streaming state: caches of earlier chunks."""

import torch
from torch import Tensor


class Past:
    """The caches of a batch of streams during one step, in the order in which modules use them.

    Between steps they lie in one (rows, values) tensor, which is all zeros at a stream's start. So
    a stream can join any batch, and a runtime can carry the state without knowing what it holds.
    Its first column counts the frames that the caches hold. A state that has only this column
    stands for empty caches, and the step then shows their size.
    """

    def __init__(self, state: Tensor, left_frames: int) -> None:
        self.left_frames = left_frames  # Left context, in 20 ms frames.
        self.held = state[:, 0].long()  # (rows,): how many of those are real
        self._state, self._offset, self._is_empty = state, 1, int(state.size(1)) == 1
        self._kept: list[Tensor] = []

    def extend(self, x: Tensor, frames: int, lookahead: int = 0) -> Tensor:
        """Put the `frames` frames that came before it in front of `x`, (rows, frames, ...).

        The last `lookahead` frames of `x` will come again in the next step, so they are not kept.
        """
        shape = (frames, *map(int, x.shape[2:]))
        size = torch.Size(shape).numel()
        if not size:
            return x
        if self._is_empty:
            before = x.new_zeros(len(x), *shape)
        else:
            before = self._state[:, self._offset : self._offset + size].reshape(-1, *shape)
        self._offset += size
        joined = torch.cat([before.to(x.dtype), x], dim=1)
        self._kept.append(joined[:, -frames - lookahead : -lookahead or None].flatten(1))
        return joined

    def next_state(self, frames: int) -> Tensor:
        """The state after a step of `frames` 20 ms frames."""
        held = (self.held + frames).clamp(max=self.left_frames)
        return torch.cat([held[:, None].float(), *(each.float() for each in self._kept)], dim=1)
