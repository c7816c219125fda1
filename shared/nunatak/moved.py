"""Keeps the import paths of the first release working, for recipes that were copied from it."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

NEW_PATHS = {
    "nunatak.checkpoint": "nunatak.checkpoints.file",
    "nunatak.cli.decode": "nunatak.recipe.scripts",
    "nunatak.cli.recipes": "nunatak.recipe.find",
    "nunatak.cli.step": "nunatak.recipe.prepare_step",
    "nunatak.cli.train": "nunatak.recipe.scripts",
    "nunatak.cli.train_tts": "nunatak.recipe.scripts",
    "nunatak.data.audio": "nunatak.audio.io",
    "nunatak.data.demo": "nunatak.prepare.demo",
    "nunatak.data.features": "nunatak.audio.fbank",
    "nunatak.data.tokenizer": "nunatak.text.tokenizer",
    "nunatak.data.user_corpus": "nunatak.prepare.importers",
    "nunatak.data.user_corpus.options": "nunatak.prepare.importers.config",
    "nunatak.data.user_corpus.read": "nunatak.prepare.importers.read",
    "nunatak.data.user_corpus.text_rule": "nunatak.text.asr_rules",
    "nunatak.decoding.beam": "nunatak.decoding.ctc",
    "nunatak.decoding.beam.search": "nunatak.decoding.ctc.prefix_beam",
    "nunatak.decoding.hotwords": "nunatak.lm.hotwords",
    "nunatak.decoding.lm": "nunatak.lm",
    "nunatak.decoding.lm.model": "nunatak.lm.model",
    "nunatak.decoding.recognizer": "nunatak.transcribe.recognizer",
    "nunatak.decoding.transcript": "nunatak.transcribe.transcript",
    # These now lie in the shipped recipes, and are named by the recipe and the file.
    "nunatak.data.mls": "mls/mls_layout.py",
    "nunatak.data.ljspeech": "ljspeech/ljspeech_layout.py",
}


class _OldPaths:
    """An import hook. The module at an old path hands every name on from its new home."""

    def find_spec(
        self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in NEW_PATHS else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        """Leave the making of the empty module to Python."""

    def exec_module(self, module: ModuleType) -> None:
        recipe, _, name = NEW_PATHS[module.__name__].rpartition("/")
        if recipe:
            recipes = importlib.import_module("nunatak.recipe.find")
            home = recipes.import_file(recipes.find_recipe(recipe) / name)
        else:
            home = importlib.import_module(name)
        vars(module).update({name: value for name, value in vars(home).items() if name[0] != "_"})


def keep_old_paths() -> None:
    sys.meta_path.append(_OldPaths())
