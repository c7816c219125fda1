"""The flags of a recipe's decode.py."""

from dataclasses import asdict

from nunatak.config import Settings
from nunatak.data.batching.config import LoaderConfig, OnTheFlyConfig
from nunatak.decoding.config import ChunkConfig, DecodeConfig, SearchConfig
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


def _check(settings: Settings, flags: Flags) -> Settings:
    """One config serves every method, so only flags are refused for having no effect."""
    search = settings[SearchConfig].for_method(flags)
    chunks = ChunkConfig.from_flags(flags)
    return settings.updated(asdict(search) | asdict(chunks))  # A config's chunks are training's.


DECODE_GROUPS = (
    WeightsConfig,
    AverageConfig,
    SearchConfig,
    ChunkConfig,
    DecodeConfig,
    LoaderConfig,
    OnTheFlyConfig,
    PrecisionConfig,
    LaunchConfig,
)
DECODE_SCRIPT = Script(
    groups=DECODE_GROUPS,
    common="method epoch avg checkpoint test_sets work_dir exp_dir max_duration lm hotwords",
    check=_check,
    advice=_ADVICE | DECODE_ADVICE,
    spellings=(IcefallDecodeFlags,),
    unlisted=(ZipformerConfig, IcefallModelFlags, RepeatedHeadFlags),
    translate=translate_decode_flags,
)
