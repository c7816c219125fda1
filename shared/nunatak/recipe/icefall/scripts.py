"""What the scripts in a recipe's zipformer/ do: run the recipe's own, with icefall's defaults."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

_FOR_BOTH = {"--config": "icefall", "--exp-dir": "zipformer/exp"}
_FOR_TRAINING = _FOR_BOTH | {"--use-transducer": "1", "--use-ctc": "0"}
_FOR_EPOCHS = {"--epoch": "30", "--avg": "15", "--use-averaged-model": "1"}


def _run(script: Path, defaults: Mapping[str, str]) -> NoReturn:
    groups: list[tuple[str, ...]] = []  # Each is a flag with its values.
    for word in sys.argv[1:]:
        if word.startswith("--") or not groups:
            groups.append(())
            word = re.sub("^--method(?==|$)", "--decoding-method", word)
        groups[-1] += (word,)
    given = {group[0].partition("=")[0].replace("_", "-") for group in groups}
    groups += [(name, value) for name, value in defaults.items() if name not in given]
    # Some of icefall's commands give a flag twice, with the same value.
    words = [word for group in dict.fromkeys(groups) for word in group]
    os.execv(sys.executable, [sys.executable, str(script), *words])


def train(own_path: str) -> NoReturn:
    """Run the train.py of the recipe in whose zipformer/ folder `own_path` lies."""
    _run(Path(own_path).resolve().parents[1] / "train.py", _FOR_TRAINING)


def decode(own_path: str, default_method: str) -> NoReturn:
    """Run that recipe's decode.py."""
    defaults = _FOR_BOTH | {"--decoding-method": default_method}
    if "--checkpoint" not in {word.partition("=")[0] for word in sys.argv}:
        defaults |= _FOR_EPOCHS
    _run(Path(own_path).resolve().parents[1] / "decode.py", defaults)
