"""All option groups of speech recognition, and what icefall's other flags mean here."""

from dataclasses import dataclass
from typing import Literal

from nunatak.cli.decode_options import DECODE_GROUPS as DECODE_GROUPS
from nunatak.cli.init_from import InitConfig
from nunatak.config import option
from nunatak.data.augment import AugmentConfig
from nunatak.data.source import FeedConfig, LoaderConfig
from nunatak.errors import UserError
from nunatak.models.ctc import ModelConfig
from nunatak.ranks.launch import LaunchConfig
from nunatak.tasks.ctc import LossConfig
from nunatak.training.loop import OPTION_GROUPS

_NO_CONCATENATION = "Cuts are never concatenated: bucketing keeps padding low. See --num-buckets."
_DECODES_ALL = "Decoding takes every cut as it is, longest first. Leave the flag out."
_IN_CHECKPOINT = "The checkpoint holds the model's settings. Leave the flag out."

TRAIN_ADVICE = {
    "duration_factor": _NO_CONCATENATION,
    "gap": _NO_CONCATENATION,
    "return_cuts": "To see which cuts a step used, give --log-cut-ids true.",
    "use_fp16": "GPUs train in bf16 by default. See --precision.",
    "start_batch": "The same command resumes from the newest checkpoint by itself.",
}
DECODE_ADVICE = (
    TRAIN_ADVICE
    | dict.fromkeys(("att_rate", "num_decoder_layers", "attention_dim", "nhead"), _IN_CHECKPOINT)
    | dict.fromkeys(("bucketing_sampler", "num_buckets", "shuffle", "drop_last"), _DECODES_ALL)
    | dict.fromkeys(("enable_spec_aug", "spec_aug_time_warp_factor", "enable_musan"), _DECODES_ALL)
    | {"concatenate_cuts": _DECODES_ALL, "iter": "Give --checkpoint exp/checkpoint-STEP.pt."}
)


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


@dataclass(frozen=True)
class NoamConfig:
    """icefall's learning rate."""

    lr_factor: float | None = option(
        None,
        "Use the Noam schedule, peaking at this over the root of (width * warm-up steps)",
        at_least=0,
    )


TRAIN_GROUPS = (
    *(ModelConfig, InitConfig, LossConfig, *OPTION_GROUPS, NoamConfig),
    *(LoaderConfig, FeedConfig, BatchingConfig, AugmentConfig, LaunchConfig),
)
