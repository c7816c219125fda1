"""What a recipe's `build` function is given: the settings, the corpus and this process's rank."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from nunatak.config import Flags, Settings, option, options_of
from nunatak.data.corpus import DataModule
from nunatak.data.workdir import Manifests, WorkDir

if TYPE_CHECKING:  # imports torch, which would slow --help
    from nunatak.runtime.ranks.group import Group

Config = TypeVar("Config")


@dataclass(frozen=True)
class Folders:
    """Folders and config."""

    work_dir: Path | None = option(
        None, "Folder that holds data/ and exp/. (default: the recipe's)", scope="call"
    )
    exp_dir: Path | None = option(
        None, "Checkpoints and results. (default: WORK_DIR/exp)", scope="call"
    )
    manifest_dir: Path | None = option(
        None, "Cut manifests. (default: WORK_DIR/data/fbank)", scope="call"
    )
    lang_dir: Path | None = option(None, "Tokenizer folder. (default: stage 2's)", scope="call")
    config: str | None = option(
        None, "tiny, small, large, another name, or a YAML file.", scope="call"
    )

    @property
    def work(self) -> WorkDir:
        return WorkDir(self.work_dir or Path.cwd())

    @property
    def exp(self) -> Path:
        return self.exp_dir or self.work.root / "exp"

    def cuts(self, module: DataModule) -> Manifests:
        return Manifests(self.manifest_dir or self.work.fbank, module.corpus)


@dataclass(frozen=True)
class Run:
    """One rank's view of a run. `run[SomeConfig]` gives the values of that group of options.

    It notes which options were read, so that a flag that the recipe never reads can be refused.
    """

    settings: Settings
    flags: Flags
    data_module: DataModule
    recipe: Path
    group: "Group"
    starting_model: tuple[dict[str, Any], Path] | None = None  # --init-from's checkpoint
    # The trial of the fast paths calls this in a process of its own, to get the same trainer there.
    rebuild: Callable[["Group"], Any] | None = None
    options_read: set[str] = field(default_factory=set)

    def __getitem__(self, config_class: type[Config]) -> Config:
        config = self.settings[config_class]
        self.options_read.update(getattr(config, "options_in_use", options_of([config_class])))
        return config

    @property
    def folders(self) -> Folders:
        return self.settings[Folders]

    @property
    def seed(self) -> int:
        return self.settings.values["seed"]
