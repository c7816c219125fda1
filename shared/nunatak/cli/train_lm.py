"""Train an LSTM or Transformer language model on the tokens of a prepared ASR recipe."""

from collections.abc import Sequence
from pathlib import Path

from nunatak.config import Settings
from nunatak.logs import log_to_terminal
from nunatak.recipe.find import recipe_folder
from nunatak.recipe.lm.flags import EXP_NAME, LmDataModule
from nunatak.recipe.scripts import launch_training, parse_train_flags
from nunatak.runtime.startup import heavy_imports


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    settings, flags = parse_train_flags(LmDataModule, __doc__, argv)
    # A recipe's scripts default to its own folder, which for this one is inside the library.
    work = Path.cwd() if flags["work_dir"] == recipe_folder(LmDataModule) else flags["work_dir"]
    folders = {"work_dir": work, "exp_dir": settings.values["exp_dir"] or work / EXP_NAME}
    settings = Settings(settings.groups, *settings.layers, folders)
    with heavy_imports():
        from nunatak.recipe.lm.build import build

    return launch_training(LmDataModule, settings, {**flags, **folders}, build)
