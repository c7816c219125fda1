import sys

import pytest

from helpers import run

PROGRAM = """
import gc, sys, types, weakref
from nunatak.startup import heavy_imports

class Cycle:
    def __init__(self):
        self.itself = self

if {has_torch}:
    sys.modules["torch"] = types.ModuleType("torch")
with heavy_imports():
    inside = weakref.ref(Cycle())
later = weakref.ref(Cycle())
gc.collect()
print(gc.isenabled(), inside() is None, later() is None)
"""


@pytest.mark.parametrize("has_torch", [False, True])
def test_only_the_first_import_of_torch_is_kept_from_the_collector(has_torch):
    output = run(sys.executable, "-c", PROGRAM.format(has_torch=has_torch))
    assert output.split() == ["True", str(has_torch), "True"]
