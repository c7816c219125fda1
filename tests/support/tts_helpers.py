"""Small text-to-speech models, and running the ljspeech recipe."""

import numpy as np
import torch

from helpers import ROOT
from nunatak.audio.mel import MelConfig
from nunatak.data.batching.batch import Example
from nunatak.models.tts.config import TtsModelConfig
from nunatak.runtime.checkpoints.file import save_checkpoint
from nunatak.tasks.tts.config import TtsLossConfig
from nunatak.tasks.tts.task import TextFacts, TtsTask
from nunatak.text.tokenizer.tts import SpokenTokenizer

TTS_RECIPE = ROOT / "egs/ljspeech/TTS"
MICRO_TTS = ROOT / "tests/conf/micro_tts.yaml"
SMALL = {"attention_dim": 16, "nhead": 2, "feedforward_dim": 24, "prenet_dim": 12, "dropout": 0}
SMALL |= {"num_encoder_layers": 2, "num_decoder_layers": 2, "postnet_dim": 8, "postnet_layers": 3}
PANGRAM = "the quick brown fox jumps over a lazy dog, twice."


def make_tts_task(voice="", loss=None, **model):
    torch.manual_seed(0)
    tokenizer = SpokenTokenizer.learn([PANGRAM], voice)
    config = TtsModelConfig(**SMALL | {"prenet_dropout": 0, "reduction_factor": 3} | model)
    text = TextFacts("english", most_tokens=40, frames_per_token=1.5)
    return TtsTask(config, tokenizer, MelConfig(), text, TtsLossConfig(**loss or {}))


def save_task(task, path):
    save_checkpoint(path, {**task.description(), "model": task.model.state_dict()})
    return path


def random_examples(seed, count, most_frames=40):
    rng = np.random.default_rng(seed)
    return [
        Example(
            id=str(row),
            text="a fox",
            seconds=1.0,
            features=rng.normal(size=(rng.integers(1, most_frames + 1), 80)).astype(np.float32),
            tokens=rng.integers(3, 20, rng.integers(1, 18)).tolist(),
        )
        for row in range(count)
    ]
