"""The flags of a recipe's decode.py."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial

from nunatak.config import Flags, Settings, options_of
from nunatak.data.batching.config import LoaderConfig, OnTheFlyConfig
from nunatak.decoding.choice import choose_methods, search_groups
from nunatak.decoding.config import ChunkConfig, DecodeConfig, Method
from nunatak.models.encoders.zipformer.config import ZipformerConfig
from nunatak.recipe.flags import Script
from nunatak.recipe.icefall.data_flags import IcefallInputFlags, data_values
from nunatak.recipe.icefall.decode_flags import (
    DECODE_ADVICE,
    IcefallDecodeFlags,
    RepeatedHeadFlags,
    translate_decode_flags,
)
from nunatak.recipe.icefall.lm_flags import IcefallLmFlags, RepeatedLmFlags
from nunatak.recipe.icefall.train_flags import IcefallModelFlags
from nunatak.runtime.checkpoints.config import AverageConfig, TrustConfig, WeightsConfig
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.config import LaunchConfig


def _check_method(methods: Sequence[type[Method]], settings: Settings, flags: Flags) -> None:
    """--beam-size alone would fit only a Whisper, and run.sh asks before there is a model."""
    chosen = choose_methods(settings.values, flags, methods)
    if "beam_size" in flags and all(each.heads() == ["whisper"] for each in chosen):
        choose_methods(settings.values, {"method", *flags}, methods)


def _chunks_of_flags(settings: Settings, flags: Flags) -> Flags:
    """A config's chunk sizes are those of training."""
    return asdict(ChunkConfig.from_flags(flags))


def _chosen(methods: Sequence[type[Method]], settings: Settings) -> dict[type, Iterable[str]]:
    kinds = [type(method) for method in choose_methods(settings.values, (), methods)]
    return {kind: options_of([kind]) for kind in kinds}


DECODE_GROUPS = (
    WeightsConfig,
    AverageConfig,
    TrustConfig,
    *search_groups(),
    ChunkConfig,
    DecodeConfig,
    LoaderConfig,
    OnTheFlyConfig,
    IcefallInputFlags,
    PrecisionConfig,
    LaunchConfig,
)


def decode_script(methods: Sequence[type[Method]] = ()) -> Script:
    """decode.py's flags, with those of the recipe's own `methods`."""
    return Script(
        groups=[*dict.fromkeys([*DECODE_GROUPS, *search_groups(methods)])],
        common="method epoch iter avg use_averaged_model checkpoint test_sets config work_dir "
        "exp_dir world_size max_duration precision chunk_size left_context_frames",
        rules=(partial(_check_method, methods), _chunks_of_flags, data_values),
        chosen=partial(_chosen, methods),
        advice=DECODE_ADVICE,
        spellings=(IcefallDecodeFlags, IcefallLmFlags),
        unlisted=(ZipformerConfig, IcefallModelFlags, RepeatedHeadFlags, RepeatedLmFlags),
        translate=translate_decode_flags,
    )
