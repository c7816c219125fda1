"""A config's untrained model and a batch of random features, to measure a step without a corpus."""

from typing import Any

import numpy as np

from nunatak.audio.fbank import FeatureConfig
from nunatak.config import Settings
from nunatak.data.batching.batch import Batch, Example, collate
from nunatak.data.batching.plan import Shape
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.registry import encoder_class
from nunatak.recipe.asr_flags import TRAIN_GROUPS
from nunatak.runtime.config_files import SHARED_CONFIGS, config_layers, find_config
from nunatak.tasks.asr.flags import chosen_encoder
from nunatak.tasks.asr.task import AsrTask
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer

TOKENS_PER_SECOND = 3


def settings_of(config: str, **changes: Any) -> Settings:
    layers = config_layers(find_config(config), TRAIN_GROUPS, SHARED_CONFIGS, {})
    return Settings(TRAIN_GROUPS, *layers, changes)


def untrained_task(settings: Settings, vocabulary: int) -> AsrTask:
    kind, features = encoder_class(chosen_encoder(settings)), FeatureConfig(16000)
    characters = [chr(ord("一") + number) for number in range(vocabulary - len(SPECIAL_SYMBOLS))]
    return AsrTask(
        kind(settings[kind.Config], features.num_mel_bins),
        tokenizers=[CharTokenizer([*SPECIAL_SYMBOLS, *characters])],
        features=features,
        heads=settings[HeadsConfig],
    )


def random_batch(task: AsrTask, rows: int, cut_seconds: float) -> Batch:
    """The longest cut has `cut_seconds`, and the others up to a tenth less."""
    rate, bins = task.features.frames_per_second, task.features.width
    rng, tokens = np.random.default_rng(0), (len(SPECIAL_SYMBOLS), task.tokenizer.vocab_size)
    examples = [
        Example(
            features=rng.normal(size=(round(seconds * rate), bins)).astype(np.float32),
            seconds=seconds,
            tokens=rng.integers(*tokens, round(seconds * TOKENS_PER_SECOND)).tolist(),
        )
        for seconds in np.linspace(cut_seconds, 0.9 * cut_seconds, rows).tolist()
    ]
    return collate(examples, Shape(rows, round(cut_seconds * rate)), bins)
