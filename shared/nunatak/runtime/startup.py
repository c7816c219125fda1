"""Shortens the seconds that a command spends on importing torch and on exiting."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Keep the garbage collector away from what the block imports.

    torch makes very many objects that live as long as the process. The collector would walk
    through them many times during the import, and again at the exit, and find nothing to free.
    A program that has already imported torch is left alone, since it may have garbage of its own.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
