"""Speech-recognition recipes in the style of icefall, on one library.

    recognizer = nunatak.Recognizer("exp/best-valid-loss.pt")
    recognizer.transcribe("talk.mp3").text

See docs/transcribing.md.
"""

import importlib
import os
from typing import Any

from nunatak import moved

__version__ = "0.1.0"

# By default torch's threads spin for milliseconds between operations. On cores that another
# process also wants, that makes a small model twenty times slower. Read when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")
moved.keep_old_paths()

_HOMES = {  # imported on first use, since torch takes seconds
    "Recognizer": "nunatak.transcribe.recognizer",
    "Transcript": "nunatak.transcribe.transcript",
    "UserError": "nunatak.errors",
    "Word": "nunatak.transcribe.transcript",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nunatak' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
