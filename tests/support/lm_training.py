"""`nunatak train-lm` in this process, with a model that takes a step in milliseconds."""

import random

from helpers import WORDS
from nunatak.cli.train_lm import main

SMALL = {"--hidden-dim": 16, "--num-epochs": 2, "--max-tokens": 512, "--tensorboard": "false"}


def train_lm(work, *flags):
    values = SMALL | {"--warmup-steps": 2} | dict(zip(flags[::2], flags[1::2], strict=True))
    return main([str(word) for pair in [("--work-dir", work), *values.items()] for word in pair])


def write_text(path, lines=150):
    """Each line has SUGAR three times in a row, and so is no transcript."""
    rng = random.Random(0)
    sentences = ([*rng.choices(WORDS, k=rng.randint(0, 4)), *["SUGAR"] * 3] for _ in range(lines))
    path.write_text("".join(" ".join(words) + "\n" for words in sentences))
    return path
