"""The flags of `nunatak train-lm`. This folder is its recipe, with the configs in conf/."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nunatak.config import Flags, Settings, option, options_of, refuse_idle_flags
from nunatak.data.corpus import DataModule
from nunatak.models.lm.config import LmConfig
from nunatak.recipe.flags import LOOP_RULES, Script
from nunatak.recipe.task_spec import TaskSpec
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.tasks.lm.config import LmDataConfig
from nunatak.training.config import SpeedConfig, TrainConfig
from nunatak.training.optim.config import OptimizerConfig, ScheduleConfig

EXP_NAME = "exp-lm"


@dataclass(frozen=True)
class _FolderHelp:
    """Folders and config."""

    work_dir: Path | None = option(None, "Folder that holds data/. (default: the current one)")
    exp_dir: Path | None = option(None, f"Checkpoints and logs. (default: WORK_DIR/{EXP_NAME})")
    config: str | None = option(None, "small, large, or a YAML file.")


def _own_config(flags: dict[str, Any], faults: list[str]) -> None:
    """The config that the work folder remembers is the recogniser's."""
    flags["config"] = flags.get("config") or "small"


def _check_flags(settings: Settings, flags: Flags) -> None:
    config = settings[LmConfig]
    unused = options_of([LmConfig]).keys() - config.options_in_use
    causes = {"lang_dir": settings[LmDataConfig].tokens_from and "--tokens-from"}
    refuse_idle_flags(flags, causes | dict.fromkeys(unused, f"--lm-type {config.lm_type}"))


class LmDataModule(DataModule):
    corpus = "text"
    task = TaskSpec(
        name="lm",
        groups=(LmDataConfig, LmConfig),
        train_script=Script(
            groups=(
                *(LmDataConfig, LmConfig, TrainConfig, OptimizerConfig, ScheduleConfig),
                *(PrecisionConfig, SpeedConfig, LaunchConfig),
            ),
            common="work_dir lm_text config exp_dir world_size num_epochs max_steps optimizer lr",
            command="nunatak train-lm",
            rules=(_check_flags, *LOOP_RULES),
            chosen=lambda settings: {
                _FolderHelp: (),
                LmDataConfig: options_of([LmDataConfig]),
                LmConfig: settings[LmConfig].options_in_use,
            },
            translate=_own_config,
        ),
    )
