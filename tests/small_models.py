"""Speech recognisers built straight from their options, with no recipe and no corpus."""

from nunatak.audio.fbank import FeatureConfig
from nunatak.config import from_values
from nunatak.models.config import PLAIN_MODELS, HeadsConfig
from nunatak.models.encoders.registry import encoder_class
from nunatak.tasks.asr import AsrTask
from nunatak.tasks.loading import load_task


def make_asr_task(tokenizers, bins=80, loss=None, **options):
    """`options` are those of train.py's encoders and heads, and each part takes its own."""
    heads = from_values(HeadsConfig, options)
    usual = heads.model if heads.model in PLAIN_MODELS else "conformer"
    kind = encoder_class(options.get("encoder") or usual)
    encoder = kind(from_values(kind.Config, options), bins)
    return AsrTask(encoder, tokenizers, FeatureConfig(num_mel_bins=bins), heads, loss)


def load_asr_task(state, path):
    return load_task(state, path, AsrTask)
