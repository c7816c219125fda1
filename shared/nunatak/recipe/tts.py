"""A text-to-speech recipe's train.py: builds the task and the data, and hands them to the loop."""

import functools
import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict

import torch

from nunatak.batching.dataset import SpeechDataset
from nunatak.batching.train_data import PlannedData
from nunatak.config import Settings
from nunatak.data.tts_corpus import TtsDataModule, stored_mel_config
from nunatak.errors import UserError, report_errors
from nunatak.files import digest
from nunatak.models.tts.transformer import TtsModelConfig
from nunatak.ranks.group import Group
from nunatak.ranks.launch import LaunchConfig, launch
from nunatak.recipe.data import TRAIN_ADVICE, open_cuts, plan_settings, refuse_idle_flags
from nunatak.recipe.flags import Folders, parse_recipe_flags
from nunatak.recipe.tts_flags import SYNTHESIS_GROUPS, TRAIN_GROUPS, TtsLoaderConfig
from nunatak.tasks.tts import TextFacts, TtsLossConfig, TtsTask
from nunatak.text.tts_tokenizer import SpokenTokenizer
from nunatak.training.config import TrainConfig
from nunatak.training.loop import Trainer

logger = logging.getLogger(__name__)

_FREE_TO_CHANGE = ("dropout", "prenet_dropout", "guided_heads")  # no weight depends on them


def train_main(
    module: type[TtsDataModule], description: str | None = None, argv: Sequence[str] | None = None
) -> None:
    """Train on the module's corpus as the command line says, then exit."""
    with report_errors():
        settings = parse_recipe_flags(
            module,
            TRAIN_GROUPS,
            SYNTHESIS_GROUPS,
            description,
            argv,
            TRAIN_ADVICE,
            refuse_idle_flags,
        )
        for group in TRAIN_GROUPS:
            settings[group]  # building a group checks its values, before any process starts
        work = functools.partial(_train, module(settings[module.Options]), settings)
        sys.exit(launch(work, settings[LaunchConfig], stops_cleanly=True))


def _train(module: TtsDataModule, settings: Settings, group: Group) -> int:
    folders, loader, config = settings[Folders], settings[TtsLoaderConfig], settings[TtsModelConfig]
    cuts = open_cuts(module, folders)
    features, frames = stored_mel_config(cuts.train), cuts.train.frames
    lang_dir = folders.lang_dir or folders.work.lang_dir()
    tokenizer = SpokenTokenizer.load(lang_dir)
    counts = cuts.train.token_counts(tokenizer)
    if counts.unknown.any():
        raise UserError(
            f"{lang_dir} lacks tokens for {cuts.train[int(counts.unknown.argmax())]['id']}, so it "
            "was made from other text. Run prepare.sh --stage 2"
        )
    logger.info("%s", cuts.announcement())

    torch.manual_seed(settings[TrainConfig].seed)
    pace = float(frames.sum() / counts.tokens.sum())
    text = TextFacts(module.text_rule, int(counts.tokens.max()), pace)
    task = TtsTask(config, tokenizer, features, text, settings[TtsLossConfig])
    train_set = SpeechDataset(cuts.train, features, tokenizer, memory_bytes=loader.memory_gb * 1e9)
    task.model.norm.fit(train_set.sample_frames())
    data = PlannedData(
        train_set,
        SpeechDataset(cuts.valid, features, tokenizer) if cuts.valid else None,
        counts.tokens,  # under a frame for each token, the text is not that of the audio
        counts.tokens,
        plan_settings(settings, loader.max_duration * features.frames_per_second),
        loader.num_workers,
        group,
        loader.overlap_copies,
    )
    identity = {
        **{name: value for name, value in asdict(config).items() if name not in _FREE_TO_CHANGE},
        "the tokens": digest(tokenizer.state()),
        "the feature settings": asdict(features),
        "the training data": cuts.train.fingerprint,
        **cuts.train.audio_fingerprints,
    }
    group.check_agreement({"the validation data": cuts.valid and cuts.valid.fingerprint})
    return Trainer(task, data, settings, identity, folders.exp, group).run()
