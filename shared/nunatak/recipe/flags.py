"""Reading the flags of a recipe's scripts, over the config that those scripts share."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nunatak.config import (
    Flags,
    Parser,
    Rule,
    Settings,
    flag,
    options_of,
    refuse_all,
    refuse_idle_flags,
    resolve,
)
from nunatak.data.batching.config import BatchingConfig
from nunatak.data.corpus import DataModule
from nunatak.data.run import Folders
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError
from nunatak.recipe.find import recipe_folder
from nunatak.runtime.config_files import config_layers, find_config
from nunatak.training.config import SpeedConfig, TrainConfig
from nunatak.training.optim.config import (
    OptimizerConfig,
    check_optimizer_flags,
    fit_learning_rate,
    unsharded_optimizer,
)

_SWITCHES = {
    "--help": "Show the common flags, with the values in force, and exit.",
    "--help-all": "Show all flags, and exit.",
    "--print-config": "Print the settings in force as a config, and exit.",
}


@dataclass(frozen=True)
class Script:
    """The flags of one of a recipe's scripts, such as train.py."""

    groups: Sequence[type]
    common: str  # --help opens with these options, separated by spaces.
    rules: Sequence[Rule] = ()
    command: str | None = None  # for the usage line (default: the script's name)
    # --help goes on with the options of the chosen model or search, by group.
    chosen: Callable[[Settings], Mapping[type, Iterable[str]]] = lambda settings: {}
    advice: Mapping[str, str] = field(default_factory=dict)  # Answers to flags that we lack.
    # These groups are flags only, and no settings. `translate` turns them into the script's own
    # flags, and appends a fault for each that it cannot. Even --help-all omits `unlisted`.
    spellings: Sequence[type] = ()
    unlisted: Sequence[type] = ()
    translate: Callable[[dict[str, Any], list[str]], None] = lambda flags, faults: None

    def parse(
        self,
        module: type[DataModule],
        description: str | None,
        argv: Sequence[str] | None,
        *,
        own_groups: Sequence[type] = (),
        other_groups: Sequence[type] = (),
    ) -> tuple[Settings, Flags]:
        """Resolve the settings: the defaults, then the config, the flags and `rules`.

        `own_groups` are the recipe's own options. `other_groups` are those of its other script,
        which the config may hold too.
        """
        own, recipe = [module.Options, *own_groups], recipe_folder(module)
        groups = [*own, Folders, *self.groups]
        parser = _with_switches(Parser([*groups, *self.spellings, *self.unlisted], None))
        flags, unknown = parser.read_known(argv)
        faults = parser.describe_unknown(unknown, self.advice)
        # The recipe alone judges its own flags, even one that has the name of a library flag.
        own_flags = {name: flags.pop(name) for name in options_of(own) if name in flags}
        self.translate(flags, faults)
        refuse_all(faults)
        work_dir = flags.get("work_dir")
        flags["work_dir"] = work_dir or recipe
        library_flags, flags = flags, flags | own_flags
        name = flags.get("config") or default_config(WorkDir(flags["work_dir"]), module)
        path, all_groups = find_config(name, recipe / "conf"), [*groups, *other_groups]
        layers = config_layers(path, all_groups, recipe / "conf", flags)
        settings = resolve(Settings(groups, *layers, flags), library_flags, self.rules)
        if flags["help"] or flags["help_all"]:
            values = {**settings.values, "config": name, "work_dir": work_dir}
            print(self._help(settings, values, own, description, flags["help_all"]), end="")
        elif flags["print_config"]:
            print(settings.to_yaml(), end="")
        else:
            return settings, flags
        sys.exit(0)

    def _help(
        self, settings: Settings, values: Flags, own: list[type], about: str | None, lists_all: bool
    ) -> str:
        chosen, common = self.chosen(settings), self.common.split()
        listed = {*common, *options_of(own), *(name for each in chosen.values() for name in each)}
        parser = Parser(
            [*own, *chosen, *settings.groups, *self.spellings],  # The first declaration counts.
            about,
            self.command,
            common=common,
            listed=None if lists_all else listed,
            values=values,
        )
        return _with_switches(parser).format_help()


def _with_switches(parser: Parser) -> Parser:
    for name, text in _SWITCHES.items():
        names = ["-h", name] if name == "--help" else [name]
        parser.last_section.add_argument(*names, action="store_true", help=text)
    return parser


def default_config(work: WorkDir, module: type[DataModule]) -> str:
    remembered = work.remembered()
    is_demo = remembered.get("demo") == "true"
    return remembered.get("config") or ("tiny" if is_demo else module.default_config)


def _check_speed_flags(settings: Settings, flags: Flags) -> None:
    speed = settings[SpeedConfig]
    if speed.cuda_graphs and settings[BatchingConfig].sampler != "plan":
        raise UserError("--cuda-graphs true needs the few batch shapes of --sampler plan.")
    causes = {
        "max_duration": flags.get("batch_size") and "--batch-size",
        "compile_cache": speed.compile is False and "--compile false",
    }
    refuse_idle_flags(flags, causes)


def _check_memory_flags(settings: Settings, flags: Flags) -> None:
    config = settings[TrainConfig]
    for name in ("shard_model", "activation_checkpointing"):
        if getattr(config, name) and settings[SpeedConfig].cuda_graphs:
            raise UserError(f"{flag(name)} true cannot run in a CUDA graph. Drop --cuda-graphs.")
    if not config.shard_model:
        return
    optimizer = settings[OptimizerConfig].optimizer
    # A run that resumes may keep another optimiser than its config's. The trainer checks that.
    is_final = "optimizer" in flags or not any(settings[Folders].exp.glob("*.pt"))
    if is_final and optimizer in ("muon", "scaled-adam"):
        raise UserError(unsharded_optimizer(optimizer))
    if settings.values.get("max_duration") == "auto":
        raise UserError(
            "--max-duration auto probes each rank alone, which --shard-model true rules out. "
            "Give a number."
        )


# Every train.py ends with these.
LOOP_RULES: tuple[Rule, ...] = (
    _check_speed_flags,
    _check_memory_flags,
    check_optimizer_flags,
    fit_learning_rate,
)
