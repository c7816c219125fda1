"""Speech-recognition recipes in the style of icefall, on one library.

    recognizer = nunatak.Recognizer("exp/best-valid-error.pt")
    recognizer.transcribe("talk.mp3").text

`__init__.pyi` lists the stable names, and docs/reference/python-api.md describes them. Each is
imported when it is first used, since torch takes seconds to import.
"""

import os
import sys

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# torch reads these on import. Its threads then spin briefly between operators, and not at all while
# other processes need the cores: see busy_cpu.py.
if sys.platform == "linux" and not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys():
    os.environ.update(GOMP_SPINCOUNT="20000", OMP_WAIT_POLICY="PASSIVE")
