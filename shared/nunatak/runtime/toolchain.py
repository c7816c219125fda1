"""Triton builds a C module when it first runs, which slim images and bare Pythons cannot do."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def missing_build_tools() -> str:
    """What Triton lacks on this machine and how to install it, or ""."""
    named = os.environ.get("CC")
    if named and not shutil.which(named):
        return f"Triton needs a C compiler, and CC={named} is none. Correct or unset CC"
    missing = {}
    if not (named or shutil.which("gcc") or shutil.which("clang")):
        missing["a C compiler"] = "gcc libc6-dev"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        missing["Python.h"] = f"python3.{sys.version_info.minor}-dev"
    if not missing:
        return ""
    return (
        f"Triton needs {' and '.join(missing)}. On Debian or Ubuntu, run: "
        f"apt install {' '.join(missing.values())}"
    )
