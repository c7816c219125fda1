"""Speech-recognition recipes in the style of icefall, on one library.

    recognizer = nunatak.Recognizer("exp/best-valid-error.pt")
    recognizer.transcribe("talk.mp3").text

`__init__.pyi` lists the stable names, and docs/python-api.md describes them. Each is imported when
it is first used, since torch takes seconds to import.
"""

import os

import lazy_loader

from nunatak import moved

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# By default torch's threads spin for milliseconds between operations. On cores that another
# process also wants, that makes a small model twenty times slower. torch reads this on import.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")
moved.keep_old_paths()
