"""The contract of a search that can also follow live audio, a few frames at a time."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from nunatak.decoding.hypothesis import TimedToken
from nunatak.decoding.model import Outputs
from nunatak.decoding.search import Search


class Progress(NamedTuple):
    """What one step adds to a stream. Frames count from the stream's start."""

    # These tokens are final. The first may be the stream's last token again, with the same start
    # and a later end, because a CTC token can last into the next chunk.
    settled: Sequence[TimedToken]
    tentative: Sequence[TimedToken]  # This is the best guess at what follows them.
    settled_frames: int  # No token that starts before this frame is still to come.


class LiveSearch(Search):
    """A search whose result does not depend on how a stream's frames are divided into steps."""

    @abstractmethod
    def start(self) -> Any:
        """Return the state of a stream that has heard nothing. Its size must stay bounded."""

    @abstractmethod
    def advance(self, states: Sequence[Any], outputs: Outputs) -> list[Progress]:
        """Take each stream's next frames, which are one row of `outputs`, and update its state."""

    def endings(self, state: Any) -> list[Sequence[TimedToken]]:
        """Return the ways in which a stream that ends here may follow its settled tokens.

        The best comes first.
        """
        return [()]
