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
    """Data loading."""

    max_duration: float = option(
        200.0,
        "Seconds of padded audio per batch and rank. In training, auto fills the GPU.",
        at_least=0.01,
        takes_auto=True,
        replaces="batch_size",
    )
    num_workers: int = option(2, "Data loader processes per rank.", at_least=0, scope="host")


@dataclass(frozen=True)
class MixConfig:
    """Several corpora."""

    mix: tuple[str, ...] = option(
        (),
        "Other prepared corpora, each as WORK_DIR:SHARE of an epoch's audio, such as ../calls:0.3.",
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

    on_the_fly_feats: bool = option(False, "Compute features from the audio in the loader.")


@dataclass(frozen=True)
class FeedConfig:
    """Caching."""

    memory_gb: float = option(
        1.0, "Cache a training set up to this size in each rank's RAM.", at_least=0, scope="host"
    )


@dataclass(frozen=True)
class BatchingConfig:
    """Batches."""

    batch_size: int | None = option(
        None, "Cuts per batch and rank, in place of --max-duration.", at_least=1
    )
    sampler: Literal["plan", "dynamic-bucketing"] = option(
        "plan", "Our batch plan, or lhotse's DynamicBucketingSampler."
    )
    num_buckets: int = option(
        16, "Length buckets. More give less padding, and more shapes.", at_least=1, at_most=512
    )
    shuffle: bool = option(True, "Shuffle the cuts in each epoch.")
    max_left_out_share: float = option(
        0.02,
        "Limit on the fraction of audio dropped as too long or short.",
        at_least=0,
        at_most=1,
        scope="run",
    )


@dataclass(frozen=True)
class AugmentConfig:
    """Augmentation, as asr_datamodule.py lists it."""

    speed_perturb: bool = option(True, "Speed perturbation, redrawn in each epoch.")
    passes_per_epoch: int = option(
        1,
        "Passes over the audio per epoch. icefall makes 3.",
        at_least=1,
        at_most=1000,
    )
    enable_musan: bool | None = option(None, "Mix in MUSAN noise. (default: if prepared)")
    enable_spec_aug: bool = option(True, "Apply SpecAugment.")
    spec_aug_style: Literal["nunatak", "lhotse"] = option(
        "nunatak", "lhotse is icefall's: it skips one cut in ten, and warps short cuts too."
    )
    spec_aug_time_warp_factor: int = option(80, "Maximum time warp in frames; under 1 is off.")
    spec_aug_freq_masks: int = option(2, "Number of frequency masks.", at_least=0)
    spec_aug_freq_width: int = option(27, "Maximum frequency mask width, in bins.", at_least=0)
    spec_aug_time_share: float = option(
        0.15, "Maximum fraction of frames under time masks.", at_least=0, at_most=1
    )


@dataclass(frozen=True)
class DeviceFeaturesConfig:
    """Where augmentation runs."""

    device_features: bool = option(
        False, "Compute features and augmentation on the GPU.", scope="run"
    )
