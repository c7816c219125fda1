"""Reading the flags of a recipe's scripts, over the config that those scripts share."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nunatak.config import Parser, Settings, flag, from_values, options_of, refuse_all
from nunatak.data.batching.config import NO_CONCATENATION, BatchingConfig
from nunatak.data.corpus import DataModule
from nunatak.data.run import Folders
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError
from nunatak.recipe.find import recipe_folder
from nunatak.runtime.config_files import config_layers, find_config
from nunatak.training.checkpointing.history import trained_config
from nunatak.training.config import SpeedConfig
from nunatak.training.optim.config import SCALED_ADAM_LR, OptimizerConfig, ScheduleConfig

Flags = Mapping[str, Any]  # These are the options that the command line gave, by name.

TRAIN_ADVICE = {
    "duration_factor": NO_CONCATENATION,
    "gap": NO_CONCATENATION,
    "return_cuts": "To see which cuts a step used, give --log-cut-ids true.",
    "use_fp16": "GPUs train in bf16 or fp16 by default. See --precision.",
    "inf_check": "Every step is checked, and one that is not finite is skipped. Leave it out.",
    "print_diagnostics": "metrics.jsonl has the gradient's norm, and --profile writes a trace.",
    "start_batch": "The same command resumes from the newest checkpoint by itself.",
}


@dataclass(frozen=True)
class Script:
    """The flags of one of a recipe's scripts, such as train.py."""

    groups: Sequence[type]
    common: str  # --help opens with these options, which spaces separate.
    check: Callable[[Settings, Flags], Settings]  # It refuses or completes the settings.
    advice: Mapping[str, str] = field(default_factory=dict)  # These answer icefall's other flags.
    # These groups are flags only, and no settings. `translate` turns them into the script's own
    # flags, and appends to a list of faults what it cannot.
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
        keeps_adamw: bool | None = None,
    ) -> tuple[Settings, Flags]:
        """Lay the flags over the config, and the config over the defaults.

        `own_groups` are the recipe's own options. `other_groups` are those of its other script,
        which the config may hold too. `keeps_adamw` overrules `_keeps_adamw`.
        """
        groups = [module.Options, *own_groups, Folders, *self.groups]
        parser = Parser(
            [*groups, *self.spellings],
            description,
            common=self.common.split(),
            unlisted=self.unlisted,
        )
        parser.last_section.add_argument(
            "--print-config", action="store_true", help="Print the settings in force, and exit."
        )
        flags, unknown = parser.read_known(argv)
        faults, recipe = parser.describe_unknown(unknown, self.advice), recipe_folder(module)
        # What a flag of the recipe's own means is for the recipe to judge.
        own_names = options_of([module.Options, *own_groups])
        own_flags = {name: flags.pop(name) for name in own_names if name in flags}
        self.translate(flags, faults)
        refuse_all(faults)
        flags["work_dir"] = flags.get("work_dir") or recipe
        shared_flags, flags = flags, flags | own_flags
        name = flags.get("config") or default_config(WorkDir(flags["work_dir"]), module)
        path, all_groups = find_config(name, recipe / "conf"), [*groups, *other_groups]
        keeps_adamw = _keeps_adamw(flags) if keeps_adamw is None else keeps_adamw
        layers = config_layers(path, all_groups, recipe / "conf", flags, keeps_adamw=keeps_adamw)
        settings = self.check(Settings(groups, *layers, flags), shared_flags)
        if flags["print_config"]:
            print(settings.to_yaml(), end="")
            sys.exit(0)
        return settings, flags


def _keeps_adamw(flags: Flags) -> bool:
    """Muon is the default of new runs from scratch. One that began with AdamW must resume."""
    exp = from_values(Folders, flags).exp
    if "optimizer" in flags or flags.get("init_from"):
        return "optimizer" not in flags
    return any(exp.glob("*.pt")) and "optimizer: adamw" in trained_config(exp).splitlines()


def default_config(work: WorkDir, module: type[DataModule]) -> str:
    remembered = work.remembered()
    is_demo = remembered.get("demo") == "true"
    return remembered.get("config") or ("tiny" if is_demo else module.default_config)


def refuse_idle_flags(flags: Flags, causes: Mapping[str, Any]) -> None:
    """Refuse a flag that is given although `causes` has a reason why it would have no effect."""
    for name, cause in causes.items():
        if cause and name in flags:
            raise UserError(f"{flag(name)} has no effect with {cause}. Leave one of them out.")


def _with_fitting_rate(settings: Settings) -> Settings:
    """ScaledAdam's rates are on a scale of their own, so none carries over to it or from it."""
    is_scaled, was_scaled = (
        each[OptimizerConfig].optimizer == "scaled-adam"
        for each in (settings, settings.as_of("lr"))
    )
    if is_scaled == was_scaled:
        return settings
    return settings.updated({"lr": SCALED_ADAM_LR if is_scaled else OptimizerConfig.lr})


def check_loop_flags(settings: Settings, flags: Flags) -> Settings:
    """Refuse those flags of any train.py that the other settings leave without effect."""
    speed, schedule = settings[SpeedConfig], settings[ScheduleConfig]
    if speed.cuda_graphs and settings[BatchingConfig].sampler != "plan":
        raise UserError("--cuda-graphs true needs the few batch shapes of --sampler plan.")
    no_plateau = schedule.schedule != "plateau" and f"--schedule {schedule.schedule}"
    no_eden = schedule.schedule != "eden" and f"--schedule {schedule.schedule}"
    is_scaled = settings[OptimizerConfig].optimizer == "scaled-adam"
    causes = {
        **dict.fromkeys(("warmup_start", "lr_batches", "lr_passes"), no_eden),
        "lr_epochs": no_eden or (flags.get("lr_passes") and "--lr-passes"),
        "weight_decay": is_scaled and flags.get("weight_decay") and "--optimizer scaled-adam",
        "max_duration": flags.get("batch_size") and "--batch-size",
        "compile_cache": speed.compile is False and "--compile false",
        "warmup_steps": schedule.schedule == "onecycle" and "--schedule onecycle",
        "plateau_patience": no_plateau,
        "plateau_factor": no_plateau,
        "base_batch_size": schedule.lr_scaling == "none" and "--lr-scaling none",
    }
    refuse_idle_flags(flags, causes)
    return _with_fitting_rate(settings)
