"""The command line of run.sh, and which of a recipe's scripts each flag is for."""

import functools
import os
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import Option, Parser, option, options_of
from nunatak.data.workdir import WorkDir
from nunatak.decoding.choice import recipe_methods
from nunatak.decoding.config import ChunkConfig
from nunatak.errors import UserError
from nunatak.recipe.find import load_datamodule, script_environment
from nunatak.recipe.pipeline.prepare_flags import PrepareFlags, StagesConfig, is_same
from nunatak.recipe.task_spec import task_of

_ABOUT = """\
Runs a recipe's stages: 0 download, 1 manifests and features, 2 tokens and language model, 3 train,
4 decode or synthesise, and on request 5 export. Flags for train.py go after `--`; `-- --help` lists
them. --help-all adds the flags of decode.py or synthesize.py, which work here too."""
_COMMON = "recipe corpus_dir demo work_dir config world_size stage stop_stage method avg"

TRAIN_STAGE, DECODE_STAGE, EXPORT_STAGE = 3, 4, 5
# Each flag's words as they were typed, by its name: {"max_steps": ["--max-steps", "2"]}.
Flags = dict[str, list[str]]


@dataclass(frozen=True)
class RunConfig(StagesConfig):
    """Export."""

    recipe: str | None = option(None, "Recipe name or folder (default: the librispeech demo)")
    world_size: int | None = option(None, "Number of training ranks, one per GPU.", at_least=1)
    stage: int = option(0, "First stage to run.", at_least=-1, at_most=EXPORT_STAGE)
    stop_stage: int | None = option(  # type: ignore[assignment]
        None, "Last stage to run; 5 also exports (default: 4)", at_least=0
    )
    method: str | None = option(None, "Decoding method, such as ctc-beam-search.")
    avg: int | None = option(None, "Number of last epochs to average for decoding.", at_least=1)
    int8: bool = option(False, "In stage 5, also export 8-bit weights.")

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
    """The value of a flag that takes one, from `--flag value` or `--flag=value`."""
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


def _move_flags(source: Flags, target: Flags, names: Collection[str]) -> None:
    for name, words in take_flags(source, names).items():
        target[name] = [*target.get(name, ()), *words]


class RecipeScripts:
    """The options of a recipe's prepare.sh, train.py and evaluation script."""

    def __init__(self, recipe: Path) -> None:
        self.recipe, self.module = recipe, load_datamodule(recipe)
        self.task = task_of(self.module)
        self.training: dict[str, Option] = options_of(
            [self.module.Options, *self.task.train.groups]
        )
        script = self.task.evaluation
        groups = [*script.groups, *script.spellings, *recipe_methods(recipe)] if script else []
        self._evaluation_groups, self.evaluating = groups, options_of(groups)
        only_training = self.training.keys() - options_of([ChunkConfig])
        self._evaluation_flags = self.evaluating.keys() - only_training  # These may precede `--`.
        self.has_prepare_script = (recipe / "prepare.sh").is_file()

    @functools.cached_property
    def _prepare_state(self) -> list[str]:
        """What prepare.sh declares. A script that does not use stages.sh is never asked."""
        script = self.recipe / "prepare.sh"
        if not self.has_prepare_script or b"stages.sh" not in script.read_bytes():
            return []
        command = ["bash", str(script), "--print-state"]
        printed = subprocess.run(command, env=script_environment(), capture_output=True).stdout
        return os.fsdecode(printed).split("\0")[1:]

    def help(self, program: str, lists_all: bool) -> str:
        preparing = PrepareFlags(self.recipe, self._prepare_state)
        groups = [RunConfig, self.module.Options, *preparing.groups]
        parser = Parser(
            [*groups, *self._evaluation_groups],
            _ABOUT,
            program,
            common=_COMMON.split(),
            listed={*options_of(groups), *(self._evaluation_flags if lists_all else ())},
            values={k: v for k, v in preparing.shown_defaults.items() if k != "stop_stage"},
        )
        return parser.format_help().rstrip()

    def route(self, before: Flags, after: Flags, work: WorkDir, stages: range) -> Flags:
        """Take the flags for stage 4 out of those `before` and `after` the `--`, and return them.

        What is left before it is for prepare.sh, and what is left after it is for train.py.
        """
        preparing = PrepareFlags(self.recipe, self._prepare_state)
        others = before.keys() - preparing.options.keys()
        prepares = stages[0] < TRAIN_STAGE
        # Stages 2 and 4 both have --lm. If stage 2 does not run, another LM is meant for stage 4.
        lm = work.remembered().get("lm", "")
        if not prepares and "lm" in before and not is_same(value_of(before["lm"]), lm):
            others.add("lm")
        _move_flags(before, after, others & options_of([self.module.Options]).keys())
        found: Flags = {}
        # Both scripts have the chunk flags, so their side of the `--` decides.
        _move_flags(before, found, others & self._evaluation_flags)
        if TRAIN_STAGE not in stages:  # Otherwise it is train.py's, and the model remembers it.
            _move_flags(before, found, others & self.evaluating.keys() & {"language"})
        _move_flags(after, found, self.evaluating.keys() - self.training.keys())
        if before and not self.has_prepare_script:
            raise UserError(
                f"unknown flag {words_of(before)[0]}: {self.recipe} has no prepare.sh. Flags for "
                "train.py go after `--`."
            )
        if not prepares:  # A preparation flag may then only repeat what was done.
            values = preparing.read(words_of(before))
            harmless = {"num_jobs"} if work.remembered() else {"num_jobs", "demo", "corpus_dir"}
            preparing.refuse_changes(values, values.keys() - harmless, work)
        elif self._prepare_state:
            preparing.read(words_of(before))
        return found
