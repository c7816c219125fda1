"""Speech-recognition recipes in the style of icefall, on one library.

    recognizer = nunatak.Recognizer("exp/best-valid-loss.pt")
    recognizer.transcribe("talk.mp3").text

See docs/transcribing.md.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {  # imported on first use, since torch takes seconds
    "Recognizer": "nunatak.decoding.recognizer",
    "Transcript": "nunatak.decoding.transcript",
    "UserError": "nunatak.errors",
    "Word": "nunatak.decoding.transcript",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nunatak' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
