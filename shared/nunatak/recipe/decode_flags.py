"""The flags of a recipe's decode.py."""

from dataclasses import dataclass

from nunatak.batching.train_data import LoaderConfig
from nunatak.checkpoints.select import WeightsConfig
from nunatak.config import option
from nunatak.decoding.config import SearchConfig
from nunatak.precision import PrecisionConfig
from nunatak.ranks.launch import LaunchConfig


@dataclass(frozen=True)
class DecodeConfig:
    """Sets."""

    test_sets: tuple[str, ...] = option((), "Parts to decode (default: dev, then test)")
    batch_size: int | None = option(
        None, "Utterances in a batch, instead of --max-duration", at_least=1, scope="host"
    )
    tune_duration: float = option(
        7200.0, "Most seconds of dev on which the scales that are not given are tuned", at_least=1
    )


DECODE_GROUPS = (
    *(WeightsConfig, SearchConfig, DecodeConfig),
    *(LoaderConfig, PrecisionConfig, LaunchConfig),
)
