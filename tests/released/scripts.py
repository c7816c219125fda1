"""Running a recipe's scripts in this process, which saves the seconds that torch takes to load.

This file names no module of the library, so it serves the release and today's code alike.
"""

import os
import re
import runpy
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

DATA_MODULES = ("asr_datamodule", "tts_datamodule")
RECIPES = ("aishell/ASR", "custom/ASR", "fsdd/ASR", "librispeech/ASR", "mls/ASR", "ljspeech/TTS")
COMMANDS = ("run", "transcribe", "synthesize", "export", "import-icefall", "doctor")


def run_script(script, *flags, may_say=None):
    """What `python SCRIPT FLAGS` prints on both streams. It must succeed, or fail with `may_say`.

    `script` is a file, or the name of a package, as for `python -m`.
    """
    is_file = isinstance(script, Path)
    argv = [str(word) for word in (script, *flags)]
    path = [str(script.parent), *sys.path] if is_file else sys.path
    # Every recipe has a data module of the same name, so none may stay imported.
    earlier = {name: sys.modules.pop(name) for name in DATA_MODULES if name in sys.modules}
    status = None
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as stream,
        mock.patch.multiple(sys, argv=argv, path=path),
        mock.patch.dict(os.environ),
        redirect_stdout(stream),
        redirect_stderr(stream),
    ):
        try:
            if is_file:
                runpy.run_path(str(script), run_name="__main__")
            else:
                runpy.run_module(script, run_name="__main__")
        except SystemExit as end:
            status = end.code
        finally:
            for name in DATA_MODULES:
                sys.modules.pop(name, None)
            sys.modules.update(earlier)
        stream.seek(0)
        output = stream.read()
    assert not status or (may_say and may_say in str(status)), (
        f"{' '.join(argv)}\n{output}\n{status}"
    )
    return output


def listed_flags(help_text):
    """The flags that have an entry of their own in a --help text."""
    entries = re.findall(r"^ {1,4}(-\S.*?)(?: {2}|$)", help_text, re.MULTILINE)
    return sorted({flag for entry in entries for flag in re.findall(r"--[a-z][\w-]*", entry)})


def help_commands():
    """The release's scripts, as paths in a checkout, and its `nunatak` commands."""
    scripts = []
    for recipe in RECIPES:
        last = "synthesize.py" if recipe.endswith("TTS") else "decode.py"
        scripts += [f"egs/{recipe}/{name}" for name in ("prepare.sh", "train.py", last)]
    return [*scripts, *(f"nunatak {command}" for command in COMMANDS)]


def help_text(root, command):
    """The --help of one of `help_commands`, whose scripts are taken from the folder `root`."""
    if command.startswith("nunatak "):
        return run_script(*command.split(), "--help")
    if command.endswith(".sh"):
        return subprocess.check_output([root / command, "--help"], text=True)
    return run_script(root / command, "--help")
