"""All option groups of speech recognition, and what icefall's other flags mean here."""

from dataclasses import dataclass

from nunatak.batching.augment import AugmentConfig
from nunatak.batching.train_data import FeedConfig, LoaderConfig
from nunatak.config import option
from nunatak.models.asr.ctc import ModelConfig
from nunatak.ranks.launch import LaunchConfig
from nunatak.recipe.data import TRAIN_ADVICE as TRAIN_ADVICE
from nunatak.recipe.data import BatchingConfig as BatchingConfig
from nunatak.recipe.decode_flags import DECODE_GROUPS as DECODE_GROUPS
from nunatak.recipe.finetune import InitConfig
from nunatak.tasks.ctc import LossConfig
from nunatak.training.loop import OPTION_GROUPS

_DECODES_ALL = "Decoding takes every cut as it is, longest first. Leave the flag out."
_IN_CHECKPOINT = "The checkpoint holds the model's settings. Leave the flag out."

DECODE_ADVICE = (
    TRAIN_ADVICE
    | dict.fromkeys(("att_rate", "num_decoder_layers", "attention_dim", "nhead"), _IN_CHECKPOINT)
    | dict.fromkeys(("bucketing_sampler", "num_buckets", "shuffle", "drop_last"), _DECODES_ALL)
    | dict.fromkeys(("enable_spec_aug", "spec_aug_time_warp_factor", "enable_musan"), _DECODES_ALL)
    | {"concatenate_cuts": _DECODES_ALL, "iter": "Give --checkpoint exp/checkpoint-STEP.pt."}
)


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
