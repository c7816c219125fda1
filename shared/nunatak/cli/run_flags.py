"""Reads the command line of `nunatak run`, and decides which script each flag is for."""

import functools
import os
import re
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import Option, Parser, flag, option, options_of
from nunatak.data.corpus import NoOptions
from nunatak.data.workdir import WorkDir
from nunatak.decoding.config import ChunkConfig
from nunatak.errors import UserError
from nunatak.recipe.find import load_datamodule, script_environment

TRAIN_STAGE, DECODE_STAGE, EXPORT_STAGE = 3, 4, 5
# Each flag's words as they were typed, by its name: {"max_steps": ["--max-steps", "2"]}.
Flags = dict[str, list[str]]


@dataclass(frozen=True)
class RunConfig:
    """Other flags of the run."""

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
    method: str | None = option(
        None, "Decode with this search, such as ctc-beam-search. See docs/decoding.md."
    )
    avg: int | None = option(None, "Use the average of the last so many epochs.", at_least=1)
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


def take_flags(flags: Flags, names: Collection[str]) -> Flags:
    """Remove the named flags from `flags`, and return them."""
    return {name: flags.pop(name) for name in list(flags) if name in names}


def _recipe_groups(recipe: Path) -> list[type]:
    module = load_datamodule(recipe)
    return [getattr(module, "PrepareOptions", NoOptions), module.Options]


def _script_flags(recipe: Path) -> dict[str, str]:
    """Return the line of help of each flag that prepare.sh declares by itself."""
    script = recipe / "prepare.sh"
    if not script.is_file() or b"stages.sh" not in script.read_bytes():
        return {}  # Any other script might take --help as the signal to start.
    # We have the data module's options already, so the script need not start Python for them.
    environment = {**script_environment(), "NUNATAK_PYTHON": "true"}
    text = subprocess.run(["bash", script, "--help"], env=environment, capture_output=True).stdout
    lines = re.finditer(r"^  --(\S+) .*", os.fsdecode(text), re.MULTILINE)
    return {line[1].replace("-", "_"): line[0] for line in lines}


def print_help(recipe: Path, description: str | None, program: str) -> None:
    groups = [RunConfig, *_recipe_groups(recipe)]
    common = [name for name in options_of([RunConfig]) if name != "int8"]
    print(Parser(groups, description, program, common=common).format_help())
    listed = options_of(groups)
    lines = [line for name, line in _script_flags(recipe).items() if name not in listed]
    print(f"Preparing {recipe.parent.name}:", *lines, sep="\n")


@functools.cache
def script_options(recipe: Path) -> tuple[dict[str, Option], dict[str, Option]]:
    """Return the options of train.py, and those of decode.py or synthesize.py."""
    from nunatak.recipe import (
        asr_flags,  # Most runs need none of these.
        decode_flags,  # Most runs need none of these.
        tts_flags,  # Most runs need none of these.
    )

    own = load_datamodule(recipe).Options
    if load_datamodule(recipe).task == "tts":
        return options_of([own, *tts_flags.TRAIN_GROUPS]), options_of(tts_flags.SYNTHESIS_GROUPS)
    decoding = [*decode_flags.DECODE_GROUPS, *decode_flags.decode_script().spellings]
    return options_of([own, *asr_flags.TRAIN_GROUPS]), options_of(decoding)


def route_flags(recipe: Path, before: Flags, after: Flags, work: WorkDir, stages: range) -> Flags:
    """Take the flags for stage 4 out of those `before` and `after` the `--`, and return them.

    What is left before it is for prepare.sh, and what is left after it is for train.py.
    """
    if not (before or after):
        return {}
    preparing, shared = (options_of([group]) for group in _recipe_groups(recipe))
    known = {*preparing, *_script_flags(recipe)} if before else set()
    # Stages 2 and 4 both have --lm. If stage 2 does not run, another model is meant for stage 4.
    lm = work.remembered().get("lm", "")
    if stages[0] >= TRAIN_STAGE and "lm" in before and not is_same(value_of(before["lm"]), lm):
        known.discard("lm")
    others = before.keys() - known
    _move_flags(before, after, others & shared.keys())
    found: Flags = {}
    if others or after:
        training, decoding = script_options(recipe)
        only_decoding = decoding.keys() - training.keys()
        # Both scripts have the chunks' flags, so their side of the `--` decides.
        chunks = decoding.keys() & options_of([ChunkConfig])
        _move_flags(before, found, others & (only_decoding | chunks))
        _move_flags(after, found, only_decoding)
    return found


def _move_flags(source: Flags, target: Flags, names: Collection[str]) -> None:
    for name, words in take_flags(source, names).items():
        target[name] = [*target.get(name, ()), *words]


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
