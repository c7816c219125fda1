"""Reads the command line of `nunatak run`, and decides which script each flag is for."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import Option, flag, option, options_of
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError
from nunatak.recipe.find import is_tts, load_datamodule

TRAIN_STAGE, DECODE_STAGE, EXPORT_STAGE = 3, 4, 5
# Each flag's words as they were typed, by its name: {"max_steps": ["--max-steps", "2"]}.
Flags = dict[str, list[str]]


@dataclass(frozen=True)
class RunConfig:
    """Stages."""

    recipe: str | None = option(
        None, "Run this recipe, by its name or its folder. The default is the librispeech demo."
    )
    corpus_dir: Path | None = option(None, "Use this unpacked corpus, and download nothing.")
    demo: bool | None = option(None, "Use a small corpus of synthetic speech.")
    work_dir: Path | None = option(
        None, "Write data/ and exp/ into this folder, which remembers the flags for the next run."
    )
    config: str | None = option(None, "Train with this config: tiny, small, large or a YAML file.")
    world_size: int | None = option(None, "Train with this many ranks, one a GPU.", at_least=1)
    stage: int = option(0, "Start at this stage.", at_least=-1, at_most=EXPORT_STAGE)
    stop_stage: int | None = option(
        None, "Stop after this stage. The default is 4, and 5 also exports.", at_least=0
    )
    int8: bool = option(False, "In stage 5, also write a model with 8-bit weights.")

    def stages(self) -> range:
        last = max(DECODE_STAGE, self.stage) if self.stop_stage is None else self.stop_stage
        stages = range(max(self.stage, 0), min(last, EXPORT_STAGE) + 1)
        if not stages:
            raise UserError(f"--stage {self.stage} comes after --stop-stage {self.stop_stage}.")
        if self.int8 and EXPORT_STAGE not in stages:
            raise UserError(f"--int8 is for the export. Add --stop-stage {EXPORT_STAGE}.")
        return stages


def group_flags(words: Sequence[str]) -> Flags:
    """A flag that is repeated keeps all its words, so that its script can refuse or join them."""
    flags: Flags = {}
    name = ""
    for word in words:
        if word.startswith("--") or word == "-h":
            name = word.lstrip("-").partition("=")[0].replace("-", "_")
        flags.setdefault(name, []).append(word)
    return flags


def words_of(flags: Flags) -> list[str]:
    return [word for words in flags.values() for word in words]


def value_of(words: Sequence[str]) -> str:
    """Return the value of a flag that takes one, from `--flag value` or `--flag=value`."""
    name, equals, value = words[0].partition("=")
    values = [value, *words[1:]] if equals else words[1:]
    if len(values) > 1 and values[1].startswith("--"):
        raise UserError(f"{name} is given twice, but it takes one value. Leave one out.")
    if len(values) != 1:
        raise UserError(f"{name} takes one value.")
    return values[0]


def take_flags(flags: Flags, names: Sequence[str]) -> Flags:
    """Remove the named flags from `flags`, and return them."""
    return {name: flags.pop(name) for name in list(flags) if name in names}


@functools.cache
def training_options(recipe: Path) -> dict[str, Option]:
    """Return the options of train.py that the library and the recipe's data module declare."""
    from nunatak.recipe import asr_flags, tts_flags  # Most runs need neither.

    groups = tts_flags.TRAIN_GROUPS if is_tts(recipe) else asr_flags.TRAIN_GROUPS
    return options_of([load_datamodule(recipe).Options, *groups])


def check_prepared_with(flags: Flags, work: WorkDir) -> None:
    """If no preparation runs, a flag for it may only repeat what was done."""
    remembered = work.remembered()
    for name, words in flags.items():
        if not name:
            raise UserError(f"unknown argument {words[0]}. See --help.")
        if name not in (*remembered, "demo", "corpus_dir", "num_jobs"):
            raise UserError(
                f"unknown flag {flag(name)}. Flags for train.py go after `--`; see --help."
            )
        if not is_same(value := value_of(words), remembered.get(name, value)):
            raise UserError(
                f"{work.data} was not prepared with {flag(name)} {value}. Start from --stage 0, or "
                "leave the flag out."
            )


def is_same(value: str, remembered: str) -> bool:
    """Paths are remembered whole, and may be given from any folder."""
    return value == remembered or (
        os.path.isabs(remembered) and os.path.realpath(value) == os.path.realpath(remembered)
    )
