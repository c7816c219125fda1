"""Running a recipe's scripts in this process, which saves the seconds that torch takes to load.

This file names no module of the library, so it serves the release and today's code alike.
"""

import os
import runpy
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

RECIPE_MODULES = ("asr_datamodule", "tts_datamodule", "mls_layout", "ljspeech_layout")


def run_script(script, *flags, may_say=None):
    """What `python SCRIPT FLAGS` prints on both streams. It must succeed, or fail with `may_say`.

    `script` is a file, or the name of a package, as for `python -m`.
    """
    is_file = isinstance(script, Path)
    argv = [str(word) for word in (script, *flags)]
    path = [str(script.parent), *sys.path] if is_file else sys.path
    # Every recipe has a data module of the same name, so none may stay imported.
    earlier = {name: sys.modules.pop(name) for name in RECIPE_MODULES if name in sys.modules}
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
            for name in RECIPE_MODULES:
                sys.modules.pop(name, None)
            sys.modules.update(earlier)
        stream.seek(0)
        output = stream.read()
    assert not status or (may_say and may_say in str(status)), (
        f"{' '.join(argv)}\n{output}\n{status}"
    )
    return output
