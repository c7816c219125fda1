"""A recipe's train.py: builds the task and the data, and hands them to the loop."""

import functools
import logging
import math
import random
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nunatak.audio.fbank import FRAMES_PER_SECOND, FeatureConfig
from nunatak.batching.augment import AugmentConfig
from nunatak.batching.dataset import SpeechDataset
from nunatak.batching.device_dataset import RawDataset
from nunatak.batching.train_data import FeedConfig, LoaderConfig, PlannedData
from nunatak.config import Settings
from nunatak.data.corpus import AsrDataModule
from nunatak.data.index import CutIndex
from nunatak.data.workdir import MUSAN_MANIFEST
from nunatak.errors import UserError, report_errors
from nunatak.models.config import ModelConfig
from nunatak.optim.optimizers import OptimizerConfig
from nunatak.ranks.group import Group
from nunatak.ranks.launch import LaunchConfig, launch
from nunatak.recipe.asr_flags import DECODE_GROUPS, TRAIN_ADVICE, TRAIN_GROUPS, NoamConfig
from nunatak.recipe.asr_model import build_task, model_identity
from nunatak.recipe.data import NO_FRAME_LIMIT as NO_FRAME_LIMIT
from nunatak.recipe.data import open_cuts, plan_settings, refuse_idle_flags
from nunatak.recipe.finetune import InitConfig, check_train_flags, start_from
from nunatak.recipe.flags import Folders, parse_recipe_flags
from nunatak.tasks.ctc import CtcTask
from nunatak.tasks.ctc_losses import LossConfig
from nunatak.training.config import TrainConfig
from nunatak.training.loop import Trainer, WarmStart

logger = logging.getLogger(__name__)

SPEEDS = (0.9, 1.0, 1.1)


def train_main(
    module: type[AsrDataModule], description: str | None = None, argv: Sequence[str] | None = None
) -> None:
    """Train on the module's corpus as the command line says, then exit."""
    with report_errors():
        settings = parse_train_flags(module, description, argv)
        work = functools.partial(_train, module(settings[module.Options]), settings)
        sys.exit(launch(work, settings[LaunchConfig], stops_cleanly=True))


def parse_train_flags(
    module: type[AsrDataModule], description: str | None, argv: Sequence[str] | None
) -> Settings:
    settings = parse_recipe_flags(
        module, TRAIN_GROUPS, DECODE_GROUPS, description, argv, TRAIN_ADVICE, _check_flags
    )
    for group in TRAIN_GROUPS:
        settings[group]  # building a group checks its values, before any process starts
    if (factor := settings[NoamConfig].lr_factor) is not None:
        scale = settings[ModelConfig].attention_dim * settings[OptimizerConfig].warmup_steps
        settings.override({"schedule": "noam", "lr": factor / math.sqrt(scale)})
    return settings


def _check_flags(settings: Settings, flags: Mapping[str, Any]) -> None:
    """Refuse a flag that the other settings would leave without effect."""
    check_train_flags(settings, flags)
    is_other = settings[NoamConfig].lr_factor and settings[OptimizerConfig].schedule != "noam"
    idle = {
        "lr": flags.get("lr_factor") is not None and "--lr-factor",
        "schedule": is_other and "--lr-factor",
    }
    refuse_idle_flags(settings, flags, idle)


def _train(module: AsrDataModule, settings: Settings, group: Group) -> int:
    return build_trainer(module, settings, group).run()


def build_trainer(module: AsrDataModule, settings: Settings, group: Group) -> Trainer:
    task, data, identity, warm_start = build_task_and_data(module, settings, group)
    return Trainer(task, data, settings, identity, settings[Folders].exp, group, warm_start)


def _noise(settings: Settings, features: FeatureConfig, folder: Path) -> CutIndex | None:
    wanted, path = settings[AugmentConfig].enable_musan, folder / MUSAN_MANIFEST
    if wanted is False or (wanted is None and not path.is_file()):
        return None
    if not path.is_file():
        raise UserError(
            f"--enable-musan true needs {path}. Run prepare.sh --stage 1 --musan-dir DIR first."
        )
    noise = CutIndex([path])
    if noise.feature_config() != features:
        raise UserError(
            f"{path} has other feature settings than the speech. Run stage 1 again with "
            "--musan-dir, or give --enable-musan false."
        )
    return noise


def _has_speed_copies(cuts: CutIndex) -> bool:
    """icefall stores each cut at three speeds, so two thirds of its ids end in a speed."""
    rows = random.Random(0).sample(range(len(cuts)), min(len(cuts), 50))
    if found := any(re.search(r"_sp\d\.\d+$", cuts[row]["id"]) for row in rows):
        logger.info("The cuts are stored at several speeds, so their speed is not changed again.")
    return found


def build_task_and_data(
    module: AsrDataModule, settings: Settings, group: Group
) -> tuple[CtcTask, PlannedData, dict[str, object], WarmStart]:
    loader = settings[LoaderConfig]
    augmentation, seed = settings[AugmentConfig], settings[TrainConfig].seed
    parts = open_cuts(module, settings[Folders])
    cuts, valid_cuts = parts.train, parts.valid
    stored = cuts.feature_config() or FeatureConfig(module.sample_rate)
    if settings[InitConfig].init_from:
        task, warm_start, origin = start_from(settings, cuts, module.metric)
    else:
        task, warm_start, origin = (
            build_task(settings, cuts, stored, module.metric),
            WarmStart(),
            "",
        )
    features = task.features
    noise = _noise(settings, features, cuts.folder)
    counts = cuts.token_counts(task.tokenizer)
    if group.is_leader:
        logger.info("%s", parts.announcement(" with noise" * bool(noise)))
        if counts.unknown.sum() > 0.01 * counts.tokens.sum():
            logger.warning(
                "%d of %d training tokens are unknown to the tokenizer. Run stage 2 again.",
                *(counts.unknown.sum(), counts.tokens.sum()),
            )

    feed = settings[FeedConfig]
    if feed.device_features and not features.num_mel_bins:
        raise UserError("--device-features true makes filterbanks, and this model takes samples.")
    dataset = functools.partial(
        RawDataset if feed.device_features else SpeechDataset,
        features=features,
        tokenizer=task.tokenizer,
        inter_tokenizers=task.inter_tokenizers,
        on_the_fly=loader.computes_features or features != stored,
    )
    loss = settings[LossConfig]
    ratio = loss.time_mask_ratio if loss.cr_ctc else None
    train_set = dataset(
        cuts,
        augmentation=augmentation,
        noise=noise,
        seed=seed,
        two_view_mask_ratio=ratio,
        memory_bytes=feed.memory_gb * 1e9,
    )
    if not origin:
        task.model.fit_features(train_set.sample_frames())
    speeds = SPEEDS if augmentation.speed_perturb and not _has_speed_copies(cuts) else (1.0,)
    plan = plan_settings(settings, loader.max_duration * FRAMES_PER_SECOND, speeds)
    valid_set = dataset(valid_cuts) if valid_cuts else None
    data = PlannedData(
        train_set,
        valid_set,
        task.min_frames(counts),
        counts.tokens,
        plan,
        loader.num_workers,
        group,
        feed.overlap_copies,
    )
    identity = {
        **model_identity(task),
        "the starting model": origin,
        "the feature settings": asdict(features),
        "the training data": cuts.fingerprint,
        **cuts.audio_fingerprints,
    }
    group.check_agreement(
        {
            "the validation data": valid_cuts and valid_cuts.fingerprint,
            "the noise data": noise and noise.fingerprint,
        }
    )
    return task, data, identity, warm_start
