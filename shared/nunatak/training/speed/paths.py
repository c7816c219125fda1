"""The names of the fast paths, and the set that a run enables."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nunatak.config import flag
from nunatak.errors import UserError

logger = logging.getLogger(__name__)

# These paths are named after their options. Every other path is a kernel, under its own name.
GRAPHS, OVERLAP, COMPILE = "cuda_graphs", "overlap_copies", "compile"


def option_of(path: str) -> str:
    """The field of `SpeedConfig` that switches a path."""
    return path if path in (GRAPHS, OVERLAP, COMPILE) else "kernels"


def title(path: str) -> str:
    """The path's name in messages."""
    return f"the {path} kernel" if option_of(path) == "kernels" else flag(path)


class PathFailed(UserError):
    """A fast path does not work, and the user has required it by setting `option` to true."""

    def __init__(self, path: str, reason: str, option: str) -> None:
        super().__init__(
            f"{title(path)} failed: {reason}. To train without it, give {flag(option)} auto."
        )
        self.reason = reason


@dataclass(frozen=True, kw_only=True)
class FastPaths:
    """The fast paths enabled on one rank.

    A failure of a path in `required` is fatal. Each maps to the option that requires it.
    """

    taken: tuple[str, ...] = ()
    required: Mapping[str, str] = field(default_factory=dict)
    compile_cache: Path | None = None

    def drop(self, path: str, reason: str) -> None:
        """Warn that a path has failed, or raise if it is required."""
        if path in self.required:
            raise PathFailed(path, reason, self.required[path])
        logger.warning("Training without %s: %s.", title(path), reason)
