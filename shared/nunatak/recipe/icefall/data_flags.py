"""icefall's flags for loading data. Configs may hold them too, as those of released runs do."""

from dataclasses import dataclass
from typing import Literal

from nunatak.config import Flags, Settings, option
from nunatak.errors import UserError

NO_CONCATENATION = "Cuts are never concatenated: bucketing keeps padding low. See --num-buckets."


@dataclass(frozen=True)
class IcefallInputFlags:
    """icefall's spelling for features."""

    input_strategy: Literal["PrecomputedFeatures", "OnTheFlyFeatures"] | None = option(
        None, "OnTheFlyFeatures is --on-the-fly-feats true."
    )


@dataclass(frozen=True)
class IcefallSamplerFlags:
    """icefall's spellings for batching."""

    bucketing_sampler: bool = option(True, "false is --num-buckets 1.")
    drop_last: bool = option(False, "Must be false: every epoch uses every cut.")
    concatenate_cuts: bool = option(False, "Must be false. See --num-buckets.")


def data_values(settings: Settings, flags: Flags) -> Flags:
    """Our settings for icefall's."""
    sampler = settings[IcefallSamplerFlags]
    if sampler.drop_last:
        raise UserError(
            "--drop-last true has no meaning here: short batches are filled up, and every cut "
            "is used. Leave the flag out."
        )
    if sampler.concatenate_cuts:
        raise UserError(f"--concatenate-cuts true has no meaning here. {NO_CONCATENATION}")
    values = {} if sampler.bucketing_sampler else {"num_buckets": 1}
    if settings[IcefallInputFlags].input_strategy == "OnTheFlyFeatures":
        values["on_the_fly_feats"] = True
    return values
