import os
import re
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT, run
from nunatak.config import flag, options_of
from nunatak.recipe.pipeline.run_flags import RunConfig

PROGRAM = """
import gc, sys, types, weakref
from nunatak.runtime.startup import heavy_imports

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


@pytest.mark.parametrize("script", ["run.sh", "egs/librispeech/ASR/prepare.sh"])
def test_help_in_a_fresh_clone_installs_nothing(tmp_path, script):
    for name in (script, "shared/common.sh", "shared/stages.sh"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    bare = {"PATH": os.defpath}
    text = subprocess.check_output([tmp_path / script, "--help"], env=bare, text=True)
    listed = set(re.findall(r"^  (--\S+)", text, re.M))
    assert not (tmp_path / ".venv").exists() and "--work-dir" in listed
    if script == "run.sh":
        assert listed == set(map(flag, options_of([RunConfig])))
