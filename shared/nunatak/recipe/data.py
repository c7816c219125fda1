"""What the train.py of every task shares: its batches, its cuts, and checks of its flags."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from nunatak.batching.plan import PlanSettings
from nunatak.config import Settings, flag, option
from nunatak.data.corpus import DataModule
from nunatak.data.index import CutIndex
from nunatak.errors import UserError
from nunatak.optim.optimizers import OptimizerConfig
from nunatak.recipe.flags import Folders
from nunatak.training.config import SpeedConfig, TrainConfig

NO_FRAME_LIMIT = 2**31 - 1
_NO_CONCATENATION = "Cuts are never concatenated: bucketing keeps padding low. See --num-buckets."

TRAIN_ADVICE = {
    "duration_factor": _NO_CONCATENATION,
    "gap": _NO_CONCATENATION,
    "return_cuts": "To see which cuts a step used, give --log-cut-ids true.",
    "use_fp16": "GPUs train in bf16 by default. See --precision.",
    "start_batch": "The same command resumes from the newest checkpoint by itself.",
}


@dataclass(frozen=True)
class BatchingConfig:
    """Batches."""

    batch_size: int | None = option(
        None, "Cuts in a batch, per rank, instead of --max-duration", at_least=1
    )
    sampler: Literal["plan", "dynamic-bucketing"] = option(
        "plan", "What makes the batches: the plan, or lhotse's DynamicBucketingSampler"
    )
    num_buckets: int = option(16, "Batch shapes; more of them pad less", at_least=1, at_most=512)
    bucketing_sampler: bool = option(True, "Batch cuts of like length; false gives one shape")
    shuffle: bool = option(True, "Take the cuts in a new order each epoch")
    drop_last: bool = option(False, "Only false: every cut is used in every epoch")
    concatenate_cuts: bool = option(False, "Only false: see --num-buckets")

    def __post_init__(self) -> None:
        if self.drop_last:
            raise UserError(
                "--drop-last true has no meaning here: short batches are filled up, and every cut "
                "is used. Leave the flag out."
            )
        if self.concatenate_cuts:
            raise UserError(f"--concatenate-cuts true has no meaning here. {_NO_CONCATENATION}")


def refuse_idle_flags(
    settings: Settings, flags: Mapping[str, Any], others: Mapping[str, Any] | None = None
) -> None:
    """Refuse a flag that the other settings leave without effect. `others` names more causes."""
    if settings[SpeedConfig].cuda_graphs and settings[BatchingConfig].sampler != "plan":
        raise UserError("--cuda-graphs true needs the few batch shapes of --sampler plan.")
    optimizer = settings[OptimizerConfig]
    idle = {
        "max_duration": flags.get("batch_size") and "--batch-size",
        "compile_cache": not settings[SpeedConfig].compile and "--compile false",
        **(others or {}),
        "warmup_steps": optimizer.schedule == "onecycle" and "--schedule onecycle",
        "plateau_patience": optimizer.schedule != "plateau" and f"--schedule {optimizer.schedule}",
        "plateau_factor": optimizer.schedule != "plateau" and f"--schedule {optimizer.schedule}",
        "base_batch_size": optimizer.lr_scaling == "none" and "--lr-scaling none",
    }
    for name, cause in idle.items():
        if cause and name in flags:
            raise UserError(f"{flag(name)} has no effect with {cause}. Leave one of them out.")


class TrainingCuts(NamedTuple):
    train: CutIndex
    valid: CutIndex | None
    train_parts: list[str]
    valid_parts: list[str]

    def announcement(self, remark: str = "") -> str:
        valid = ", ".join(self.valid_parts) or "nothing, as no dev part is prepared"
        return f"Training on {', '.join(self.train_parts)}{remark}; validating on {valid}."


def open_cuts(module: DataModule, folders: Folders) -> TrainingCuts:
    manifests = folders.cuts(module)
    module.recall(folders.work, manifests)
    prepared = manifests.parts()
    train_parts, valid_parts = module.train_parts(prepared), module.valid_parts(prepared)
    if not train_parts:
        raise UserError(
            f"{manifests.folder} has no training part, only {', '.join(prepared)}. Prepare one."
        )
    train = CutIndex([manifests.path(part) for part in train_parts])
    valid = CutIndex([manifests.path(part) for part in valid_parts]) if valid_parts else None
    return TrainingCuts(train, valid, train_parts, valid_parts)


def plan_settings(
    settings: Settings, max_frames: float, speeds: tuple[float, ...] = (1.0,)
) -> PlanSettings:
    batching = settings[BatchingConfig]
    return PlanSettings(
        NO_FRAME_LIMIT if batching.batch_size else round(max_frames),
        batching.num_buckets if batching.bucketing_sampler else 1,
        speeds,
        settings[TrainConfig].seed,
        batching.shuffle,
        batching.batch_size,
        batching.sampler,
    )
