"""The flags of a recipe's decode.py."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from nunatak.config import Settings
from nunatak.data.batching.config import LoaderConfig, OnTheFlyConfig
from nunatak.decoding.config import ChunkConfig, DecodeConfig, Method
from nunatak.decoding.methods import choose_methods, search_groups
from nunatak.models.encoders.zipformer.config import ZipformerConfig
from nunatak.recipe.flags import TRAIN_ADVICE, Flags, Script
from nunatak.recipe.icefall.decode_flags import (
    DECODE_ADVICE,
    IcefallDecodeFlags,
    RepeatedHeadFlags,
    translate_decode_flags,
)
from nunatak.recipe.icefall.train_flags import IcefallModelFlags
from nunatak.runtime.checkpoints.config import AverageConfig, WeightsConfig
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.config import LaunchConfig

_DECODES_ALL = "Decoding takes every cut as it is, longest first. Leave the flag out."
_IN_CHECKPOINT = "The checkpoint holds the model's settings. Leave the flag out."
_ADVICE = (
    TRAIN_ADVICE
    | dict.fromkeys(("att_rate", "num_decoder_layers", "attention_dim", "nhead"), _IN_CHECKPOINT)
    | dict.fromkeys(("bucketing_sampler", "num_buckets", "shuffle", "drop_last"), _DECODES_ALL)
    | dict.fromkeys(("enable_spec_aug", "spec_aug_time_warp_factor", "enable_musan"), _DECODES_ALL)
    | {"concatenate_cuts": _DECODES_ALL, "iter": "Give --checkpoint exp/checkpoint-STEP.pt."}
)


def _check(methods: Sequence[type[Method]], settings: Settings, flags: Flags) -> Settings:
    choose_methods(settings.values, flags, methods)
    return settings.updated(asdict(ChunkConfig.from_flags(flags)))  # A config's are training's.


DECODE_GROUPS = (
    WeightsConfig,
    AverageConfig,
    *search_groups(),
    ChunkConfig,
    DecodeConfig,
    LoaderConfig,
    OnTheFlyConfig,
    PrecisionConfig,
    LaunchConfig,
)


def decode_script(methods: Sequence[type[Method]] = ()) -> Script:
    """decode.py's flags, with those of the recipe's own `methods`."""
    return Script(
        groups=[*dict.fromkeys([*DECODE_GROUPS, *search_groups(methods)])],
        common="method epoch avg checkpoint test_sets work_dir exp_dir max_duration lm hotwords",
        check=partial(_check, methods),
        advice=_ADVICE | DECODE_ADVICE,
        spellings=(IcefallDecodeFlags,),
        unlisted=(ZipformerConfig, IcefallModelFlags, RepeatedHeadFlags),
        translate=translate_decode_flags,
    )
