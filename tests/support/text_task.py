"""The recipe of docs/reference/new-task.md, written out as the page has it."""

import random
import re
import sys

from helpers import ROOT, WORDS, run_main
from nunatak.recipe.scripts import train_main

PAGE = (ROOT / "docs/reference/new-task.md").read_text()
SMALL = ["--hidden-dim", 16, "--num-epochs", 2, "--tensorboard", "false"]


def write_recipe(folder, monkeypatch):
    """Each block of code follows its file's name. The folder is importable, as a script's is."""
    files = dict(re.findall(r"`([\w/.]+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL))
    rng = random.Random(0)
    for name, count in (("train", 61), ("dev", 9)):
        lines = (" ".join(rng.choices(WORDS, k=rng.randint(2, 3))) for _ in range(count))
        files[f"data/{name}.txt"] = "\n".join(lines)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(folder)
    for name in ("char_lm", "text_datamodule"):  # of an earlier test's folder
        sys.modules.pop(name, None)
    return folder


def train(recipe, *flags):
    return run_main(train_main, flags, recipe)
