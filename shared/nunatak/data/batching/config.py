"""The options of batching and augmentation. Reading them needs no torch, so --help is quick."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nunatak.config import option
from nunatak.errors import UserError


@dataclass(frozen=True)
class LoaderConfig:
    """Loading."""

    max_duration: float = option(
        200.0,
        "The seconds of audio in each rank's batch, padding included. With auto, training takes "
        "what the GPU holds, and decoding takes the default.",
        at_least=0.01,
        takes_auto=True,
        replaces="batch_size",
    )
    num_workers: int = option(2, "The loader processes of each rank.", at_least=0, scope="host")


@dataclass(frozen=True)
class MixConfig:
    """Several corpora."""

    mix: tuple[str, ...] = option(
        (),
        "Add prepared corpora, each as WORK_DIR:SHARE, such as ../calls:0.3. A share is of an "
        "epoch's audio, and the run's own corpus has the rest.",
        verbatim=True,
    )

    def __post_init__(self) -> None:
        self.shares()

    def shares(self) -> list[tuple[Path, float]]:
        shares: dict[Path, float] = {}
        for text in self.mix:
            match = re.fullmatch(r"(.+):(\d+\.?\d*|\.\d+)(%?)", text)
            if not match or not float(match[2]):
                raise UserError(
                    f"--mix is {text!r}. Give WORK_DIR:SHARE with a share above 0, as in calls:0.3."
                )
            folder = Path(match[1]).expanduser().resolve()
            if folder in shares:
                raise UserError(f"--mix names {folder} twice. Give it once, with its whole share.")
            shares[folder] = float(match[2]) / (100 if match[3] else 1)
        if (total := math.fsum(shares.values())) >= 1 - 1e-9:
            raise UserError(
                f"the shares of --mix add up to {total:g}, which leaves nothing for the run's own "
                "corpus. Make their sum less than 1."
            )
        return list(shares.items())


@dataclass(frozen=True)
class OnTheFlyConfig:
    """Where features come from."""

    on_the_fly_feats: bool = option(False, "Compute features from the audio as it is loaded.")


@dataclass(frozen=True)
class FeedConfig:
    """Feeding the device."""

    memory_gb: float = option(
        1.0, "A training set up to this size stays in each rank's memory.", at_least=0, scope="host"
    )


@dataclass(frozen=True)
class BatchingConfig:
    """Batches."""

    batch_size: int | None = option(
        None, "The number of cuts in each rank's batch, in place of --max-duration.", at_least=1
    )
    sampler: Literal["plan", "dynamic-bucketing"] = option(
        "plan", "Make batches by the plan, or by lhotse's DynamicBucketingSampler."
    )
    num_buckets: int = option(
        16, "The number of batch shapes. More of them need less padding.", at_least=1, at_most=512
    )
    shuffle: bool = option(True, "Take the cuts in a new order in each epoch.")
    max_left_out_share: float = option(
        0.02,
        "Leave out at most this share of a corpus's audio as too long or too short.",
        at_least=0,
        at_most=1,
        scope="run",
    )


@dataclass(frozen=True)
class AugmentConfig:
    """Augmentation, as asr_datamodule.py lists it."""

    speed_perturb: bool = option(True, "Play each cut at a speed that is drawn for each epoch.")
    passes_per_epoch: int = option(
        1,
        "Use each cut so many times in an epoch. icefall's epoch has 3.",
        at_least=1,
        at_most=1000,
    )
    enable_musan: bool | None = option(None, "Mix in noise. By default it is used if prepared.")
    enable_spec_aug: bool = option(True, "Apply SpecAugment.")
    spec_aug_style: Literal["nunatak", "lhotse"] = option(
        "nunatak", "lhotse is icefall's: it skips one cut in ten, and warps shorter cuts too."
    )
    spec_aug_time_warp_factor: int = option(80, "The largest time warp in frames; under 1 is none.")
    spec_aug_freq_masks: int = option(2, "The number of frequency masks.", at_least=0)
    spec_aug_freq_width: int = option(27, "The widest frequency mask, in bins.", at_least=0)
    spec_aug_time_share: float = option(
        0.15, "The largest share of the frames that time masks cover.", at_least=0, at_most=1
    )


@dataclass(frozen=True)
class DeviceFeaturesConfig:
    """Where augmentation runs."""

    device_features: bool = option(
        False, "Compute features and augmentation on the GPU, not in the loader.", scope="run"
    )
