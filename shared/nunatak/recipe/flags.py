"""The options of a recipe's scripts, and the config that they share."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nunatak.config import Parser, Settings, option
from nunatak.config_files import config_layers, find_config
from nunatak.data.corpus import DataModule
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.recipe.find import recipe_folder


@dataclass(frozen=True)
class Folders:
    """Folders and config."""

    work_dir: Path | None = option(
        None, "Holds data/ and exp/ (default: the recipe's folder)", scope="call"
    )
    exp_dir: Path | None = option(None, "Checkpoints and results (default: exp/)", scope="call")
    manifest_dir: Path | None = option(None, "The cuts (default: data/fbank)", scope="call")
    lang_dir: Path | None = option(None, "The tokens (default: from stage 2)", scope="call")
    config: str | None = option(
        None, "A name in the recipe's conf/, or a YAML file. Flags win over it", scope="call"
    )

    @property
    def work(self) -> WorkDir:
        return WorkDir(self.work_dir or Path.cwd())

    @property
    def exp(self) -> Path:
        return self.exp_dir or self.work.root / "exp"

    def cuts(self, module: DataModule) -> Manifests:
        return Manifests(self.manifest_dir or self.work.fbank, module.corpus)


def default_config(work: WorkDir, module: type[DataModule]) -> str:
    remembered = work.remembered()
    is_demo = remembered.get("demo") == "true"
    return remembered.get("config") or ("tiny" if is_demo else module.default_config)


def parse_recipe_flags(
    module: type[DataModule],
    groups: Sequence[type],
    config_groups: Sequence[type],
    description: str | None,
    argv: Sequence[str] | None,
    advice: Mapping[str, str],
    complete: Callable[[Settings, Mapping[str, Any]], None] | None = None,
) -> Settings:
    """Defaults, then the config, then the flags. One config may set any of `config_groups`.

    `complete` checks the result and fills in what follows from it, knowing the flags given.
    """
    groups = [Folders, module.Options, *groups]
    parser = Parser(groups, description)
    parser.add_argument("--print-config", action="store_true", help="Print the settings and exit")
    flags = parser.read(argv, advice)
    recipe = recipe_folder(module)
    flags["work_dir"] = flags.get("work_dir") or recipe
    name = flags.get("config") or default_config(WorkDir(flags["work_dir"]), module)
    settings = Settings(groups)
    path = find_config(name, recipe / "conf")
    all_groups = [*groups, *config_groups]
    for layer in config_layers(path, all_groups, recipe / "conf", flags):
        settings.override(layer)
    settings.override(flags)
    if complete:
        complete(settings, flags)
    if flags["print_config"]:
        print(settings.to_yaml(), end="")
        sys.exit(0)
    return settings
