"""The corpora, configs and imported models that `record_format_1.py` starts from.

This file runs on the release's library, so its imports must keep the release's paths.
"""

# isort: skip_file

import json
import re
import shutil
from pathlib import Path

import soundfile
import torch
import transformers

from nunatak.checkpoint import save_checkpoint
from nunatak.data import ljspeech
from nunatak.data.demo import append_line, demo_utterances
from nunatak.data.features import FeatureConfig
from nunatak.data.tokenizer import load_tokenizer
from nunatak.models.config import ModelConfig
from nunatak.tasks.ctc import CtcTask
from nunatak.tasks.pretrained import local_checkpoint

WORDS = ["ONE", "TWO", "RED", "UP", "SIT", "BIG"]
PARTS = {"train": "train-clean-5", "dev": "dev-clean-2", "test": "test-clean"}
SHARED_CONFIG = """\
attention-dim: 8
nhead: 2
feedforward-dim: 8
num-decoder-layers: 1
num-epochs: 3
num-buckets: 2
num-workers: 0
lr: 0.01
warmup-steps: 3
log-interval: 1
save-every-n: 1
keep-last-k: 100
tensorboard: false
"""
ASR_CONFIG = """\
num-encoder-layers: 2
cnn-module-kernel: 3
subsampling-channels: 2
rnn-dim: 4
num-rnn-layers: 2
num-cnn-blocks: 1
cnn-channels: 2
max-duration: 6
spec-aug-time-warp-factor: 10
"""
TTS_CONFIG = """\
num-encoder-layers: 1
reduction-factor: 2
prenet-dim: 8
postnet-dim: 2
postnet-layers: 2
guided-heads: 1
max-duration: 3
"""


def write_corpora():
    """Synthetic speech with 8 bits a sample, which keeps the archive small."""
    for utterance in demo_utterances("en-us", WORDS, sizes={"train": 9, "dev": 2, "test": 2}):
        chapter = Path("LibriSpeech", PARTS[utterance.part], str(utterance.speaker), "1")
        name = f"{utterance.speaker}-1-{utterance.number:04}"
        utterance.save(chapter / f"{name}.flac", subtype="PCM_S8")
        line = " ".join([name, *utterance.words])
        append_line(chapter / f"{utterance.speaker}-1.trans.txt", line)
    ljspeech.write_demo(Path("LJSpeech"), [word.lower() for word in WORDS], {"metadata.csv": 5})
    for path in Path("LJSpeech/wavs").iterdir():
        samples, rate = soundfile.read(path)
        soundfile.write(path, samples, rate, "PCM_U8")


def write_user_files(release):
    Path("asr.yaml").write_text(SHARED_CONFIG + ASR_CONFIG)
    Path("tts.yaml").write_text(SHARED_CONFIG + TTS_CONFIG)
    [example] = re.findall(r"```python\n(.*?)```", (release / "docs/models.md").read_text(), re.S)
    Path("model.py").write_text(example)


def write_icefall_conformer(lang_dir):
    """The file that `nunatak import-icefall` writes, with random weights and statistics."""
    config = ModelConfig(
        model="icefall_conformer",
        attention_dim=8,
        nhead=2,
        feedforward_dim=8,
        num_encoder_layers=2,
        cnn_module_kernel=3,
        att_rate=0.7,
        num_decoder_layers=1,
    )
    settings = {"feature_scale": None, "has_convolution_norm": True}
    task = CtcTask(config, load_tokenizer(lang_dir), FeatureConfig(), model_settings=settings)
    torch.manual_seed(0)
    weights = task.model.state_dict()
    for name, tensor in weights.items():
        tensor.uniform_(0.5, 2) if name.endswith("running_var") else tensor.normal_(0, 0.4)
    save_checkpoint(Path("icefall.pt"), {**task.description(), "model": weights})


def write_wav2vec2():
    """A random Hugging Face model, as the release converted it."""
    folder, symbols = Path("huggingface"), ["<pad>", "<s>", "<unk>", "|", *"BDEGINOPRSTUW"]
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=8,
        conv_dim=(4,) * 7,
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        vocab_size=len(symbols),
        initializer_range=0.3,
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({s: i for i, s in enumerate(symbols)}))
    shutil.copy(local_checkpoint(folder.resolve()), "wav2vec2.pt")
    shutil.rmtree(folder)
