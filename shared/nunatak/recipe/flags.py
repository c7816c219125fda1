"""The options of a recipe's scripts, and the config that they share."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nunatak.config import Parser, Settings, find_config, option, read_config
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


def config_layers(
    path: Path, groups: Sequence[type], conf_dir: Path, model: str | None = None
) -> list[dict[str, Any]]:
    """A config's layers. `NAME-MODEL.yaml` goes on top of `NAME.yaml`, also where that is a base.

    `model` is the flag's value; without one it is the config's.
    """
    layers = read_config(path, groups, conf_dir)
    model = model or next((layer["model"] for layer in layers[::-1] if "model" in layer), "ctc")
    ending = f"-{model}.yaml"
    folders = dict.fromkeys([conf_dir, path.parent])
    for variant in sorted(p for f in folders for p in f.glob("*.yaml") if p.name.endswith(ending)):
        general = variant.with_name(variant.name.removesuffix(ending) + ".yaml")
        if general.is_file():
            below = read_config(general, groups, conf_dir)
            if below[-1] in layers:
                own = read_config(variant, groups, conf_dir)[-1]
                layers.insert(layers.index(below[-1]) + 1, own)
    return layers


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
    for layer in config_layers(path, all_groups, recipe / "conf", flags.get("model")):
        settings.override(layer)
    settings.override(flags)
    if complete:
        complete(settings, flags)
    if flags["print_config"]:
        print(settings.to_yaml(), end="")
        sys.exit(0)
    return settings
